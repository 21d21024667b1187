"""The entry point to the budget rules. Every method works inside the caller's transaction."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from killcord.budgets.ledger import admission, lifecycle, status, sweep
from killcord.budgets.ledger.accounts import StoredKill
from killcord.budgets.ledger.gauges import BudgetGauges, gauges
from killcord.budgets.ledger.observer import RunObserver
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.model import Policy
from killcord.budgets.usage import from_metrics, from_spans
from killcord.protocol import budget_api
from killcord.storage.cleanup import sweeping
from killcord.storage.database import Database, Tx


class Ledger:
    def __init__(self, policy: Policy | None = None, observers: Sequence[RunObserver] = ()) -> None:
        self.policy = policy or Policy()
        self._observers = observers

    def _unit(self, tx: Tx) -> UnitOfWork:
        return UnitOfWork(tx, self.policy, self._observers)

    def open_run(self, tx: Tx, request: budget_api.OpenRun) -> budget_api.Decision:
        decision = lifecycle.open_run(unit := self._unit(tx), request)
        from_metrics.note_traced(tx, [unit.runs[request.id].service or ""])
        return decision

    def end_run(self, tx: Tx, request: budget_api.EndRun) -> budget_api.Decision:
        return lifecycle.end_run(self._unit(tx), request)

    def open_agent(self, tx: Tx, request: budget_api.OpenAgent) -> budget_api.Decision:
        return lifecycle.open_agent(self._unit(tx), request)

    def end_agent(self, tx: Tx, request: budget_api.EndAgent) -> budget_api.Decision:
        return lifecycle.end_agent(self._unit(tx), request)

    def reserve(self, tx: Tx, request: budget_api.Reserve) -> budget_api.Decision:
        return admission.reserve(self._unit(tx), request)

    def settle(self, tx: Tx, request: budget_api.Settle) -> budget_api.Decision:
        return admission.settle(self._unit(tx), request)

    def charge(self, tx: Tx, request: budget_api.Charge) -> budget_api.Decision:
        return admission.charge(self._unit(tx), request)

    def kill(self, tx: Tx, request: budget_api.KillRun) -> budget_api.RunStatus:
        return lifecycle.kill_run(self._unit(tx), request)

    def top_up(self, tx: Tx, request: budget_api.TopUp) -> budget_api.RunStatus:
        return lifecycle.top_up(self._unit(tx), request)

    def release(self, tx: Tx, run_id: str) -> None:
        """Let a killed run be forgotten in time, now that a person has dealt with it."""
        lifecycle.release(self._unit(tx), run_id)

    def observe(self, tx: Tx, activities: Mapping[str, from_spans.Activity]) -> dict[str, StoredKill]:
        return from_spans.observe(self._unit(tx), activities)

    def charge_metrics(self, tx: Tx, readings: Sequence[from_metrics.MetricUsage]) -> None:
        from_metrics.charge(self._unit(tx), readings)

    def sweeps(self, db: Database) -> list[Callable[[], bool]]:
        """The background steps.

        Each handles one slice of overdue rows in its own transaction, and returns whether there were any.
        """
        return [
            partial(sweeping.sweep, db, "holds", "due_ns", lambda tx, ids: sweep.expire_holds(self._unit(tx), ids)),
            partial(sweeping.sweep, db, "runs", "due_ns", lambda tx, ids: sweep.check_runs(self._unit(tx), ids)),
        ]

    def status(self, tx: Tx, run_id: str) -> budget_api.RunStatus | None:
        return next(iter(self.statuses(tx, [run_id])), None)

    def statuses(self, tx: Tx, run_ids: Sequence[str]) -> list[budget_api.RunStatus]:
        """The statuses of these runs, in the order given. Runs that the ledger no longer has are left out."""
        unit = UnitOfWork(tx, self.policy, lock=False)
        unit.load(run_ids)
        return [status.run_status(unit, unit.runs[run_id]) for run_id in run_ids if run_id in unit.runs]

    def live(self, tx: Tx, most: int) -> list[budget_api.RunStatus]:
        """The runs that are running now, the newest first."""
        rows = tx.rows("SELECT id FROM runs WHERE due_ns IS NOT NULL ORDER BY received_ns DESC LIMIT ?", (most,))
        return self.statuses(tx, [run_id for (run_id,) in rows])

    def gauges(self, tx: Tx) -> BudgetGauges:
        return gauges(tx, self.policy)
