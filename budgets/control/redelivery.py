"""What an operator who wants a run delivered again has to know of it, and the lifting of its kills."""

from typing import NamedTuple

from killcord.budgets.control import runs
from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.ledger.shared import refusals
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import DIMENSIONS, from_wire
from killcord.protocol.operator_api import TopUp

_LIMIT_OF = {dimension.reason: name for name, dimension in DIMENSIONS.items()}


class Prospect(NamedTuple):
    """The defaults are for a run that the ledger no longer has."""

    working: bool = False
    waiting: str | None = None
    """paused or will_retry."""
    delivery: str | None = None
    """Identifies the latest."""
    lost: bool = False
    killed_for: tuple[str, ...] = ()
    """The limits that have killed it or an agent in it, or "operator" or "freeze"."""
    shared_budget: str | None = None
    """The one that made such a kill, if any did."""
    tags: dict[str, str] | None = None
    is_command: bool = False


def prospect(unit: UnitOfWork, run_id: str) -> Prospect:
    unit.load([run_id])
    if (run := unit.runs.get(run_id)) is None:
        return Prospect()
    last = run.deliveries[-1] if run.deliveries else None
    kills = [account.kill for account in (run.account, *run.agents.values()) if account.kill]
    if run.account.kill and run.account.kill.freeze and not unit.freeze_of(run, f"not {run.version}"):
        # Only its version is frozen. Another lifts the kill as it opens the run, and the same one is refused then.
        kills.remove(run.account.kill)
    standing = [kill for kill in kills if not (run.resumable and refusals.has_lapsed(unit, kill))]
    return Prospect(
        working=run.running and not run.account.kill,
        waiting=run.state if run.state in ("paused", "will_retry") and not run.is_lifted else None,
        delivery=f"{last.id}/{last.number}" if last else None,
        lost=bool(last and last.ending == "lost"),
        killed_for=tuple(sorted({_LIMIT_OF.get(kill.reason, kill.budget) for kill in standing})),
        shared_budget=next((kill.budget for kill in standing if kill.account), None),
        tags=run.tags,
        is_command=run.is_command,
    )


def lift_kills(unit: UnitOfWork, request: TopUp, *, senders: bool = True) -> None:
    """Top up whatever ran out: the run, its agents or its sender. No shared account is raised."""
    run = unit.run(request.run_id)
    killed = [account for account in (run.account, *run.agents.values()) if account.kill]
    spent = (runs.ran_out(unit, run, kill) for account in killed if (kill := account.kill) and not kill.account)
    for account in [*killed, *(bound.account for bound in spent if senders and bound and bound.outer)]:
        runs.add_to(account, from_wire(request.add))
    runs.lift(run, [account.kill for account in killed if account.kill])
    run.active_ns, run.revision = unit.now, run.revision + 1
    unit.tx.notify(KILLS, run.id)
    unit.save()
