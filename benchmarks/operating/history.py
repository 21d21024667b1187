"""What history costs to write, and how quickly it answers at 10 million spans.

The spans go through the real spool, writer and compaction. With --keep the data folder stays, and is used again.
"""

import argparse
import resource
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry

import killcord
from benchmarks.history_load import SPANS, Load
from killcord.budgets.records import CALLS, RUNS
from killcord.collector.otlp.span_table import span_table
from killcord.exporters.history.files.parts import parse, readable
from killcord.exporters.history.reader import find_store
from killcord.exporters.history.writing.writer import HistoryWriter
from killcord.recovery.records import DEAD_LETTERS
from killcord.storage.database import DAY, Tx
from killcord.storage.folder import DataFolder
from killcord.storage.migrations import migrate
from killcord.storage.queues import outbox
from killcord.storage.queues.spool import Spool
from killcord.storage.schema import SCHEMA
from killcord.storage.sqlite.database import Sqlite

REQUESTS_PER_FLUSH = 50
FLUSHES_PER_COMPACTION = 5
VERSIONS = 4


class Meter:
    """Adds up CPU time by kind of work, and times a thread that asks for the interpreter every millisecond."""

    def __init__(self) -> None:
        self.cpu: Counter[str] = Counter()
        self.waits: list[float] = []

    @contextmanager
    def __call__(self, work: str) -> Iterator[None]:
        done = threading.Event()

        def ask() -> None:
            before = time.perf_counter()
            while not done.wait(0.001):
                self.waits.append((now := time.perf_counter()) - before - 0.001)
                before = now

        (thread := threading.Thread(target=ask)).start()
        began = time.thread_time_ns()
        yield
        self.cpu[work] += time.thread_time_ns() - began
        done.set()
        thread.join()


def generate(data: Path, spans: int, days: int) -> None:
    """Fill the days before today, evenly. Every request also revises a call and a run of the flush before."""
    sys.setswitchinterval(0.0005)
    requests = -(-spans // SPANS)
    now = first = (time.time_ns() // DAY - days) * DAY + DAY // 1000
    folder, spool, meter = DataFolder(data), Spool(), Meter()
    db = Sqlite(folder.ledger, lambda: now)
    migrate(db, SCHEMA)
    writer = HistoryWriter(db, spool, data, span_table, CollectorRegistry(), expires=False)
    loads = [Load(f"1.{version}", seed=version) for version in range(VERSIONS)]
    earlier: dict[int, tuple[Any, Any]] = {}

    def put(number: int, tx: Tx) -> None:
        request, calls, runs, letters = loads[number * VERSIONS // requests].next(tx.now)
        call, run = earlier.get(number % REQUESTS_PER_FLUSH, (calls[0], runs[0]))
        earlier[number % REQUESTS_PER_FLUSH] = calls[0], runs[0]
        spool.put(tx, request, [])
        outbox.put(tx, CALLS, [*calls, msgspec.structs.replace(call, agent="revised")])
        outbox.put(tx, RUNS, [*runs, msgspec.structs.replace(run, name="revised")])
        outbox.put(tx, DEAD_LETTERS, letters)

    for number in range(requests):
        now = first + number * (days * DAY - DAY // 1000) // requests
        db.transact(partial(put, number))
        if (number + 1) % REQUESTS_PER_FLUSH == 0 or number + 1 == requests:
            db.maintain()
            with meter("flush"):
                writer.flush()
        if (number + 1) % (REQUESTS_PER_FLUSH * FLUSHES_PER_COMPACTION) == 0:
            with meter("compaction"):
                while writer.compact():
                    pass
    # A sidecar would delete the replaced files five minutes on.
    store = find_store(data)
    paths = store.stats()
    for path in set(filter(parse, paths)) - {part.path for part in readable(paths)}:
        store.delete(path)
    db.close()
    folder.close()
    for work, nanoseconds in meter.cpu.items():
        print(f"{work:<34}{nanoseconds / 1000 / (requests * SPANS):8.2f} µs of CPU a span, with its records")
    cuts = statistics.quantiles(meter.waits, n=1000)
    print(f"{'another thread waits meanwhile':<34}{cuts[989] * 1000:8.2f} ms at p99, {cuts[-1] * 1000:.2f} at p99.9")
    print(f"{'peak memory':<34}{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:8.0f} MiB")


def timed(label: str, work: Callable[[], Any], limit: str = "") -> None:
    times, cpu_before = [], time.process_time()
    for _ in range(5):
        began = time.perf_counter()
        work()
        times.append((time.perf_counter() - began) * 1000)
    cpu = (time.process_time() - cpu_before) * 1000 / len(times)
    print(f"{label:<34}{statistics.median(times):8.0f} ms (first {times[0]:.0f}, CPU {cpu:.0f}) {limit}")


def query(data: Path) -> None:
    store = find_store(data)
    stats = store.stats()
    files = readable(stats)
    with killcord.connect(data) as history:
        spans, calls = history.sql("SELECT (SELECT count(*) FROM spans), (SELECT count(*) FROM calls)").fetchall()[0]
        day = history.sql("SELECT day FROM cost_by_day ORDER BY steps DESC LIMIT 1").fetchall()[0][0]
        run = history.sql("SELECT min(run_id) FROM runs").fetchall()[0][0]
    size = sum(stats[part.path].size for part in files)
    print(f"{spans:,} spans and {calls:,} calls in {len(files)} files, {size / spans:.0f} bytes a span")

    timed("open a connection", lambda: killcord.connect(data).close())
    for label, sql, limit in (
        ("cost by agent for a day", f"FROM cost_by_agent WHERE day = '{day}'", "must be under 1000"),
        ("one run's tree", f"FROM run_tree('{run}')", "must be under 300"),
        ("cost by day, all days", "FROM cost_by_day", ""),
        ("cost by tenant for a day", f"FROM cost_by_tenant WHERE day = '{day}'", ""),
        ("each version beside the last", "FROM versions", ""),
        ("the latest 50 runs", "FROM runs ORDER BY started_at DESC LIMIT 50", ""),
        ("dead letters by reason and agent", "SELECT reason, agent, count(*) FROM dead_letters GROUP BY ALL", ""),
    ):
        # Each query has a connection of its own, so that its first time is with nothing cached by DuckDB.
        with killcord.connect(data) as history:
            timed(label, lambda sql=sql, history=history: history.execute(sql).fetchall()[0], limit)  # type: ignore[misc]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=10_000_000)
    parser.add_argument("--days", type=int, default=1, help="one day is the hardest case for a day's query")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="generate into this data folder, unless it exists")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = options.keep or Path(scratch, "data")
        if not data.exists():
            generate(data, options.spans, options.days)
        query(data)


if __name__ == "__main__":
    main()
