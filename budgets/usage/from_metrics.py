"""Tokens that a service reports only as a metric. They belong to no run, and give way to the service's own spans."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from killcord.budgets.ledger.accounts import Run, Spend
from killcord.budgets.ledger.unit_of_work import Books
from killcord.storage.database import DAY, HOUR, MINUTE, Tx

TRACED_FOR = DAY
"""A service whose calls were seen within this time is counted by them alone."""
_RECALLED = 10 * MINUTE
"""How long after a metric the spans that it repeats may still come."""


class Reading(NamedTuple):
    service: str
    provider: str | None
    model: str | None
    kind: str
    """input or output."""
    tokens: int
    per_call: int


def charge(books: Books, readings: Collection[Reading]) -> None:
    tx = books.tx
    sql = "SELECT id FROM traced WHERE keep_until_ns > ? AND id IN ({})"
    traced = {service for (service,) in tx.rows_in(sql, {reading.service for reading in readings}, (tx.now,))}
    rows = []
    for service, provider, model, kind, tokens, per_call in readings:
        if service not in traced:
            tier = books.policy.prices.rates(provider, model, None, tx.now).tier(per_call if kind == "input" else 0)
            cost = min(-(-tokens * getattr(tier, kind) // 1000), 2**62)
            rows.append((service, model or "", kind, tokens, cost, tx.now + _RECALLED))
    tx.many(
        "INSERT INTO metered (service, model, kind, tokens, nano_usd, keep_until_ns) VALUES (?, ?, ?, ?, ?, ?)", rows
    )
    _book(books, rows, 1)
    books.save()


def take_back(books: Books, services: Collection[str]) -> None:
    """Undo what was charged from the recent metrics of services whose calls have now been seen."""
    rows = books.tx.rows_in(
        "DELETE FROM metered WHERE keep_until_ns > ? AND service IN ({}) "
        "RETURNING service, model, kind, tokens, nano_usd, keep_until_ns",
        services,
        (books.now,),
    )
    _book(books, rows, -1)


def note_traced(tx: Tx, services: Collection[str]) -> None:
    until = (tx.now + TRACED_FOR) // HOUR * HOUR
    noted = tx.rows_in("SELECT id FROM traced WHERE keep_until_ns >= ? AND id IN ({})", services, (until,))
    if stale := sorted(set(services) - {service for (service,) in noted}):
        tx.many(
            "INSERT INTO traced VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET keep_until_ns = excluded.keep_until_ns",
            [(service, until) for service in stale],
        )


def _book(books: Books, rows: Iterable[tuple[str, str, str, int, int, int]], sign: int) -> None:
    for service, model, kind, tokens, cost, keep_until in rows:
        books.tx.count("metric_tokens", (service, model, kind), sign * tokens)
        stand_in = Run(f"\0{service}", 0, 0, 0, service=service or None)
        books.share(stand_in, (), keep_until - _RECALLED, Spend(0, tokens, cost), sign)
