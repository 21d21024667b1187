"""The entry point to the budget rules. Every method works inside the caller's transaction."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from killcord.budgets.control import freezing, live, redelivery, runs as control
from killcord.budgets.ledger import admission, batches, deliveries, lifecycle, status, sweep
from killcord.budgets.ledger.gauges import BudgetGauges, gauges
from killcord.budgets.ledger.rows import LedgerRows
from killcord.budgets.ledger.saving.observer import RunObserver
from killcord.budgets.ledger.shared import refusals
from killcord.budgets.ledger.stored.unlocked import Crowded
from killcord.budgets.ledger.unit_of_work import UnitOfWork, UnknownRun
from killcord.budgets.policy.model import Policy
from killcord.budgets.usage import from_metrics, from_spans
from killcord.errors import Conflict
from killcord.protocol import budget_api, operator_api
from killcord.storage.cleanup import sweeping
from killcord.storage.database import Database, Tx

R = TypeVar("R")
T = TypeVar("T")


def _rule(apply: Callable[[UnitOfWork, R], T]) -> Callable[["Ledger", Tx, R], T]:
    """A method that applies one rule in a unit of work of its own."""
    return lambda ledger, tx, request: apply(ledger._unit(tx, whole=apply not in _FREQUENT), request)


def _note_traced(unit: UnitOfWork, service: str) -> None:
    if service not in unit.rows.traced:
        unit.rows.traced.add(service)
        from_metrics.note_traced(unit.tx, [service])


def _open_run(unit: UnitOfWork, request: budget_api.OpenRun) -> budget_api.Decision:
    decision = lifecycle.open_run(unit, request)
    _note_traced(unit, unit.runs[request.id].service or "")
    if request.ended:
        end = budget_api.EndRun(run_id=request.id, error=request.error)
        end.delivery = request.delivery.id if request.delivery else None
        end.ending = None if request.ended == "for_good" else request.ended
        return lifecycle.end_run(unit.following(), end)
    return decision


def _reserve(unit: UnitOfWork, request: budget_api.Reserve) -> budget_api.Decision:
    decision = admission.reserve(unit, request)
    if (opening := vars(request).get("opens")) and opening.service:
        _note_traced(unit, opening.service)
    return decision


_BATCHED: dict[type, Callable[[UnitOfWork, Any], budget_api.Decision]] = {
    budget_api.OpenRun: _open_run,
    budget_api.EndRun: lifecycle.end_run,
    budget_api.OpenAgent: lifecycle.open_agent,
    budget_api.EndAgent: lifecycle.end_agent,
    budget_api.Reserve: _reserve,
    budget_api.OpenAndReserve: _reserve,
    budget_api.Settle: admission.settle,
    budget_api.Extend: admission.extend,
}
_FREQUENT = {
    *(_reserve, admission.settle, admission.extend, admission.charge),
    *(lifecycle.open_agent, lifecycle.end_agent, deliveries.renew),
}
"""These leave a run's idle agents unread."""
_REFUSALS = (UnknownRun, admission.UnknownCall, Conflict)
"""A rule raises these only before it has changed anything, so the rest of its batch stands."""


