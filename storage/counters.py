"""Counters that commit with the change that they count, so that a restart neither resets nor repeats them.

Each counter is incremented by one upsert, without reading it first. The leading sidecar later merges the writers' rows
into one row per series, and applies the limit on the number of series then.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from killcord.storage.database import Series, Tx

GATHERED = "*"
"""The `writer` of the rows that hold gathered totals."""
MAX_LABEL_LENGTH = 128
"""Longer values are cut, since they are part of a primary key."""

_encode = json.JSONEncoder(ensure_ascii=False).encode


class Change(NamedTuple):
    labels: tuple[str, ...]
    amount: int
    since_ns: int


@lru_cache(maxsize=4096)
def key(labels: tuple[str, ...]) -> str:
    return _encode([label[:MAX_LABEL_LENGTH] for label in labels])


def labels_of(key: str) -> tuple[str, ...]:
    return tuple(json.loads(key))


def number(amount: int) -> int | float:
    """SQLite cannot be handed an integer of more than 64 bits."""
    return amount if abs(amount) < 2**63 else float(amount)


def totals(tx: Tx) -> dict[Series, int]:
    """Every counter's total, gathered or not. The sum of a counter's retired series has no labels."""
    found: Counter[Series] = Counter()
    for name, labels, value in tx.rows("SELECT name, labels, value FROM counters"):
        found[name, labels_of(labels)] += int(value)
    return dict(found)


def has_counted(tx: Tx, name: str, first_labels: tuple[str, ...] = ()) -> bool:
    """Whether the counter has a series whose labels begin so."""
    start = key(first_labels).removesuffix("]")
    query = "SELECT 1 FROM counters WHERE name = ? AND substr(labels, 1, ?) = ? LIMIT 1"
    return tx.row(query, (name, len(start), start)) is not None


def flush(tx: Tx, writer: str) -> None:
    """Write what the transaction has counted. Each writer has its own rows, so that none waits for another."""
    if tx.counts:
        add(tx, tx.counts, writer)


def add(tx: Tx, amounts: Mapping[Series, int], writer: str = GATHERED) -> None:
    # Here and in `take`, rows are written in one order, so that no two transactions wait for each other.
    totals: dict[tuple[str, str], int] = defaultdict(int)
    for (name, labels), amount in amounts.items():
        totals[name, key(labels)] += amount
    tx.insert(
        "counters",
        [(*series, writer, number(amount), tx.now) for series, amount in sorted(totals.items())],
        "(name, labels, writer) DO UPDATE SET value = counters.value + excluded.value",
    )


def waiting(tx: Tx) -> dict[str, list[str]]:
    """By counter, the keys of the series that have changes to take, the longest waiting first."""
    found: dict[str, list[str]] = {}
    for name, labels in tx.rows(
        "SELECT name, labels FROM counters WHERE writer <> ? GROUP BY name, labels ORDER BY MIN(changed_ns), labels",
        (GATHERED,),
    ):
        found.setdefault(name, []).append(labels)
    return found


def take(tx: Tx, name: str, keys: Sequence[str]) -> list[Change]:
    """Empty the writers' rows of these series. What a writer adds meanwhile stays for the next time."""
    rows = sorted(
        tx.rows_in(
            "SELECT labels, writer, value, changed_ns FROM counters WHERE name = ? AND writer <> ? AND labels IN ({})",
            keys,
            (name, GATHERED),
        )
    )
    row = "name = ? AND labels = ? AND writer = ?"
    tx.many(f"UPDATE counters SET value = value - ? WHERE {row}", [(v, name, k, writer) for k, writer, v, _ in rows])
    tx.many(f"DELETE FROM counters WHERE {row} AND value = 0", [(name, k, writer) for k, writer, _, _ in rows])
    amounts: Counter[str] = Counter()
    since: dict[str, int] = {}
    for labels, _, value, changed_ns in rows:
        amounts[labels] += int(value)
        since[labels] = min(since.setdefault(labels, changed_ns), changed_ns)
    return [Change(labels_of(labels), amounts[labels], since[labels]) for labels in keys if amounts[labels]]


def gathered(tx: Tx, series: Series) -> int:
    name, labels = series
    row = tx.row(
        "SELECT value FROM counters WHERE name = ? AND labels = ? AND writer = ?", (name, key(labels), GATHERED)
    )
    return int(row[0]) if row else 0


def remove(tx: Tx, series: Series) -> int:
    """Delete a gathered total, and return it."""
    total = gathered(tx, series)
    tx.execute(
        "DELETE FROM counters WHERE name = ? AND labels = ? AND writer = ?", (series[0], key(series[1]), GATHERED)
    )
    return total
