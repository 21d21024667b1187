"""Charging what spans report, after the fact, and killing a run as soon as that puts it over."""

from collections import defaultdict
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from killcord.budgets.ledger import killing, lifecycle, pauses
from killcord.budgets.ledger.stored import holds
from killcord.budgets.ledger.stored.accounts import Ending, Parent, StoredKill, StoredRun
from killcord.budgets.ledger.stored.holds import HoldStatus
from killcord.budgets.ledger.stored.stored_delivery import SeenDelivery
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.model import Budget
from killcord.budgets.records import CallRecord
from killcord.budgets.usage import from_metrics, seen_deliveries
from killcord.storage.database import HOUR


class Activity(msgspec.Struct, gc=False):
    """What one batch of spans changes about one run."""

    trace_id: str | None = None
    named: bool = False
    """Its id is a `killcord.run.id`, so more may come under it after a long pause."""
    name: str | None = None
    service: str | None = None
    version: str | None = None
    tags: dict[str, str] = {}
    first_ns: int = 0
    last_ns: int = 0
    ending: Ending | None = None
    evidence: int = 0
    added: list[CallRecord] = []
    removed: list[CallRecord] = []
    tool_calls: dict[str | None, int] = {}
    agent_spans: list[tuple[str, int, int, int]] = []
    """Each one's agent, start and end; then 1, or -1 if it no longer counts here."""
    agents_of_guarded: dict[str, list[str]] = {}
    """By call id: the agents that spans name, the outermost first, for a guarded call that had none."""
    enclosing: list[dict[str, str]] | None = None
    """The labels of the runs whose spans are around this run's, if they have changed."""
    periods: list[tuple[int, int]] | None = None
    """When it was at work. With None, that is all the time from `first_ns` to `last_ns`."""
    deliveries: list[SeenDelivery] | None = None
    """With None, the run has one delivery, which ends as `ending` says."""
    withdrawn: list[str] | None = None
    """The ids of deliveries that have proved to be another run's."""
    repeatable: list[SeenDelivery] | None = None
    """The ledger's answer: the deliveries whose calls may repeat those of earlier ones."""
    parent: Parent | None = None
    former_parent: str | None = None
    """What its spans had seemed to be inside, and are not."""


def observe(unit: UnitOfWork, activities: Mapping[str, Activity]) -> dict[str, StoredKill]:
    """Apply a batch, and return the kill of each of its runs that has one."""
    unit.load(activities.keys())
    calls = [call for activity in activities.values() for call in activity.added]
    services = {call.service or "" for call in calls}
    added = {call.id for call in calls} if any(activity.removed for activity in activities.values()) else set()
    from_metrics.take_back(unit, services)
    charged = []
    for run_id, activity in activities.items():
        run = unit.runs.get(run_id)
        if run is None and activity.evidence <= 0:
            unit.calls += (replace(call, deleted=True) for call in activity.removed if call.id not in added)
            continue
        run = run or unit.create(run_id, activity.first_ns or unit.now)
        charged.append((run, activity, _charge(unit, run, activity, added)))
    for run, activity, shared in charged:
        if not run.account.kill:
            agents = {call.agent for call in activity.added}
            agents.update(activity.tool_calls, [span[0] for span in activity.agent_spans])
            agents.update(path[-1] for path in activity.agents_of_guarded.values())
            by = activity.added[-1].agent if activity.added else None
            killing.enforce(unit, run, unit.bounds(run, sorted(filter(None, agents)), shared), by)
    unit.save()
    from_metrics.note_traced(unit.tx, services)
    return {run.id: run.account.kill for run in unit.runs.values() if run.account.kill}


def _charge(unit: UnitOfWork, run: StoredRun, activity: Activity, added: set[str]) -> list[tuple[Budget, str]]:
    """Returns the shared accounts that the batch may have put over."""
    enclosing = None if run.account.guarded else activity.enclosing
    relabelled = unit.label(run, activity.name, activity.service, activity.version, activity.tags, enclosing)
    run.trace_id = run.trace_id or activity.trace_id
    run.evidence += activity.evidence
    run.active_ns = run.active_ns if run.account.guarded and run.running else unit.now
    for call in activity.removed:
        unit.charge(run, [call.agent] if call.agent else [], [call], call.started_ns, -1)
        if call.id not in added:
            unit.calls.append(replace(call, deleted=True))
    alike: dict[tuple[object, ...], list[CallRecord]] = defaultdict(list)
    for call in activity.added:
        if call.delivery_id and run.account.guarded:
            call.delivery_id = None
        alike[call.agent, call.outer_agents and tuple(call.outer_agents), call.started_ns // HOUR].append(call)
    for calls in alike.values():
        unit.charge(run, [calls[0].agent] if calls[0].agent else [], calls, calls[0].started_ns)
    unit.calls += activity.added
    for call_id, agents in activity.agents_of_guarded.items():
        _attribute(unit, run, call_id, agents)
    for agent, change in activity.tool_calls.items():
        run.account.tools_seen += change
        if agent:
            run.agent(agent).tools_seen += change
    for name, start, end, sign in activity.agent_spans:
        if not (account := run.agent(name)).guarded:
            pauses.time_agent(account, start, end, sign)
    if not run.account.guarded:
        _follow(unit, run, activity)
    elif run.ends and activity.ending and activity.ending.certain:
        run.likely_ending = activity.ending
        lifecycle.end_if_done(unit, run)
    if not unit.shares(run):
        return []
    places = [(calls[0].agents, calls[0].started_ns) for calls in alike.values()]
    places += [(agents, at) for agents, at, _ in run.spent()] if relabelled else ()
    return list(dict.fromkeys(pair for agents, at in places for pair in unit.shared(run, agents, at)))


def _follow(unit: UnitOfWork, run: StoredRun, activity: Activity) -> None:
    """Time and end a run by its spans alone."""
    run.resumable |= activity.named
    if not run.parent or run.parent[0] == activity.former_parent:
        run.parent = activity.parent
    if activity.first_ns:
        pauses.add_periods(
            run, [(activity.first_ns, activity.last_ns)] if activity.periods is None else activity.periods
        )
    if activity.deliveries or activity.withdrawn or (run.deliveries and any(one.seen for one in run.deliveries)):
        seen_deliveries.report(unit, run, activity.deliveries or (), activity.withdrawn or ())
        activity.repeatable = list(seen_deliveries.repeatable(run))
        return
    ending = activity.ending
    run.rooted |= bool(ending and ending.certain)
    ended = run.outcome in ("completed", "failed")
    if ending and not ending.certain:
        run.likely_ending, ending = ending if ending.at_ns >= run.last_span_ns else None, None
        ended = ended and (run.ended_ns or 0) >= run.last_span_ns
    if ending and not (ended and (run.ended_ns or 0) > ending.at_ns):
        unit.end(run, ending.at_ns, ending.error, ending.agent)
    elif not ended and not run.account.kill:
        run.running = True


def _attribute(unit: UnitOfWork, run: StoredRun, call_id: str, agents: list[str]) -> None:
    hold = holds.get(unit.tx, call_id)
    if hold is None or hold.call.agent:
        return
    before, hold.call = hold.call, replace(hold.call, agent=agents[-1], outer_agents=agents[:-1] or None)
    if hold.status in (HoldStatus.ESTIMATED, HoldStatus.SETTLED):
        unit.charge(run, [], [before], before.received_ns, -1)
        unit.charge(run, agents[-1:], [hold.call], before.received_ns)
        unit.calls.append(hold.call)
    holds.replace(unit.tx, hold)
