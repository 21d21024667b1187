"""The runs and accounts that one transaction works on: locked and read once, changed in memory, written at the end."""

from collections.abc import Collection, Iterable, Sequence

import msgspec

from killcord.budgets.ledger import bounds, bypasses
from killcord.budgets.ledger.bounds import Bound
from killcord.budgets.ledger.rows import LedgerRows
from killcord.budgets.ledger.saving import outcomes
from killcord.budgets.ledger.saving.news import News, tell_ending
from killcord.budgets.ledger.saving.observer import RunObserver
from killcord.budgets.ledger.stored import archiving, freezes, idle_agents, shared_accounts
from killcord.budgets.ledger.stored.accounts import Outer, SharedAccount, Spend, StoredRun
from killcord.budgets.ledger.stored.archiving import RESUMABLE_FOR
from killcord.budgets.ledger.stored.holds import Hold
from killcord.budgets.ledger.stored.stored_delivery import StoredDelivery
from killcord.budgets.policy.dimensions import SPEND
from killcord.budgets.policy.model import Budget, Plan, Policy
from killcord.budgets.records import CallRecord
from killcord.protocol.budget_api import OpenRun
from killcord.storage.database import HOUR, Tx

_PASSED_ON = (*SPEND, "tool_calls", "retries")
"""The limits that also apply to nested runs. The deadline is not one: they are stopped by the outer run's kill."""


class UnknownRun(Exception):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"The ledger has no run {run_id!r}. It was never opened, or it ended long ago.")


