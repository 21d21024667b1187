"""Background steps share one look at what is due."""

from functools import partial

import pytest

from killcord.storage.cleanup.sweeping import sweep, when_due
from killcord.storage.database import Unavailable

TABLES = ("first", "second", "third")


@pytest.fixture
def swept(db):
    """The steps, and what they have deleted. A row of the first table makes one of the third due."""
    done = []

    def work(table, tx, ids):
        done.extend((table, row_id) for row_id in ids)
        tx.execute(f"DELETE FROM {table} WHERE due_ns <= ?", (tx.now,))
        if table == "first":
            tx.execute("INSERT INTO third VALUES ('follows', ?)", (tx.now,))

    for table in TABLES:
        db.transact(lambda tx, table=table: tx.execute(f"CREATE TABLE {table} (id TEXT PRIMARY KEY, due_ns BIGINT)"))
    steps = {(table, "due_ns"): partial(sweep, db, table, "due_ns", partial(work, table)) for table in TABLES}
    return when_due(db, steps), done


def add(db, table, row_id, later=0):
    db.transact(lambda tx: tx.execute(f"INSERT INTO {table} VALUES (?, ?)", (row_id, tx.now + later)))


def test_a_round_with_nothing_due_is_one_read(db, swept, monkeypatch):
    add(db, "second", "early", later=10**12)
    reads, read = [], db.read
    monkeypatch.setattr(db, "read", lambda work: reads.append(work) or read(work))
    assert [step() for step in swept[0]] == [False] * 4
    assert len(reads) == 1


def test_what_one_step_makes_due_is_done_in_the_same_round(db, swept):
    steps, done = swept
    add(db, "first", "a")
    assert [step() for step in steps] == [False, True, False, True]
    assert done == [("first", "a"), ("third", "follows")]


def test_when_the_look_fails_each_step_looks_for_itself(db, swept, monkeypatch):
    (look, *steps), done = swept
    look()
    add(db, "second", "b")

    def fail(_):
        raise Unavailable("An index is damaged.")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(db, "read", fail)
        look()
    assert [step() for step in steps] == [False, True, False]
    assert done == [("second", "b")]
