"""Keeps the counters equal to sums over history: a changed row takes back what it added before, and adds anew."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from killcord.recovery import metrics
from killcord.recovery.metrics import CounterSpec
from killcord.recovery.records import AttemptRecord, DeadLetter, OperationRecord, RunResult
from killcord.storage.database import Tx
from killcord.storage.queues.outbox import Record

R = TypeVar("R", bound=Record)
Shares = list[tuple[CounterSpec, tuple[str | None, ...], int]]


def recount(tx: Tx, before: R | None, after: R | None) -> None:
    changes: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for record, sign in ((before, -1), (after, 1)):
        for measure, labels, amount in _SHARES[type(record)](record) if record and not record.deleted else ():
            changes[measure.name, tuple(label or "" for label in labels)] += sign * amount
    for (name, series), change in changes.items():
        if change:
            tx.count(name, series, change)


def _of_operation(record: OperationRecord) -> Shares:
    labels, undoing = (record.service, record.name), record.compensates is not None
    shares: Shares = [
        (metrics.OPERATIONS, labels, 1),
        (metrics.DUPLICATES, labels, record.duplicates),
        (metrics.PREVENTED, labels, record.duplicates_prevented),
        (metrics.COMPENSATIONS, labels, undoing),
        (metrics.COMPENSATED, labels, undoing and record.state == "confirmed"),
    ]
    if record.recovery_ns is not None:
        by = (record.service, "true" if record.needed_person else "false")
        shares.append((metrics.RECOVERIES, (*by, metrics.bucket(record.recovery_ns)), 1))
        shares.append((metrics.RECOVERY_NS, by, record.recovery_ns))
    return shares


def _of_attempt(record: AttemptRecord) -> Shares:
    return [(metrics.ATTEMPTS, (record.service, record.name, record.outcome), 1)]


def _of_dead_letter(record: DeadLetter) -> Shares:
    labels = (record.service, record.version, record.reason)
    return [(metrics.DEAD_LETTERS, labels, 1), (metrics.DEAD_LETTERED_RUNS, labels, record.first_of_run)]


def _of_run(record: RunResult) -> Shares:
    labels = (record.service, record.version)
    return [(metrics.VERIFIED_RUNS, labels, bool(record.verified)), (metrics.DEGRADED_RUNS, labels, record.degraded)]


_SHARES: dict[type[Record], Callable[[Any], Shares]] = {
    OperationRecord: _of_operation,
    AttemptRecord: _of_attempt,
    DeadLetter: _of_dead_letter,
    RunResult: _of_run,
}
