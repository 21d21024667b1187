"""The runs that a shared account has stopped: letting them in again, and the runs around them."""

from msgspec.structs import replace

from killcord.budgets.ledger import killing
from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.ledger.stored import shared_accounts
from killcord.budgets.ledger.stored.accounts import StoredKill, StoredRun
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import DIMENSIONS, SPEND
from killcord.protocol import budget_api

_LIMIT_OF = {DIMENSIONS[name].reason: name for name in SPEND}


def readmit(unit: UnitOfWork, run: StoredRun) -> bool:
    """For a run that comes again: lift its kill if the account has since reset or been raised."""
    if not (run.resumable and (kill := run.account.kill) and has_lapsed(unit, kill)):
        return False
    needed_person = run.needs_person or not _is_reset(unit, kill.account or "")
    run.lift()
    run.needs_person, run.revision, run.refused_inside = needed_person, run.revision + 1, None
    unit.tx.notify(KILLS, run.id)
    return True


def has_lapsed(unit: UnitOfWork, kill: StoredKill) -> bool:
    return bool(kill.account and (_is_reset(unit, kill.account) or _is_raised(unit, kill, kill.account)))


def _is_reset(unit: UnitOfWork, account_id: str) -> bool:
    budget = shared_accounts.in_force(unit.policy.shared, account_id)
    return bool(budget and budget.period(unit.now)[0] > shared_accounts.key_of(account_id).starts_ns)


def _is_raised(unit: UnitOfWork, kill: StoredKill, account_id: str) -> bool:
    budget, name = shared_accounts.in_force(unit.policy.shared, account_id), _LIMIT_OF[kill.reason]
    if budget is None or budget.shadow or name not in budget.limits:
        return True
    account = unit.rows.peek_at_account(account_id)
    limit = shared_accounts.limits(budget, account)[name] if account else None
    return limit is None or DIMENSIONS[name].outward(limit) > (kill.limit or 0)


def readmit_by_id(unit: UnitOfWork, run_id: str) -> bool:
    """For a program that asks whether it may go on, and opens no run."""
    if lifted := readmit(unit, unit.run(run_id)):
        unit.save()
    return lifted


def pass_out(unit: UnitOfWork, run: StoredRun, request: budget_api.EndRun) -> None:
    """A run that ends only because one inside it was refused is refused too. It has not failed."""
    kill, run.refused_inside = run.refused_inside, None
    if kill and request.ending is None and (request.error or "").startswith("BudgetExceeded"):
        killing.stop(unit, run, replace(kill, at_ns=unit.now, repeated=True))
