"""The limits that need no hold: retries, tool calls and repeats."""

from killcord.budgets.ledger import killing, status
from killcord.budgets.ledger.bounds import Bound
from killcord.budgets.ledger.lifecycle import first_time, take_up
from killcord.budgets.ledger.stored.accounts import RunAccount, StoredRun
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.protocol import budget_api


def charge(unit: UnitOfWork, request: budget_api.Charge) -> budget_api.Decision:
    run, agents, now = unit.run(request.run_id), request.agents, unit.now
    take_up(unit, run, agents)
    bounds, by = unit.bounds(run, agents), agents[-1] if agents else None
    killing.enforce(unit, run, (bound for bound in bounds if bound.dimension == "seconds"), by)
    dimension = "retries" if request.kind == "retry" else "tool_calls"
    fingerprint = None if request.kind == "retry" else request.fingerprint
    if not run.kill_for(agents) and first_time(unit.tx, run, request.id, remember=False):
        refusing = (b for b in bounds if not b.shadow and _refuses(b, "tool", fingerprint, dimension))
        if request.optional and (bound := next(refusing, None)):
            return budget_api.Decision(decision="kill", kill=bound.kill(bound.outer or run, now, by).to_wire())
        if request.kind == "tool_call":
            use_tool(unit, run, agents, bounds, fingerprint)
        else:
            demand(unit, run, bounds, by, "retry", None, dimension)
            if not run.kill_for(agents):
                use_retry(unit, run, agents)
        if not run.kill_for(agents):
            first_time(unit.tx, run, request.id)
    unit.save()
    return status.decision(run, agents, bounds, now)


def demand(
    unit: UnitOfWork,
    run: StoredRun,
    bounds: list[Bound],
    by: str | None,
    kind: str,
    fingerprint: str | None,
    one_of: str | None,
) -> None:
    """Kill if this fingerprint would exceed `repeats`, or if the limit named by `one_of` is used up."""
    for bound in bounds:
        if bound.dimension in ("repeats", one_of) and _refuses(bound, kind, fingerprint, one_of):
            killing.breach(unit, run, bound, by)


def _refuses(bound: Bound, kind: str, fingerprint: str | None, one_of: str | None) -> bool:
    if not isinstance(account := bound.account, RunAccount):
        return False
    if bound.dimension == "repeats":
        return fingerprint is not None and account.streak(kind, fingerprint) > bound.limit
    if bound.dimension != one_of:
        return False
    # The span of a tool call comes after the asking, so the count that was asked for is the one to add to.
    return bound.limit + bound.start <= account.inner.get(one_of, 0) + (
        account.tools_asked if one_of == "tool_calls" else account.retries
    )


def use_retry(unit: UnitOfWork, run: StoredRun, agents: list[str]) -> None:
    unit.draw(run, "retries", 1)
    for account in run.accounts(agents):
        account.retries += 1


def use_tool(unit: UnitOfWork, run: StoredRun, agents: list[str], bounds: list[Bound], fingerprint: str | None) -> None:
    demand(unit, run, bounds, agents[-1] if agents else None, "tool", fingerprint, "tool_calls")
    if not run.kill_for(agents):
        unit.draw(run, "tool_calls", 1)
        for account in run.accounts(agents):
            account.tools_asked += 1
            account.repeat("tool", fingerprint)