class Ledger:
    def __init__(self, policy: Policy | None = None, observers: Sequence[RunObserver] = ()) -> None:
        self.policy = policy or Policy()
        self._observers = observers
        self._last_accounts: Collection[str] = ()

    def _unit(self, tx: Tx, *, whole: bool = True) -> UnitOfWork:
        return UnitOfWork(tx, self.policy, self._observers, whole=whole)

    def decide(self, tx: Tx, requests: Sequence[batches.Batched]) -> list[budget_api.Decision | Exception]:
        """As a transaction's first step: decide each in turn, as if it were alone, and write all changes once."""
        if tx.has_locks and len(requests) > 1:
            with suppress(Crowded):
                return self._decide(tx, requests, self._last_accounts)
            tx.start_over()
        return self._decide(tx, requests, None)

    def _decide(
        self, tx: Tx, requests: Sequence[batches.Batched], likely: Collection[str] | None
    ) -> list[budget_api.Decision | Exception]:
        rows = LedgerRows(tx, policy := self.policy)
        batches.read_ahead(UnitOfWork(tx, policy, batch=rows), requests, likely)
        results: list[budget_api.Decision | Exception] = []
        for request in requests:
            apply = _BATCHED[type(request)]
            unit = UnitOfWork(tx, policy, self._observers, batch=rows, whole=apply not in _FREQUENT)
            try:
                results.append(apply(unit, request))
            except _REFUSALS as refusal:
                results.append(refusal)
        rows.write()
        self._last_accounts = tuple(rows.accounts)
        return results

    open_run = _rule(_open_run)
    reserve = _rule(_reserve)
    end_run = _rule(lifecycle.end_run)
    renew = _rule(deliveries.renew)
    open_agent = _rule(lifecycle.open_agent)
    end_agent = _rule(lifecycle.end_agent)
    pass_call = _rule(admission.pass_call)
    bypass = _rule(admission.bypass)
    settle = _rule(admission.settle)
    extend = _rule(admission.extend)
    correct = _rule(admission.correct)
    charge = _rule(admission.charge)
    kill = _rule(control.kill_run)
    top_up = _rule(control.top_up)
    note_person = _rule(control.note_person)
    release = _rule(control.release)
    lift_kills = _rule(redelivery.lift_kills)
    readmit = _rule(refusals.readmit_by_id)
    observe = _rule(from_spans.observe)
    charge_metrics = _rule(from_metrics.charge)

    def sweeps(self, db: Database) -> list[Callable[[], bool]]:
        """The background steps. Each handles a slice of overdue rows in a transaction, and says if there were any."""

        def of(table: str, column: str, work: Callable[[UnitOfWork, list[str]], object]) -> Callable[[], bool]:
            return partial(sweeping.sweep, db, table, column, lambda tx, ids: work(self._unit(tx), ids))

        steps: dict[tuple[str, str], Callable[[], bool]] = {
            ("holds", "due_ns"): of("holds", "due_ns", sweep.expire_holds),
            **{("runs", column): of("runs", column, sweep.check_runs) for column in ("due_ns", "check_ns")},
            ("freezes", "due_ns"): partial(freezing.look_again, db, self._unit),
        }
        return sweeping.when_due(db, steps)

    def kill_frozen(self, db: Database) -> None:
        freezing.kill_covered(db, self._unit)

    def status(self, tx: Tx, run_id: str) -> budget_api.RunStatus | None:
        return next(iter(self.statuses(tx, [run_id])), None)

    def statuses(self, tx: Tx, run_ids: Sequence[str]) -> list[budget_api.RunStatus]:
        """The statuses of these runs, in the order given. Runs that the ledger no longer has are left out."""
        unit = UnitOfWork(tx, self.policy, lock=False)
        unit.load(run_ids)
        return [status.run_status(unit, unit.runs[run_id]) for run_id in run_ids if run_id in unit.runs]

    def lift_own_kills(self, tx: Tx, request: operator_api.TopUp) -> None:
        """For a run whose sender has just had the same top-up."""
        redelivery.lift_kills(self._unit(tx), request, senders=False)

    def prospect(self, tx: Tx, run_id: str, *, lock: bool = False) -> redelivery.Prospect:
        return redelivery.prospect(UnitOfWork(tx, self.policy, lock=lock), run_id)

    def live(self, tx: Tx, most: int, skip: int = 0, *, by_cost: bool = False) -> list[budget_api.RunStatus]:
        """The runs that are running now, the newest or the dearest first."""
        return self.statuses(tx, live.page(tx, most, skip, by_cost=by_cost))

    def gauges(self, tx: Tx) -> BudgetGauges:
        return gauges(tx, self.policy)
