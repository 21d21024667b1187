"""What the ledger holds right now, read when Prometheus asks."""

from dataclasses import dataclass

from killcord.budgets.policy.dimensions import SPEND
from killcord.budgets.policy.model import Policy
from killcord.storage.database import Tx


@dataclass(frozen=True)
class BudgetGauges:
    live_runs: int
    holds: int
    shared: dict[tuple[str, str], float]
    """By budget and limit: the largest share that any of the budget's current accounts has used, less top-ups."""


def gauges(tx: Tx, policy: Policy) -> BudgetGauges:
    rows = tx.rows(
        "SELECT budget, MAX(steps), MAX(tokens), MAX(nano_usd) FROM accounts "
        "WHERE starts_ns <= ? AND ends_ns > ? GROUP BY budget",
        (tx.now, tx.now),
    )
    most = {budget: dict(zip(SPEND, used, strict=True)) for budget, *used in rows}
    shared = {
        (budget.name, dimension): max(most[budget.name][dimension], 0) / limit if budget.name in most and limit else 0
        for budget in policy.budgets
        if budget.shared and not budget.shadow
        for dimension, limit in budget.limits.items()
    }
    live_runs, holds = (tx.rows(f"SELECT COUNT(*) FROM {t} WHERE due_ns IS NOT NULL")[0][0] for t in ("runs", "holds"))
    return BudgetGauges(live_runs, holds, shared)
