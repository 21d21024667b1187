"""The runs, holds and accounts of one transaction. Each is read once and written once, however often it changes."""

from collections.abc import Callable, Collection, Mapping

import msgspec

from killcord.budgets import records
from killcord.budgets.ledger import bounds
from killcord.budgets.ledger.saving.call_counters import CallCounters
from killcord.budgets.ledger.saving.lifetimes import due, keep_until, next_check
from killcord.budgets.ledger.stored import archiving, freezes, holds, idle_agents, shared_accounts, terms, unlocked
from killcord.budgets.ledger.stored.accounts import SharedAccount, StoredRun, decode_run
from killcord.budgets.ledger.stored.freezes import StoredFreeze
from killcord.budgets.ledger.stored.holds import Hold
from killcord.budgets.policy.model import FOREVER, Plan, Policy
from killcord.budgets.records import CallRecord
from killcord.storage.database import SECOND, Lock, Row, Tx, replacing
from killcord.storage.queues import outbox

_RUNS = "SELECT id, state FROM runs WHERE id IN ({})"
_RUN = replacing("due_ns", "keep_until_ns", "nested", "state", "check_ns")
_RECORD_WITHIN = SECOND
_States = dict[str, bytes | None]
_encode = msgspec.msgpack.Encoder().encode


class LedgerRows:
    """In each mapping, None says that there is no such row."""

    def __init__(self, tx: Tx, policy: Policy, *, lock: bool = True) -> None:
        self.tx, self._policy, self._lock = tx, policy, lock and tx.has_locks
        self.runs: dict[str, StoredRun | None] = {}
        self.archived: dict[str, StoredRun | None] = {}
        self.accounts: dict[str, SharedAccount | None] = {}
        self.holds: dict[str, Hold | None] = {}
        self.calls: list[CallRecord] = []
        self.counters = CallCounters()
        self.traced: set[str] = set()
        """The services whose calls have been noted as seen."""
        self._seen: _States = {}
        """The stored states of the accounts, if they were read without their locks."""
        self._freezes: list[StoredFreeze] | None = None
        self._asked_freezes: Callable[[], list[Row]] | None = None
        self._changed_runs: dict[str, tuple[StoredRun, Callable[[StoredRun], Plan]]] = {}
        self._recorded: set[str] = set()
        self._changed_accounts: dict[str, SharedAccount] = {}
        self._leases: dict[str, tuple[Hold, int | None]] = {}

    def begin(self, run_ids: Collection[str], call_ids: Collection[str], account_ids: Collection[str]) -> _States:
        """As a transaction's first step: lock and read these runs, those around them, and these holds.

        Returns these accounts as they then stand, unlocked.
        """
        tx = self.tx
        while True:
            tx.lock(Lock.RUN, run_ids)
            runs, calls = tx.ask_in(_RUNS, run_ids), tx.ask_in(holds.BY_ID, call_ids)
            accounts = tx.ask_in(shared_accounts.BY_ID, account_ids)
            found = {run_id: self._decode(state) for run_id, state in runs()}
            if not (outer := {around for run in found.values() for around in run.outer}.difference(run_ids)):
                break
            tx.start_over()
            run_ids = outer.union(run_ids)
        self.runs = dict.fromkeys(run_ids) | found
        self.holds = dict.fromkeys(call_ids) | {call_id: holds.decode(state) for call_id, state in calls()}
        return dict.fromkeys(account_ids) | dict(accounts())

    def read_runs(self, run_ids: Collection[str]) -> None:
        """The runs around them are locked with them."""
        if unread := [run_id for run_id in run_ids if run_id not in self.runs]:
            tx = self.tx
            if self._lock:
                nested = tx.rows_in("SELECT state FROM runs WHERE nested = 1 AND id IN ({})", unread)
                tx.lock(Lock.RUN, {*unread, *(outer for (state,) in nested for outer in decode_run(state).outer)})
            self.runs.update(dict.fromkeys(unread))
            for run_id, state in tx.rows_in(_RUNS, unread):
                self.runs[run_id] = self._decode(state)

    def _decode(self, state: bytes) -> StoredRun:
        if (run := decode_run(state)).has_idle_agents:
            run.agents = idle_agents.RecentAgents(self.tx, run)
        return run

    def read_archived(self, run_ids: Collection[str]) -> None:
        if unread := [run_id for run_id in run_ids if run_id not in self.archived]:
            self.archived.update(dict.fromkeys(unread))
            self.archived.update((run.id, run) for run in archiving.archived_runs(self.tx, unread))

    def read_accounts(self, account_ids: Collection[str]) -> None:
        if unread := [account_id for account_id in account_ids if account_id not in self.accounts]:
            if self._lock and not self._seen:
                self.tx.lock(Lock.ACCOUNT, unread)
            states = self._states(unread)
            self.accounts.update(_decoded(states))
            if self._seen:
                self._seen.update(states)

    def read_unlocked(self, account_ids: Collection[str], known: _States) -> None:
        """Read the first accounts without their locks, if all have room. Those that are `known` need no round trip."""
        states = known | self._states([account_id for account_id in account_ids if account_id not in known])
        accounts = _decoded(states := {account_id: states[account_id] for account_id in account_ids})
        if all(not account or self._has_room(account_id, account) for account_id, account in accounts.items()):
            self._seen, self.accounts = states, accounts

    def _states(self, account_ids: Collection[str]) -> _States:
        return dict.fromkeys(account_ids) | dict(self.tx.rows_in(shared_accounts.BY_ID, account_ids))

    def _has_room(self, account_id: str, account: SharedAccount) -> bool:
        return unlocked.has_room(self._policy, account_id, account, self.tx.now)

    def _carry_over(self) -> None:
        self.tx.lock(Lock.ACCOUNT, changed := self._changed_accounts)
        for account_id, latest in self._states(changed).items():
            changed[account_id] = unlocked.carry_over(self._seen[account_id], changed[account_id], latest)
            if not self._has_room(account_id, changed[account_id]):
                raise unlocked.Crowded
        self._seen, self.accounts = {}, dict(changed)

    def peek_at_account(self, account_id: str) -> SharedAccount | None:
        """It takes no lock, since accounts are locked together later."""
        if account_id in self.accounts:
            return self.accounts[account_id]
        found = self.tx.rows_in(shared_accounts.BY_ID, [account_id])
        return shared_accounts.decode(found[0][1]) if found else None

    def hold(self, call_id: str) -> Hold | None:
        """The caller has its run's lock."""
        if call_id not in self.holds:
            self.holds[call_id] = holds.get(self.tx, call_id)
        return self.holds[call_id]

    def expect_freezes(self) -> None:
        self._asked_freezes = self._ask_freezes()

    def _ask_freezes(self) -> Callable[[], list[Row]]:
        """The lock makes a new freeze wait for the runs that this transaction lets in, so that it finds them."""
        if self._lock:
            self.tx.share(Lock.FREEZES)
        return self.tx.ask(freezes.STANDING)

    def freezes(self) -> list[StoredFreeze]:
        if self._freezes is None:
            found = (self._asked_freezes or self._ask_freezes())()
            self._freezes = [freezes.decode(state) for (state,) in found]
        return self._freezes

    def keep_run(self, run: StoredRun, plan_of: Callable[[StoredRun], Plan], *, record: bool) -> None:
        self.runs[run.id], self._changed_runs[run.id] = run, (run, plan_of)
        if record:
            self._recorded.add(run.id)

    def keep_accounts(self, accounts: Mapping[str, SharedAccount]) -> None:
        for account in accounts.values():
            account.used.clamp()
            account.held.clamp()
        self.accounts.update(accounts)
        self._changed_accounts.update(accounts)

    def keep_hold(self, hold: Hold, lease_ns: int | None = 0) -> None:
        """With no `lease_ns`, its status and lease stay as they are."""
        call_id = hold.call.id
        self.holds[call_id] = hold
        if lease_ns is not None or call_id not in self._leases:
            self._leases[call_id] = hold, lease_ns

    def _row(self, run: StoredRun, plan_of: Callable[[StoredRun], Plan]) -> Row:
        """History's row has every agent, so a run that was read in part is left for the sweep to record."""
        now, is_recorded = self.tx.now, run.id in self._recorded
        if run.has_idle_agents and (not run.running or idle_agents.is_crowded(run)):
            idle_agents.gather(run)
        if not idle_agents.is_partial(run):
            if run.record_due_ns:
                self._recorded.add(run.id)
            run.record_due_ns = None
        elif is_recorded:
            run.record_due_ns = min(run.record_due_ns or FOREVER, now + _RECORD_WITHIN)
        due_ns = due(run, plan_of, now)
        if run.record_due_ns:
            due_ns = min(due_ns or FOREVER, run.record_due_ns)
        state = _encode(idle_agents.set_apart(self.tx, run))
        return run.id, run.received_ns, due_ns, keep_until(run), int(bool(run.outer)), state, next_check(run)

    def write(self, gone: Collection[str] = ()) -> None:
        """Write what has changed, and its rows of history. The runs that are `gone` have proved to be none.

        Raises `Crowded` if accounts were read without their locks, and the decisions have to be made again with them.
        """
        tx, rows, told = self.tx, [], []
        for run_id, (run, plan_of) in self._changed_runs.items():
            if run_id in gone:
                self.runs[run_id] = None
                self.archived.pop(run_id, None)
                tx.write("DELETE FROM runs WHERE id = ?", (run_id,))
            else:
                rows.append(self._row(run, plan_of))
            if run_id in self._recorded and not idle_agents.is_partial(run):
                told.append(run.record(bounds.limits(run, plan_of(run)), terms.encode(run), deleted=run_id in gone))
        tx.insert("runs", rows, _RUN)
        if self._leases:
            holds.save(tx, self._leases)
        if self.calls:
            outbox.put(tx, records.CALLS, self.calls)
        if told:
            outbox.put(tx, records.RUNS, told)
        if self._seen:
            self._carry_over()
        if self._changed_accounts:
            shared_accounts.save(tx, self._changed_accounts)
        self.counters.flush(tx)
        self.calls.clear()
        self._changed_runs, self._recorded, self._changed_accounts, self._leases = {}, set(), {}, {}


def _decoded(states: _States) -> dict[str, SharedAccount | None]:
    return {account_id: shared_accounts.decode(state) if state else None for account_id, state in states.items()}
