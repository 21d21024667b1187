"""Each row appears once, in its newest state, through crashes, compaction and changes of leader."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import duckdb
import pytest

from killcord.exporters.history import views
from killcord.exporters.history.files import parts
from killcord.exporters.history.files.store import LocalStore
from killcord.exporters.history.reader import find_store
from killcord.exporters.history.writing.compaction import FILE_BYTES, plan
from killcord.storage.queues import batches, outbox
from killcord.storage.queues.spool import DiskSpool, Spool
from tests import otlp
from tests.exporters.history.harness import History, call, on

CALLS = "SELECT call_id, input_tokens FROM calls ORDER BY ALL"
SPANS = "SELECT span_id FROM spans ORDER BY ALL"


class Crash(BaseException):
    pass


class Model:
    """What history should hold."""

    def __init__(self, rng, clock):
        self.rng, self.clock = rng, clock
        self.spans, self.calls, self.received = [], {}, {}
        self.numbers = itertools.count()

    def add(self, history):
        spans = [otlp.span() for _ in range(self.rng.randrange(1, 4))]
        history.send(otlp.request(*spans))
        self.spans += [span.span_id.hex() for span in spans]
        for _ in range(self.rng.randrange(4)):
            id = f"call-{self.rng.randrange(40)}"
            deleted, tokens = self.rng.random() < 0.2, next(self.numbers)
            history.put(call(id, self.received.setdefault(id, self.clock()), deleted=deleted, input_tokens=tokens))
            self.calls[id] = None if deleted else tokens
        self.clock.advance(self.rng.choice([0, 0, 1, 1, 1, 1, 3000]))

    def check(self, connection):
        assert connection.sql(CALLS).fetchall() == sorted(item for item in self.calls.items() if item[1] is not None)
        assert [id for (id,) in connection.sql(SPANS).fetchall()] == sorted(self.spans)


def around(monkeypatch, owner, name, interrupt):
    original = getattr(owner, name)

    def interrupted(*arguments):
        interrupt()
        result = original(*arguments)
        interrupt()
        return result

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(
    ("db", "on_disk", "seed"), [("sqlite", False, 0), ("sqlite", False, 1), ("postgres", True, 2)], indirect=["db"]
)
@pytest.mark.slow
def test_a_crash_before_or_after_any_write_loses_and_doubles_nothing(db, clock, tmp_path, monkeypatch, seed, on_disk):
    rng, crashes = random.Random(seed), 0
    model = Model(rng, clock)
    clock.advance(80_000)
    monkeypatch.setattr(batches, "_REMOVE_ROWS", 1)

    def start():
        spool = DiskSpool(db, tmp_path / "spool") if on_disk else Spool()
        return History(db, tmp_path / "data", spool, grace_seconds=rng.choice([0, 300]))

    def maybe_crash():
        if rng.random() < 0.04:
            raise Crash

    history = start()
    reader = history.connection
    for _ in range(50):
        for _ in range(rng.randrange(1, 3)):
            model.add(history)
        try:
            with monkeypatch.context() as patch:
                for owner, name in ((db, "transact"), (LocalStore, "write"), (LocalStore, "delete")):
                    around(patch, owner, name, maybe_crash)
                history.writer.compact()
                history.writer.flush()
        except Crash:
            history, crashes = start(), crashes + 1
        else:
            model.check(reader)
    history.writer.flush()
    history.compact()
    model.check(reader)
    assert crashes > 10
    assert history.metric("backlog_bytes") == 0


@pytest.mark.parametrize(("db", "seed"), [("sqlite", 0), ("postgres", 1)], indirect=["db"])
@pytest.mark.slow
def test_two_sidecars_that_both_believe_they_lead_double_nothing(db, clock, tmp_path, monkeypatch, seed):
    """The second acts in the gaps between the first one's reads and writes."""
    rng, location = random.Random(seed), str(tmp_path / "shared")
    model = Model(rng, clock)
    first, second = (
        History(db, tmp_path / name, DiskSpool(db, tmp_path / name / "spool"), location=location) for name in "ab"
    )
    acting, turns = False, 0

    def second_acts():
        nonlocal acting, turns
        if not acting and turns < 80 and rng.random() < 0.08:
            acting, turns = True, turns + 1
            model.add(second)
            second.writer.flush()
            second.writer.compact()
            acting = False

    for _ in range(25):
        model.add(first)
        with monkeypatch.context() as patch:
            for owner, name in ((db, "read"), (db, "transact"), (LocalStore, "write"), (LocalStore, "read")):
                around(patch, owner, name, second_acts)
            first.writer.flush()
            first.writer.compact()
        model.check(second.connection)
    assert turns > 20
    History(db, tmp_path / "c", DiskSpool(db, tmp_path / "c/spool"), location=location, grace_seconds=0).compact()
    model.check(second.connection)


