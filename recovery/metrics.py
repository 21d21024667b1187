"""What recovery counts, and the gauges that it reads from the ledger. An absent label is "".

An amount is taken back only when a late span revises what was known.
"""

from dataclasses import dataclass
from typing import NamedTuple

from killcord.storage.database import SECOND, Tx


class Measure(NamedTuple):
    name: str
    labels: tuple[str, ...]
    help: str


_OF_OPERATION = ("service", "operation")
_OF_DEPLOY = ("service", "version")

OPERATIONS = Measure("operations", _OF_OPERATION, "Operations, each counted once however many attempts it takes.")
ATTEMPTS = Measure(
    "operation_attempts",
    (*_OF_OPERATION, "outcome"),
    "Attempts, by what was known when each ended: confirmed, rejected, retryable or unknown.",
)
DUPLICATES = Measure("duplicate_side_effects", _OF_OPERATION, "Receipts beyond the first for one operation.")
PREVENTED = Measure("duplicates_prevented", _OF_OPERATION, "Repeats and retries that an earlier receipt answered.")
COMPENSATIONS = Measure("compensations", _OF_OPERATION, "Operations that set out to undo another.")
COMPENSATED = Measure("compensations_confirmed", _OF_OPERATION, "Compensations that have a receipt.")
DEAD_LETTERS = Measure("dead_letters", (*_OF_DEPLOY, "reason"), "Dead letters. One run can have several.")
DEAD_LETTERED_RUNS = Measure(
    "dead_lettered_runs", (*_OF_DEPLOY, "reason"), "Runs with a dead letter, each counted once, under its first reason."
)
VERIFIED_RUNS = Measure("verified_runs", _OF_DEPLOY, "Runs whose latest check of outside state passed.")
DEGRADED_RUNS = Measure("degraded_runs", _OF_DEPLOY, "Runs in which a stage gave a lesser result instead of failing.")
DROPPED_REPORTS = Measure(
    "dropped_reports", ("service",), "Spans left out of an operation that already had the most attempts allowed."
)

COUNTERS = (
    OPERATIONS,
    ATTEMPTS,
    DUPLICATES,
    PREVENTED,
    COMPENSATIONS,
    COMPENSATED,
    DEAD_LETTERS,
    DEAD_LETTERED_RUNS,
    VERIFIED_RUNS,
    DEGRADED_RUNS,
    DROPPED_REPORTS,
)
"""Each is exported as `killcord_NAME_total`."""

RECOVERY_BUCKETS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 1800, 3600, 14_400, 86_400, 604_800)
"""The upper bounds of `killcord_recovery_seconds`, which the next two counters make up. `person` is true or false."""
RECOVERIES = Measure("recoveries", ("service", "person", "le"), "Recoveries in this bucket alone, not those below it.")
RECOVERY_NS = Measure("recovery_ns", ("service", "person"), "From the first failure or unknown to settlement.")


def bucket(duration_ns: int) -> str:
    """The `le` of a recovery: `str(float(bound))`, or "+Inf"."""
    return next((str(float(bound)) for bound in RECOVERY_BUCKETS if duration_ns <= bound * SECOND), "+Inf")


@dataclass(frozen=True)
class Gauges:
    """Each is by service, and leaves out the services that have none."""

    open_dead_letters: dict[str, int]
    unknown_outcomes: dict[str, int]
    unknown_outcome_age_seconds: dict[str, float]
    """Of the oldest."""
    pending_approvals: dict[str, int]


def gauges(tx: Tx) -> Gauges:
    unknown = tx.rows(
        "SELECT service, COUNT(*), MIN(unknown_ns) FROM operations WHERE unknown_ns IS NOT NULL GROUP BY service"
    )
    return Gauges(
        dict(tx.rows("SELECT service, COUNT(*) FROM dead_letters WHERE is_open = 1 GROUP BY service")),
        {service: count for service, count, _ in unknown},
        {service: max(tx.now - since, 0) / SECOND for service, _, since in unknown},
        dict(tx.rows("SELECT service, COUNT(*) FROM approvals WHERE keep_until_ns IS NULL GROUP BY service")),
    )
