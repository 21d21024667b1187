"""What metrics cost as the number of agent names grows: counting, gathering, a scrape, and the wait of a decision."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest

from killcord.budgets.rules import Ledger
from killcord.exporters.prometheus import LedgerCollector
from killcord.sidecar.assembly import SCHEMAS
from killcord.storage.database import Tx
from killcord.storage.migrations import migrate
from killcord.storage.sqlite.database import Sqlite


def count_calls(tx: Tx, agents: range) -> None:
    for agent in agents:
        labels = (f"service-{agent % 10}", f"agent-{agent}", "gpt-5")
        tx.count("calls", labels)
        tx.count("nano_usd", labels, 1000)
        tx.count("tokens", (*labels, "input"), 100)
        tx.count("tokens", (*labels, "output"), 10)


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def measure(folder: Path, agents: int) -> str:
    db = Sqlite(folder / f"{agents}.db")
    migrate(db, *SCHEMAS)
    registry = CollectorRegistry()
    registry.register(collector := LedgerCollector(db, Ledger()))
    db.transact(partial(count_calls, agents=range(agents)))
    count_one = partial(db.transact, partial(count_calls, agents=range(1)))
    with ThreadPoolExecutor(1) as pool:
        gathering = pool.submit(milliseconds, lambda: list(iter(collector.gather, False)))
        waits = [milliseconds(count_one)]
        while not gathering.done():
            waits.append(milliseconds(count_one))
            time.sleep(0.001)
    counting = statistics.median(milliseconds(count_one) for _ in range(1000))
    scrape = statistics.median(milliseconds(lambda: generate_latest(registry)) for _ in range(5))
    samples = sum(len(family.samples) for family in registry.collect())
    db.close()
    p99 = sorted(waits)[len(waits) * 99 // 100]
    return f"{agents:>8,} {samples:>8,} {counting:>10.3f} {gathering.result():>10.1f} {p99:>16.1f} {scrape:>10.1f}"


def main() -> None:
    print("  agents  samples   count ms  gather ms  p99 meanwhile ms  scrape ms")
    with tempfile.TemporaryDirectory() as folder:
        for agents in (10, 1000, 10_000):
            print(measure(Path(folder), agents))


if __name__ == "__main__":
    main()
