"""Putting one moment of a past run to the ledger's rules, in the order in which the run would have met them."""

from collections.abc import Sequence
from functools import lru_cache

from killcord.budgets.backtest.headroom import Room
from killcord.budgets.backtest.past import PastRun
from killcord.budgets.ledger import killing
from killcord.budgets.ledger.admission import counts, sizing
from killcord.budgets.ledger.admission.waiting import Place
from killcord.budgets.ledger.bounds import Bound
from killcord.budgets.ledger.stored.accounts import Spend, StoredKill, StoredRun
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import SPEND
from killcord.budgets.policy.model import BUILT_IN, Budget
from killcord.budgets.pricing.calls import Quote, StoredTerms
from killcord.protocol import budget_api

_TERMS = StoredTerms()


class Asking:
    def __init__(
        self, unit: UnitOfWork, run: PastRun, stored: StoredRun, at: int, steps: int, seconds: int | None
    ) -> None:
        """Brings the run up to this moment. `run.spent` has these `steps` already, and `seconds` is its time limit."""
        self._unit, self._run, self._stored, self._is_end = unit, run, stored, not steps
        account, ends = stored.account, run.started_ns + run.elapsed_ns
        # Calls after its clock had stopped were made on resuming, and the pause is not the run's time.
        self._has_ended, before = at > ends, run.spent.steps - steps
        has_deadline = run.guarded and seconds is not None and not self._has_ended
        unit.now = min(at, run.started_ns + (seconds or 0)) if has_deadline else at
        account.elapsed_ns = min(max(unit.now - run.started_ns, 0), run.elapsed_ns)
        account.tools_seen = run.so_far(run.tool_calls, before, self._has_ended)
        if not run.guarded:
            return
        account.retries = run.so_far(run.retries, before, self._has_ended)
        if self._has_ended:
            stored.at_entry = {name: account.reading(name, at) for name in BUILT_IN}
        if unit.now < at:
            self._enforce(unit.bounds(stored), None)
        for _ in range(self._now(run.retries) - account.retries):
            self._enforce(_clocks(own := unit.bounds(stored)), None)
            if not account.kill:
                counts.demand(unit, stored, own, None, "retry", None, "retries")
            if _note(unit, run, account.kill):
                break
            counts.use_retry(unit, stored, [])

    def call(
        self,
        agents: list[str],
        shared: list[tuple[Budget, str]],
        rooms: Sequence[Room],
        guarded: bool,
        started: int,
        spend: Spend,
    ) -> None:
        """A guarded call that would put its run over is refused. A span reports a call that is already made."""
        run, stored, by = self._run, self._stored, agents[-1] if agents else None
        if run.stopped_ns is not None and (guarded or started >= run.stopped_ns):
            return
        asks = guarded and run.guarded
        found = self._unit.bounds(stored, agents if asks else agents[-1:], shared)
        if asks and _note(self._unit, run, self._refusal(agents, found, spend)):
            return
        for used, _ in rooms:
            used.add(spend)
        if not asks:
            stored.account.tools_seen = self._now(run.tool_calls)
        self._enforce(found, by)

    def finish(self) -> None:
        """The tool calls that follow a call, or the run's end."""
        run, stored = self._run, self._stored
        if run.stopped_ns is None and (self._is_end or stored.account.tools_seen < self._now(run.tool_calls)):
            stored.account.tools_seen = self._now(run.tool_calls)
            self._enforce(self._unit.bounds(stored), None)

    def _refusal(self, agents: list[str], found: list[Bound], spend: Spend) -> StoredKill | None:
        """History does not have the call's worst case, so it asks for what it used."""
        unit, stored, by = self._unit, self._stored, agents[-1] if agents else None
        killing.enforce(unit, stored, _clocks(found), by)
        if not stored.kill_for(agents):
            worst = sizing.WorstCase(_request(by), Quote(spend.usd * 1000, 0, _TERMS, extra_tokens=spend.tokens))
            spending = [bound for bound in found if bound.dimension in SPEND]
            sizing.size(unit, stored, spending, worst, Place(unit, "", []))
        return stored.kill_for(agents)

    def _now(self, total: int) -> int:
        return self._run.so_far(total, self._run.spent.steps, self._has_ended or self._is_end)

    def _enforce(self, found: list[Bound], by: str | None) -> None:
        if not (account := self._stored.account).kill:
            killing.enforce(self._unit, self._stored, found, by)
            _note(self._unit, self._run, account.kill)


def at_opening(unit: UnitOfWork, run: PastRun, stored: StoredRun) -> None:
    unit.now = run.started_ns
    killing.enforce(unit, stored, unit.bounds(stored), None)
    _note(unit, run, stored.account.kill)


def _note(unit: UnitOfWork, run: PastRun, kill: StoredKill | None) -> bool:
    if kill and kill.agent:
        run.kill = run.kill or kill
    elif kill and run.stopped_ns is None:
        run.kill, run.stopped_ns = kill, unit.now
    return kill is not None


@lru_cache(maxsize=4096)
def _request(agent: str | None) -> budget_api.Reserve:
    """It is slow to make, so the call's amounts are in its quote."""
    request = budget_api.Reserve(id="past", run_id="past", input_tokens=0, max_output_tokens=0)
    return request.model_copy(update={"agents": [agent] if agent else []})


def _clocks(found: list[Bound]) -> list[Bound]:
    return [bound for bound in found if bound.dimension == "seconds"]
