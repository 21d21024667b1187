"""Binds a run again as its row of history says: limits set in code, top-ups, and what the runs inside it have used."""

from killcord.budgets.ledger import killing
from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.ledger.stored.accounts import RunAccount, StoredKill, StoredRun
from killcord.budgets.ledger.stored.terms import AccountTerms, RunTerms
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import Limits
from killcord.protocol.budget_api import Reason

_RESTORE = "restore"
"""The budget's name in a kill."""


def _accounts(run: StoredRun, terms: RunTerms) -> list[tuple[RunAccount, AccountTerms]]:
    return [(run.account, terms.own), *((run.agent(name), its) for name, its in terms.agents.items())]


def add_missing(run: StoredRun, terms: RunTerms) -> None:
    """This takes nothing from a run whose state in the ledger is later than history's."""
    for account, its in _accounts(run, terms):
        account.limits = its.limits | account.limits
        account.inner |= {name: max(used, account.inner.get(name, 0)) for name, used in its.inner.items()}
        account.tools_asked = max(account.tools_asked, its.tools_asked)
        account.retries = max(account.retries, its.retries)


def carry_over(run: StoredRun, terms: RunTerms, agents: list[str], used: Limits) -> None:
    """Count against a run's limits what history has in an earlier row of it."""
    for account in run.accounts([name for name in agents if name in terms.agents]):
        account.inner |= {name: account.inner.get(name, 0) + amount for name, amount in used.items()}


def follow(unit: UnitOfWork, run: StoredRun, terms: RunTerms) -> None:
    """The run already has history's state and deliveries."""
    run.outer, run.senders, run.at_entry = terms.outer, terms.senders, terms.at_entry
    run.is_command, run.ends = terms.is_command, terms.ends
    for account, its in _accounts(run, terms):
        account.limits, account.extra, account.from_earlier = its.limits, its.extra, its.from_earlier
    for name, its in terms.agents.items():
        agent = run.agent(name)
        if agent.kill != its.kill:
            agent.kill, agent.streaks = its.kill, {}
            unit.tx.notify(KILLS, run.id)
        agent.guarded, agent.entries = agent.guarded or run.account.guarded, its.entries
        if run.running and agent.entries and not agent.kill:
            agent.start_clock(unit.now)
        else:
            agent.stop_clock(unit.now)
    live = {number: (delivery_id, renew_ns) for number, delivery_id, renew_ns in terms.live}
    for delivery in run.live:
        if delivery.number in live:
            delivery.id, delivery.renew_ns = live[delivery.number]


def has_top_ups(terms: RunTerms) -> bool:
    return any(its.extra for its in (terms.own, *terms.agents.values()))


def was_stopped(run: StoredRun) -> bool:
    """By `stop_unknown`, in a catch-up that was interrupted."""
    return run.account.kill is not None and run.account.kill.budget == _RESTORE


def stop_unknown(unit: UnitOfWork, run: StoredRun) -> None:
    """An earlier release wrote no limits to history, and the run must not go on without them."""
    message = (
        f"Run {run.name or run.id!r} was stopped ({Reason.OPERATOR}): the ledger was restored, and history does not "
        "have the limits that its code set. Have an operator top the run up, and open it again."
    )
    killing.stop(unit, run, StoredKill(Reason.OPERATOR, message, _RESTORE, unit.now))
