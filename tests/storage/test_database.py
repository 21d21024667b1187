"""What both engines promise."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from killcord.storage import counters
from killcord.storage.cleanup import expiry
from killcord.storage.database import Lock
from killcord.storage.migrations import NewerFormat, Schema, migrate

NOTES = "CREATE TABLE notes (id TEXT PRIMARY KEY, keep_until_ns BIGINT)"


def ids(db):
    return [row[0] for row in db.read(lambda tx: tx.rows("SELECT id FROM notes ORDER BY id"))]


def test_a_failed_transaction_leaves_no_row_count_or_notice(db):
    migrate(db, Schema("notes", (NOTES,)))
    heard = []
    db.listen("news", heard.append)

    def work(tx):
        tx.execute("INSERT INTO notes VALUES ('a', 0)")
        tx.count("notes", ())
        tx.notify("news", "a")
        raise KeyError

    with pytest.raises(KeyError):
        db.transact(work)
    assert (ids(db), db.read(counters.totals), heard) == ([], {}, [])


def test_a_lock_keeps_read_and_write_together(db):
    migrate(db, Schema("notes", (NOTES + "; INSERT INTO notes VALUES ('n', 0)",)))

    def increment(tx):
        tx.lock(Lock.ACCOUNT, ["n"])
        tx.execute("UPDATE notes SET keep_until_ns = ?", (tx.row("SELECT keep_until_ns FROM notes")[0] + 1,))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(db.transact, [increment] * 100))
    assert db.read(lambda tx: tx.row("SELECT keep_until_ns FROM notes")) == (100,)


def test_each_migration_runs_once_and_a_newer_ledger_is_refused(db):
    later = Schema("notes", (NOTES, "INSERT INTO notes VALUES ('a', 0)"))
    for schema in (Schema("notes", (NOTES,)), later, later):
        migrate(db, schema)
    assert ids(db) == ["a"]
    with pytest.raises(NewerFormat, match="notes tables are at version 2"):
        migrate(db, Schema("notes", (NOTES,)))


def test_rows_past_their_time_stay_while_there_is_room(db, clock, monkeypatch):
    monkeypatch.setattr(expiry, "ROOM", 1)
    migrate(db, Schema("notes", (NOTES,)))
    rows = [("live", None), ("a", clock.now - 3), ("b", clock.now - 2), ("c", clock.now - 1), ("due", clock.now + 1)]
    db.transact(lambda tx: tx.many("INSERT INTO notes VALUES (?, ?)", rows))
    expiry.forget(db, "notes", db.read(lambda tx: expiry.horizon(tx, "notes")))
    assert ids(db) == ["b", "c", "due", "live"]
    clock.now += expiry.GRACE + 2
    expiry.forget(db, "notes", db.read(lambda tx: expiry.horizon(tx, "notes")))
    assert ids(db) == ["live"]
