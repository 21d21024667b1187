"""How the operator's lists, the gauges and filing grow from 10,000 open dead letters to 100,000.

Run it with `python -m benchmarks.operating.dead_letters`. There is an unknown outcome for every ten dead letters.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from killcord.recovery import metrics, schema
from killcord.recovery.from_spans import recording
from killcord.recovery.from_spans.model import DEAD_LETTER_REASON, OPERATION_ID, Report
from killcord.recovery.listings import queries
from killcord.recovery.listings.queries import Paging
from killcord.storage import schema as storage_schema
from killcord.storage.database import Tx
from killcord.storage.migrations import migrate
from killcord.storage.queues import events
from killcord.storage.sqlite.database import Sqlite

SIZES = (10_000, 100_000)
BATCH = 500
READS: dict[str, Callable[[Tx], Any]] = {
    "gauges": metrics.gauges,
    "a page of dead letters": lambda tx: queries.dead_letters(tx, {}, Paging()),
    "the same, of one version": lambda tx: queries.dead_letters(tx, {"version": "1.1"}, Paging()),
    "the same, of one run": lambda tx: queries.dead_letters(tx, {"run_id": "run-70"}, Paging()),
    "a page of patterns": lambda tx: queries.patterns(tx, {}, Paging()),
    "patterns of one version": lambda tx: queries.patterns(tx, {"version": "1.1"}, Paging()),
    "a page of unknown outcomes": lambda tx: queries.unknowns(tx, None, Paging()),
    "one run's progress": lambda tx: queries.progress(tx, "run-70"),
}


def report(n: int) -> Report:
    attributes = {DEAD_LETTER_REASON: f"reason_{n % 5}"} | ({OPERATION_ID: f"op-{n}"} if n % 10 == 0 else {})
    at, error = time.time_ns(), f"Order {n} is unreadable"
    return Report(
        f"{n:032x}", f"{n:016x}", "job", f"run-{n}", f"agent-{n % 8}", "shop", f"1.{n % 3}", at, at, error, attributes
    )


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def main() -> None:
    results: dict[str, list[float]] = {}
    with TemporaryDirectory() as folder:
        db = Sqlite(Path(folder, "ledger.db"))
        migrate(db, storage_schema.SCHEMA, events.SCHEMA, schema.SCHEMA)
        for done, size in zip((0, *SIZES), SIZES, strict=False):
            filing = []
            for start in range(done, size, BATCH):
                batch = partial(recording.record, reports=[report(n) for n in range(start, start + BATCH)])
                filing.append(milliseconds(partial(db.transact, batch)))
                db.maintain()
            results.setdefault(f"filing {BATCH}", []).append(statistics.median(filing[-10:]))
            for name, read in READS.items():
                times = [milliseconds(partial(db.read, read)) for _ in range(5)]
                results.setdefault(name, []).append(statistics.median(times))
        db.close()
    print(f"{'milliseconds':30}{SIZES[0]:>10,}{SIZES[1]:>10,}{'ratio':>8}")
    for name, (small, large) in results.items():
        print(f"{name:30}{small:10.2f}{large:10.2f}{large / small:8.1f}")


if __name__ == "__main__":
    main()