class UnitOfWork:
    """Load every run first, then move spend, then ask for bounds: that takes the locks in their order."""

    def __init__(
        self,
        tx: Tx,
        policy: Policy,
        observers: Sequence[RunObserver] = (),
        *,
        lock: bool = True,
        batch: LedgerRows | None = None,
        whole: bool = True,
    ) -> None:
        """The units of a `batch` see each other's changes, and its owner writes them all at the end.

        A rule that names each agent that it needs can do without `whole` runs.
        """
        self.tx, self.now, self.policy, self._whole = tx, tx.now, policy, whole
        self.rows, self._is_alone = batch or LedgerRows(tx, policy, lock=lock), not batch
        self.runs: dict[str, StoredRun] = {}
        self.calls = self.rows.calls
        self.news = News()
        self.arriving: set[str] = set()
        """The runs that are new, resumed or relabelled, and that a freeze may therefore cover."""
        self._idle: dict[str, StoredRun] = {}
        self._observers = observers
        self._accounts: dict[str, SharedAccount] = {}
        self._moves: dict[str, SharedAccount] = {}
        self._budgets: dict[str, Budget] = {}
        self._plans: dict[str, Plan] = {}
        self._shares: dict[str, list[tuple[Budget, str | None]]] = {}

    def following(self) -> "UnitOfWork":
        """For the next decision of the same transaction."""
        return UnitOfWork(self.tx, self.policy, self._observers, batch=None if self._is_alone else self.rows)

    def load(self, run_ids: Collection[str], *, archived: bool = True) -> None:
        """These runs, and those that they were opened inside."""
        rows, missing = self.rows, []
        outer: set[str] = set()
        rows.read_runs(run_ids)
        for run_id in run_ids:
            if not (run := rows.runs[run_id]):
                if run_id not in self.runs:
                    missing.append(run_id)
                continue
            outer.update((run := self.runs.setdefault(run_id, run)).outer)
            if run.has_idle_agents and self._whole:
                idle_agents.gather(run)
            if run.account.kill and run.account.kill.freeze:
                self.thaw(run, run.version)
        if missing and archived:
            rows.read_archived(missing)
            for run in filter(None, map(rows.archived.get, missing)):
                if self.now - run.active_ns >= RESUMABLE_FOR or run.resumable:
                    self._idle[run.id] = run
                else:
                    outer.update(self.runs.setdefault(run.id, run).outer)
        if outer and (outer := outer - self.runs.keys() - set(run_ids)):
            self.load(outer)

    def freeze_of(self, run: StoredRun, version: str | None) -> freezes.StoredFreeze | None:
        return next((freeze for freeze in self.rows.freezes() if freeze.covers(run, version)), None)

    def thaw(self, run: StoredRun, version: str | None) -> None:
        """A job that a freeze killed may go on once none covers it."""
        if (kill := run.account.kill) and kill.freeze and run.resumable:
            if not (freeze := self.freeze_of(run, version)):
                run.lift()
            elif freeze.id != kill.freeze:
                run.account.kill = msgspec.structs.replace(freeze.kill(run, kill.at_ns), repeated=kill.repeated)

    def around(self, outer: Outer) -> list[tuple[StoredRun, list[str]]]:
        """Those of the enclosing runs that the ledger still has, each with its agents."""
        return [(self.runs[run_id], agents) for run_id, agents in outer.items() if run_id in self.runs] if outer else []

    def draw(self, run: StoredRun, dimension: str, amount: int) -> None:
        """Count what a run has used against the runs around it."""
        for outer, agents in self.around(run.outer):
            for account in outer.accounts(agents):
                account.inner[dimension] = min(max(account.inner.get(dimension, 0) + amount, 0), 2**61)
            if outer.id in run.senders:
                outer.at_entry[dimension] = outer.at_entry.get(dimension, 0) + amount

    def run(self, run_id: str) -> StoredRun:
        self.load([run_id])
        if run_id not in self.runs:
            raise UnknownRun(run_id)
        return self.runs[run_id]

    def create(self, run_id: str, started_ns: int) -> StoredRun:
        if idle := self._idle.get(run_id):
            run = archiving.unspent(idle)
            run.received_ns, run.active_ns, run.started_ns = self.now, self.now, started_ns
        else:
            run = StoredRun(run_id, self.now, self.now, started_ns)
        self.runs[run_id] = run
        return run

    def plan(self, run: StoredRun) -> Plan:
        if (plan := self._plans.get(run.id)) is None:
            plan = self._plans[run.id] = self.policy.plan(run.labels())
        return plan

    def shares(self, run: StoredRun) -> list[tuple[Budget, str | None]]:
        """The shared budgets that match the run or any run around it, each with the value of its `per`."""
        if (found := self._shares.get(run.id)) is None:
            around = [outer.labels() for outer, _ in self.around(run.outer)] or run.enclosing
            found = self._shares[run.id] = self.policy.shares([run.labels(), *around])
        return found

    def label(
        self,
        run: StoredRun,
        name: str | None,
        service: str | None,
        version: str | None,
        tags: dict[str, str],
        enclosing: list[dict[str, str]] | None = None,
    ) -> bool:
        """Add missing labels, and return whether there were any. Spend moves to the shared accounts that now apply."""
        enclosing = run.enclosing if enclosing is None else enclosing
        labelled = (run.name or name, run.service or service, run.version or version, tags | run.tags, enclosing)
        if labelled == (run.name, run.service, run.version, run.tags, run.enclosing):
            return False
        idle_agents.gather(run)
        self._share_all(run, -1)
        run.name, run.service, run.version, run.tags, run.enclosing = labelled
        self.relabelled(run)
        self._share_all(run, 1)
        self.arriving.add(run.id)
        return True

    def keep_input(self, run: StoredRun, request: OpenRun) -> None:
        run.has_input = True
        for observer in self._observers:
            observer.given(self.tx, request)

    def set_version(self, run: StoredRun, version: str) -> None:
        """What it has spent stays on the accounts of the version that spent it."""
        if version != run.version:
            run.version = version
            self.relabelled(run)

    def take_version(self, run: StoredRun, delivery: StoredDelivery | None) -> None:
        """Deliveries on two versions may overlap, and the one that began last need not be the one that remains."""
        if delivery and delivery.version:
            self.set_version(run, delivery.version)

    def relabelled(self, run: StoredRun) -> None:
        self._plans.pop(run.id, None)
        self._shares.clear()

    def _share_all(self, run: StoredRun, sign: int) -> None:
        for agents, at, spend in run.spent():
            self.share(run, agents, at, spend, sign)

    def share(self, run: StoredRun, agents: Sequence[str], at: int, spend: Spend, sign: int = 1) -> None:
        for _, account_id in self.shared(run, agents, at):
            self._moves[account_id].used.add(spend, sign)

    def shared(self, run: StoredRun, agents: Sequence[str], at: int) -> list[tuple[Budget, str]]:
        """The shared budgets that a call inside these agents at this time draws on, each with its account's id."""
        if run.outer:
            agents = [*(agent for around in run.outer.values() for agent in around), *agents]
        found = []
        for budget, label in self.shares(run):
            for value in budget.scopes(label, agents):
                starts, ends = budget.period(at)
                account_id, scope = shared_accounts.names(budget, value, starts)
                if account_id not in self._moves:
                    move = SharedAccount(budget=budget.name, scope=scope, starts_ns=starts, ends_ns=ends)
                    self._moves[account_id] = move
                self._budgets[account_id] = its_own = budget.of(value) if budget.plans else budget
                found.append((its_own, account_id))
        return found

    def account(self, account_id: str) -> SharedAccount | None:
        """A shared account, with pending changes applied. Changed accounts are locked together, in a fixed order."""
        if self._moves or account_id not in self._accounts:
            self.rows.read_accounts(wanted := {account_id, *self._moves})
            for wanted_id in wanted:
                if found := self.rows.accounts[wanted_id]:
                    self._accounts[wanted_id] = found
            for moved_id, move in self._moves.items():
                if (account := self._accounts.setdefault(moved_id, move)) is not move:
                    account.used.add(move.used)
                    account.held.add(move.held)
            self._moves.clear()
        return self._accounts.get(account_id)

    def hold(self, run: StoredRun, hold: Hold, sign: int) -> None:
        spend = hold.spend
        if unread := hold.outer.keys() - self.runs.keys():
            self.load(unread)
        for holder, agents in ((run, hold.agents), *self.around(hold.outer)):
            for account in holder.accounts(agents):
                account.held.add(spend, sign)
                account.held.clamp()
        for account_id in hold.account_ids:
            self._moves.setdefault(account_id, SharedAccount()).held.add(spend, sign)

    def charge(self, run: StoredRun, agents: list[str], calls: Sequence[CallRecord], at: int, sign: int = 1) -> None:
        """Put calls on every account that they touch, or with a sign of -1 take them off. They have the same agents."""
        tokens = usd = 0
        for call in calls:
            given, made = call.input_tokens, call.output_tokens
            tokens += (given or 0) + (made or 0)
            usd += call.nano_usd or 0
            if not call.guarded:
                run.unguarded_calls += sign
            if given is None or made is None:
                run.unreported_calls += sign
            if call.estimated or call.unpriced:
                run.estimated_calls += sign * call.estimated
                run.unpriced_calls += sign * call.unpriced
        spend = Spend(sign * len(calls), sign * tokens, sign * usd)
        run.account.used.add(spend)
        for name in dict.fromkeys(agents) if len(agents) > 1 else agents:
            run.agent(name).used.add(spend)
        for dimension in SPEND if run.outer else ():
            self.draw(run, dimension, getattr(spend, dimension))
        path = calls[0].agents
        hours = run.hours.setdefault("\0".join(path), {})
        if (spent := hours.get(at // HOUR)) is None:
            hours[at // HOUR] = spend
        else:
            spent.add(spend)
        if self.shares(run):
            self.share(run, path, at, spend)
        self.rows.counters.add(calls, sign)

    def bounds(
        self, run: StoredRun, agents: Iterable[str] = (), shared: Iterable[tuple[Budget, str]] = ()
    ) -> list[Bound]:
        """The run's bounds, those around it and the shared ones, then each agent's: the widest kill comes first."""
        plan = self.plan(run)
        found = bounds.of_run(run, plan)
        for outer, names in self.around(run.outer):
            theirs = bounds.of_run(outer, self.plan(outer))
            if outer.id in run.senders:
                theirs = [bound for bound in theirs if bound.budget != bounds.BUILT_IN]
            theirs += (bound for name in names for bound in bounds.of_agent(outer, self.plan(outer), name))
            found += (msgspec.structs.replace(bound, outer=outer) for bound in theirs if bound.dimension in _PASSED_ON)
        for budget, account_id in shared:
            if account := self.account(account_id):
                found += bounds.of_shared(budget, account_id, account)
        for name in dict.fromkeys(agents):
            found += bounds.of_agent(run, plan, name)
        return found

    def end(self, run: StoredRun, at: int, error: str | None, agent: str | None, state: str | None = None) -> None:
        """Note how the run stands now that nobody works on it. To hear of the same ending again changes nothing."""
        state = state or ("completed" if error is None else "failed")
        if len(run.deliveries) > 1:
            self.take_version(run, outcomes.deciding(run))
        if error is not None and (run.running or (run.outcome, run.error, run.error_agent) != (state, error, agent)):
            self.news.failures.append(run)
        run.error, run.error_agent = error, agent
        run.revision += state not in outcomes.UNFINISHED and run.state != state
        run.finish(at, state)

    def withdraw(self, run: StoredRun, delivery: StoredDelivery) -> None:
        outcomes.withdraw(self.tx, run, delivery, self._observers)

    def save(self, *, record: bool = True) -> None:
        """Write everything back. `record=False` skips the history row, for changes that history does not show."""
        tx = self.tx
        self._save_accounts()
        gone, turned = set(), []
        for run in self.runs.values():
            is_gone = not (run.evidence > 0 or run.account.guarded or run.account.kill)
            if before := outcomes.recount(tx, run, is_gone, self._observers):
                turned.append((run, before))
            if is_gone:
                gone.add(run.id)
                continue
            run.account.used.clamp()
            if run.bypassed or (run.account.guarded and run.unguarded_calls) or run.counted_as_bypassed is not None:
                bypasses.recount(tx, run)
        for run in self.runs.values():
            if self.news.kills:
                idle_agents.gather(run)
            self.rows.keep_run(run, self.plan, record=record or bool(self.news.kills or turned))
        if gone or self._is_alone:
            self.rows.write(gone)
        for observer in self._observers:
            self.news.tell(tx, observer, gone)
            for run, before in turned:
                tell_ending(tx, observer, run, before, self.runs, gone=run.id in gone)

    def _save_accounts(self) -> None:
        if self._moves:
            self.account(next(iter(self._moves)))
        for account_id, budget in self._budgets.items():
            if news := shared_accounts.warning(budget, account_id, self._accounts[account_id], self.now):
                for observer in self._observers:
                    observer.nearly_spent(self.tx, news)
        self.rows.keep_accounts(self._accounts)