@on("sqlite")
def test_overlapping_merges_count_each_batch_once_in_python_and_in_the_sql_script(db, tmp_path):
    history = History(db, tmp_path / "it's [a] *folder*")
    for number in range(12):
        history.store(call("revised", input_tokens=number), call(f"call-{number:02}", input_tokens=number))
    expected = history.rows(CALLS)
    store = find_store(history.data)
    written = parts.readable(store.names("calls"))
    for window in (written[4:], written[:6]):
        # Each merge sees only the files in its own window, as a leader with an old listing would.
        hidden = [path for path in store.names("calls") if parts.parse(path) not in window]
        for path in hidden:
            store.move(path, path + ".hidden")
        History(db, history.data, grace_seconds=0).writer.compact()
        for path in hidden:
            store.move(path + ".hidden", path)
    assert len(store.names("calls")) == 14
    assert len(history.files("calls")) == 7
    assert history.rows(CALLS) == expected
    assert duckdb.connect().execute(views.script(store)).sql(CALLS).fetchall() == expected
    History(db, history.data, grace_seconds=0).compact()
    assert len(store.names("calls")) == 1
    assert history.rows(CALLS) == expected


@on("postgres")
def test_a_record_that_commits_after_one_with_a_higher_id_is_not_passed_over(history, db):
    def slow(tx):
        outbox.put(tx, "calls", [call("late")])
        with ThreadPoolExecutor() as pool:
            pool.submit(history.store, call("early")).result()

    db.transact(slow)
    assert history.column("SELECT call_id FROM calls") == ["early"]
    history.writer.flush()
    assert history.column("SELECT call_id FROM calls ORDER BY ALL") == ["early", "late"]


@on("sqlite")
def test_a_sidecar_that_does_not_lead_writes_only_its_own_spans(history, db, monkeypatch):
    monkeypatch.setattr(db, "leads", lambda: False)
    for _ in range(10):
        history.store(otlp.request(otlp.span()), call("waits"))
    history.compact()
    assert (len(history.files("spans")), history.files("calls")) == (10, [])


@on("sqlite")
def test_a_backlog_is_written_in_bounded_batches(history, db, monkeypatch):
    request = otlp.request(otlp.span({"text": "x" * 1000}))
    monkeypatch.setattr(history.spool, "batch_bytes", 3 * len(request))
    history.store(*[request] * 10)
    assert len(history.files("spans")) == 4
    assert history.column("SELECT count(*) FROM spans") == [10]


@on("sqlite")
def test_a_replaced_file_stays_for_the_queries_that_are_reading_it(db, tmp_path):
    history = History(db, tmp_path / "data")
    for _ in range(8):
        history.store(otlp.request(otlp.span()))
    before = history.files("spans")
    history.compact()
    assert len(history.files("spans")) == 1
    assert all(path.exists() for path in before)


def test_a_rolled_back_transaction_leaves_nothing_in_history(history, db):
    def fail(tx):
        history.spool.put(tx, otlp.request(otlp.span()), [])
        outbox.put(tx, "calls", [call("never")])
        raise Crash

    with suppress(Crash):
        db.transact(fail)
    history.writer.flush()
    assert history.rows(SPANS) == history.rows(CALLS) == []
    assert history.metric("backlog_bytes") == 0


@pytest.mark.parametrize("size", [10_000, 300_000, 2_000_000])
def test_files_stay_few_and_rows_are_rewritten_only_a_few_times(size):
    sizes, rewritten, most = [], 0, 0
    for _ in range(3000):
        sizes.append(size)
        if window := plan(sizes[-40:], quiet=False):
            start, stop = (max(0, len(sizes) - 40) + edge for edge in (window.start, window.stop))
            sizes[start:stop] = [merged := sum(sizes[start:stop])]
            rewritten += merged
        most = max(most, len(sizes))
    assert max(sizes) <= FILE_BYTES
    assert most <= 25 + 3000 * size / (FILE_BYTES / 5)
    assert rewritten <= 7 * 3000 * size
