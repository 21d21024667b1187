"""What a policy would have done to past runs. It has no rules of its own: the ledger's rules make every kill.

Asking about each call is slow, and most calls are nowhere near a limit. A call that leaves every account within all its
limits is only added to them. The rules are asked about the others.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from killcord.budgets import schema
from killcord.budgets.backtest.asking import Asking, at_opening
from killcord.budgets.backtest.headroom import CallRoute, Headroom, Headrooms, Room, agents_of, as_stored
from killcord.budgets.backtest.past import PastEvent, PastRun
from killcord.budgets.ledger import bounds
from killcord.budgets.ledger.stored.accounts import Spend, StoredRun
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import SPEND
from killcord.budgets.policy.model import FOREVER, Policy
from killcord.storage import schema as storage_schema
from killcord.storage.cleanup import archive
from killcord.storage.database import Database
from killcord.storage.migrations import migrate
from killcord.storage.sqlite.database import Sqlite


class _Replayed(msgspec.Struct, gc=False):
    run: PastRun
    headroom: Headroom
    until_ns: int = FOREVER
    """Before this, its clock is within every limit."""
    until_step: int = FOREVER
    """Up to this, so are its tool calls and retries."""
    stored: StoredRun | None = None

    def __post_init__(self) -> None:
        run, limits = self.run, self.headroom.limits
        if run.elapsed_ns >= (seconds := limits.get("seconds", FOREVER)):
            self.until_ns = run.started_ns + seconds
        for name, total in (("tool_calls", run.tool_calls), ("retries", run.retries)):
            if total and name in limits:
                self.until_step = min(self.until_step, run.steps_within(total, limits[name]))

    def in_ledger(self) -> StoredRun:
        if self.stored is None:
            self.stored = as_stored(self.run)
            self.stored.account.used = self.run.made
        return self.stored

    def following(self, headrooms: Headrooms) -> "_Replayed":
        """How it goes on, after the rules have been asked."""
        run, shadow_kills = self.run, self.in_ledger().shadow_kills
        if run.stopped_ns is not None:
            self.stored = None
        for kill in () if run.shadow_kill else shadow_kills:
            if kill.budget != bounds.BUILT_IN:
                run.shadow_kill = kill
                return _Replayed(run, headrooms.of(run), stored=self.stored)
        return self

    def rooms_of_agents(self, route: CallRoute, asks: bool) -> list[Room]:
        """A call that asks first is charged to all its agents, and a span to the innermost."""
        rooms, stored = [], self.in_ledger()
        for name, most in route.of_agents.items():
            if asks or name == route.agents[-1]:
                (account := stored.agent(name)).guarded |= asks
                rooms.append((account.used, most))
        return rooms


def untested(policy: Policy) -> list[tuple[str, str]]:
    """The budgets and limits that cannot be tested, because history lacks the data."""
    return [
        (budget.name, limit)
        for budget in policy.budgets
        for limit in budget.limits
        if limit == "repeats" or (budget.per == "agent" and limit not in SPEND)
    ]


def replay(policy: Policy, runs: Sequence[PastRun], events: Iterable[PastEvent]) -> None:
    """Fill in each run's outcome. `events` are in order of time, with each run's end after its calls of that moment."""
    with in_memory_database() as db:
        db.transact(lambda tx: _play(UnitOfWork(tx, policy, lock=False), runs, events))


def _play(unit: UnitOfWork, runs: Sequence[PastRun], events: Iterable[PastEvent]) -> None:
    """The unit is never saved, so it keeps the shared accounts from first to last."""
    headrooms = Headrooms(unit)
    replayed = [_Replayed(run, headrooms.of(run)) for run in runs]
    for place, one in enumerate(replayed):
        if one.run.guarded and one.headroom.limits.get("seconds") == 0:
            at_opening(unit, one.run, one.in_ledger())
            replayed[place] = one.following(headrooms)
    for at, place, steps, path, guarded, started, tokens, usd in events:
        one = replayed[place]
        run, headroom = one.run, one.headroom
        spent = run.spent
        spent.steps += steps
        spent.tokens += tokens
        spent.usd += usd
        if run.stopped_ns is not None and (guarded or not steps or started >= run.stopped_ns):
            continue
        asks, is_calm = guarded and run.guarded, at < one.until_ns and spent.steps <= one.until_step
        if not steps and is_calm:
            continue
        route = headroom.route(path, started) if steps else None
        rooms = [(run.made, headroom.most), *route.rooms] if route else []
        if route and route.of_agents:
            rooms += one.rooms_of_agents(route, asks)
            if is_calm and run.kill and asks and one.in_ledger().kill_for(route.agents):
                continue
        fits = is_calm
        for used, most in rooms:
            if used.steps >= most.steps or used.tokens + tokens > most.tokens or used.usd + usd > most.usd:
                fits = False
        if fits or run.stopped_ns is not None:
            for used, _ in rooms:
                used.steps += 1
                used.tokens += tokens
                used.usd += usd
            continue
        asking = Asking(unit, run, one.in_ledger(), at, steps, headroom.seconds)
        if route:
            asking.call(agents_of(path), route.shared, rooms, guarded, started, Spend(1, tokens, usd))
        if not is_calm:
            asking.finish()
        unit.news.kills.clear()
        replayed[place] = one.following(headrooms)


@contextmanager
def in_memory_database() -> Iterator[Database]:
    """Use only `transact`: any other connection would get its own empty in-memory database."""
    with closing(Sqlite(Path(":memory:"))) as db:
        migrate(db, storage_schema.SCHEMA, archive.SCHEMA, schema.SCHEMA)
        yield db
