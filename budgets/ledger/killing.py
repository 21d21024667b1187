"""Stopping a run or an agent, for a limit that it has passed or for any other reason."""

from collections.abc import Iterable

from msgspec.structs import replace

from killcord.budgets.ledger import bounds
from killcord.budgets.ledger.bounds import Bound
from killcord.budgets.ledger.stored import shared_accounts
from killcord.budgets.ledger.stored.accounts import StoredKill, StoredRun
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.protocol.budget_api import Reason

KILLS = "kills"
"""The channel that carries the id of each run whose kills change."""


def enforce(unit: UnitOfWork, run: StoredRun, checked: Iterable[Bound], by: str | None) -> None:
    """Kill the run or its agents if a limit is exceeded, a deadline has passed, or an enclosing run is killed."""
    now = unit.now
    if run.id in unit.arriving and run.running and (freeze := unit.freeze_of(run, run.version)):
        stop(unit, run, freeze.kill(run, now))
    for outer, agents in unit.around(run.outer) if run.running else ():
        if kill := outer.kill_for(agents):
            stop(unit, run, replace(kill, agent=None, repeated=kill.account is not None))
    for bound in checked:
        left = bound.left(now)
        if left < 0 or (left == 0 and bound.dimension == "seconds" and run.account.guarded):
            breach(unit, run, bound, bound.agent or by)


def breach(
    unit: UnitOfWork, run: StoredRun, bound: Bound, by: str | None, wanted: int = 0, *, cut_short: bool = False
) -> StoredKill | None:
    """Kill for this bound. In shadow mode only record it, once, and return None."""
    owner = bound.outer or run
    if not bound.shadow:
        kill = bound.kill(owner, unit.now, by, wanted, cut_short=cut_short)
        if owner.id in run.senders and owner.state == "completed":
            # A sender that has done its own work has not failed.
            kill.message = f"Run {run.name or run.id!r} draws on the budget of the run that sent it. {kill.message}"
        else:
            kill = stop(unit, owner, kill)
        return kill if owner is run else stop(unit, run, replace(kill, agent=None))
    if all(kill.budget != bound.budget for kill in owner.shadow_kills):
        kill = bound.kill(owner, unit.now, by, wanted)
        owner.shadow_kills.append(kill)
        if bound.budget == bounds.BUILT_IN:
            unit.tx.count("built_in_limits_passed", (owner.service or "", bound.dimension))
        else:
            unit.tx.count("kills", (run.service or "", by or "", kill.reason.value, "shadow"))
    return None


def stop(unit: UnitOfWork, run: StoredRun, kill: StoredKill) -> StoredKill:
    """The first kill stands, and is returned."""
    account = run.agent(kill.agent) if kill.agent else run.account
    if earlier := run.account.kill or account.kill:
        return earlier
    account.kill, run.revision = kill, run.revision + 1
    account.stop_clock(unit.now)
    if not kill.agent:
        run.released = False
        if len(run.deliveries) > 1 and run.live and not kill.freeze:
            unit.take_version(run, run.live[-1])
        if run.running:
            run.finish(unit.now if account.guarded else run.last_span_ns, run.outcome or "abandoned")
    unit.tx.notify(KILLS, run.id)
    if kill.account and _refuse(unit, run, kill, kill.account):
        return kill
    is_new = run.received_ns == unit.now and run.id in unit.arriving
    if kill.freeze and ((is_new and not run.resumable) or (run.ends and not run.account.held.steps)):
        run.released = kill.repeated = True  # No work of it is cut short, so it needs no dead letter.
        return kill
    unit.news.kills.append((run, kill))
    agent = "" if kill.reason is Reason.OPERATOR else kill.agent or kill.by or ""
    unit.tx.count("kills", (run.service or "", agent, kill.reason.value, "enforce"))
    return kill


def _refuse(unit: UnitOfWork, run: StoredRun, kill: StoredKill, account_id: str) -> bool:
    """Note a shared account's kill, and return whether an earlier run's dead letter stands for it."""
    budget = shared_accounts.in_force(unit.policy.shared, account_id)
    run.released = kill.repeated = shared_accounts.refuse(budget, unit.account(account_id), kill)
    run.note_stopped_by(account_id)
    for outer, _ in unit.around(run.outer):
        outer.refused_inside = kill
    return kill.repeated
