"""Brings back the log of decisions, and what only the log tells of: freezes, and limits that were raised."""

import json
from collections.abc import Collection

import msgspec

from killcord.budgets.control.runs import add_to
from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.ledger.stored import shared_accounts
from killcord.budgets.ledger.stored.accounts import SharedAccount
from killcord.budgets.ledger.stored.freezes import StoredFreeze
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import DIMENSIONS, Limits
from killcord.budgets.policy.model import Policy
from killcord.budgets.records import ACCOUNTS, AccountRecord
from killcord.sidecar.backup.attention import each_slice
from killcord.sidecar.backup.later import Later
from killcord.storage import decisions
from killcord.storage.database import Database, Lock, Tx
from killcord.storage.decisions import TOPIC, DecisionRecord


def bring_back_freezes(db: Database, later: Later) -> None:
    """This goes before the runs: one that a freeze has killed is let go as soon as none covers it."""

    def apply(tx: Tx, rows: list[DecisionRecord]) -> None:
        tx.lock(Lock.SCHEMA, ["freezes"])
        for row in (row for row in rows if row.kind in ("freeze", "unfreeze")):
            last = decisions.latest(tx, "subject", row.subject)
            if (last and last.decided_ns // 1000 > row.decided_ns // 1000) or not decisions.restore(tx, row):
                continue
            freeze = StoredFreeze(row.id, json.loads(row.details), row.decided_ns, row.decided_by, row.note)
            tx.execute("DELETE FROM freezes WHERE id = ?", (freeze.key,))
            if row.kind == "freeze":
                tx.execute("INSERT INTO freezes VALUES (?, ?, ?)", (freeze.key, tx.now, msgspec.msgpack.encode(freeze)))

    each_slice(db, later, TOPIC, (), apply)


def bring_back_log(db: Database, policy: Policy, later: Later, topped_up: Collection[str]) -> int:
    """An addition commits with its row of the log, so it is made once. The runs in `topped_up` already have theirs."""

    def apply(tx: Tx, rows: list[DecisionRecord]) -> None:
        for row in rows:
            if row.kind not in ("freeze", "unfreeze") and decisions.restore(tx, row):
                added = _added(row)
                if row.run_id and (added or row.kind == "top_up"):
                    _top_up(UnitOfWork(tx, policy), row, row.run_id, added, topped_up)
                for subject in (row.subject, *row.also_raised):
                    if subject.startswith("account:"):
                        _raise(tx, policy, subject.removeprefix("account:"), added)

    return each_slice(db, later, TOPIC, (), apply)


def _added(row: DecisionRecord) -> Limits:
    amounts = json.loads(row.details).get("add") or {}
    return {name: DIMENSIONS[name].inward(amount) for name, amount in amounts.items() if amount is not None}


def _top_up(unit: UnitOfWork, row: DecisionRecord, run_id: str, added: Limits, topped_up: Collection[str]) -> None:
    """The run's own kill is not touched, since its row in history says how that stands."""
    agent = json.loads(row.details).get("agent")
    others = [
        json.loads(subject.removeprefix("in-run:")) for subject in row.also_raised if subject.startswith("in-run:")
    ]
    unit.load({run_id, *(owner for owner, _ in others)})
    named = [(run_id, agent)]
    if row.kind == "redrive" and (run := unit.runs.get(run_id)):
        named = [(run_id, name) for name, account in run.agents.items() if account.kill] or named
    for owner, name in [*named, *others]:
        if owner not in topped_up and (run := unit.runs.get(owner)) and run.received_ns <= row.decided_ns:
            add_to(run.agent(name) if name else run.account, added)
    if run := unit.runs.get(run_id):
        run.resumable, run.revision = True, max(run.revision, (row.seen or 0) + 1)
        for name, account in run.agents.items():
            if agent in (None, name) and account.kill and account.kill.at_ns <= row.decided_ns:
                account.kill, account.streaks = None, {}
                unit.tx.notify(KILLS, run.id)
    unit.save()


def _raise(tx: Tx, policy: Policy, account_id: str, added: Limits) -> None:
    tx.lock(Lock.ACCOUNT, [account_id])
    name, _, value, _, starts = json.loads(account_id)
    if row := tx.row("SELECT state FROM accounts WHERE id = ?", (account_id,)):
        account = shared_accounts.decode(row[0])
    elif budget := shared_accounts.in_force(policy.shared, account_id):
        _, scope = shared_accounts.names(budget, value, starts)
        account = SharedAccount(budget=name, scope=scope, starts_ns=starts, ends_ns=budget.period(starts)[1])
    else:
        return
    add_to(account, added)
    account.revision += 1
    shared_accounts.save(tx, {account_id: account})


def keep_accounts_rows(db: Database, later: Later) -> None:
    """An account with no window would otherwise get a second row in history."""

    def apply(tx: Tx, rows: list[AccountRecord]) -> None:
        first = {row.id: row.received_ns for row in rows if row.period is None}
        tx.lock(Lock.ACCOUNT, first)
        found = tx.rows_in("SELECT id, state FROM accounts WHERE id IN ({})", first)
        accounts = {account_id: shared_accounts.decode(state) for account_id, state in found}
        for account_id, account in accounts.items():
            account.recorded_ns = account.recorded_ns or first[account_id]
        shared_accounts.save(tx, accounts)

    each_slice(db, later, ACCOUNTS, (), apply)
