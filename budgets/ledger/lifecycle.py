"""Opening and ending guarded runs and agents."""

import json

from killcord.budgets.ledger import bounds, bypasses, deliveries, killing, status
from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.ledger.saving import outcomes
from killcord.budgets.ledger.shared import refusals
from killcord.budgets.ledger.stored.accounts import RunAccount, StoredRun
from killcord.budgets.ledger.stored.stored_delivery import StoredDelivery
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import DIMENSIONS, Limits, from_wire
from killcord.budgets.policy.model import BUILT_IN
from killcord.errors import Conflict
from killcord.protocol import budget_api
from killcord.storage.database import DAY, SECOND, Tx

MAX_DEPTH = 16
"""How many of the runs around it a run draws on: the outermost, and its own parent."""


def first_time(tx: Tx, run: StoredRun, request_id: str, *, remember: bool = True) -> bool:
    """Whether this request has not been applied to the run yet. The caller holds the run's lock."""
    key = json.dumps([run.id, request_id])
    # Format 1 kept the request's id alone.
    if tx.row("SELECT 1 FROM applied WHERE id IN (?, ?)", (key, request_id)):
        return False
    if remember:
        tx.execute("INSERT INTO applied VALUES (?, ?) ON CONFLICT DO NOTHING", (key, tx.now + DAY))
    return True


def take_up(unit: UnitOfWork, run: StoredRun, agents: list[str]) -> None:
    """Mark the run as running. If another process ended it while this one went on, that ending is undone."""
    run.active_ns = unit.now
    if not run.account.kill and not run.running:
        run.running = run.straggling = True
        unit.arriving.add(run.id)
        went_on = run.account.guarded and not run.ends and run.outcome not in outcomes.UNFINISHED
        run.account.start_clock((went_on and run.ended_ns) or unit.now)
    elif not run.account.kill:
        run.account.start_clock(unit.now)
    for account in run.accounts(agents):
        account.guarded = True


def open_run(unit: UnitOfWork, request: budget_api.OpenRun) -> budget_api.Decision:
    unit.load({request.id, request.outer_run_id or request.id})
    run = unit.runs.get(request.id) or unit.create(request.id, unit.now)
    outer, terms = unit.runs.get(request.outer_run_id or ""), request.delivery
    if terms and (known := deliveries.find(run, terms.id)):
        return _leased(_decide(unit, run, []), known)
    sent = request.paused or bool(terms and terms.sent)
    if (
        outer
        and not sent
        and outer.outcome
        and not outer.account.kill
        and not outer.ends
        and (outer.straggling or not outer.running)
    ):
        outer = None  # A worker may outlive the run that first started it.
    # A run learns its conversation from spans, so the one around it may have one that nobody chose.
    _check_identity(run, {k: v for k, v in outer.tags.items() if k != "conversation"} if outer else {}, request.tags)
    if outer and outer is not run and run.id not in outer.outer:
        around = [*outer.outer.items(), (outer.id, request.outer_agents)]
        run.outer = dict(around if len(around) <= MAX_DEPTH else around[: MAX_DEPTH - 1] + around[-1:])
        run.senders = list(run.outer) if sent else outer.senders
        run.parent = run.parent or (outer.id, request.outer_agents)
    elif not run.running:
        run.outer, run.senders = {}, []
    if run.counted:
        outcomes.imply(run)
    if request.input is not None or request.input_fault:
        unit.keep_input(run, request)
    unit.label(run, request.name, request.service, request.version, (outer.tags if outer else {}) | request.tags)
    run.trace_id = run.trace_id or request.trace_id
    run.rooted |= request.trace_id is not None
    run.resumable |= request.resumable
    if request.paused:
        return _make_known(unit, run, request)
    unit.arriving.add(run.id)
    unit.thaw(run, request.version if request.service == run.service else run.version)
    inside_itself, delivery = request.outer_run_id == run.id, None
    if not inside_itself:
        refusals.readmit(unit, run)
        deliveries.make_way(unit, run, terms)
    if joins := (run.running and run.account.guarded) or inside_itself:
        # A built-in limit gives way to the code that opens a run, but not to code that joins it.
        standing = bounds.tightest((b, b.limit) for b in unit.bounds(run) if not b.outer)
        _tighten(run.account, from_wire(request.limits), standing)
        if run.ends:
            _begin_entry(unit, run, request)
    else:
        _deliver(unit, run, request)
    if not run.account.kill:
        run.running, run.straggling, run.ends = True, False, None
    take_up(unit, run, [])
    if not (run.account.kill or inside_itself) and (terms or not joins):
        delivery = deliveries.begin(unit, run, request)
    return _leased(_decide(unit, run, []), delivery)


def _make_known(unit: UnitOfWork, run: StoredRun, request: budget_api.OpenRun) -> budget_api.Decision:
    """This may arrive after the run's first delivery, or even its last."""
    if not run.account.guarded:
        _deliver(unit, run, request)
        run.account.guarded = True
        run.finish(unit.now, "paused")
    run.active_ns = unit.now
    return _decide(unit, run, [])


def _leased(decision: budget_api.Decision, delivery: StoredDelivery | None) -> budget_api.Decision:
    if delivery and delivery.renew_ns:
        decision.renew_seconds = delivery.renew_ns / SECOND
    return decision


def _begin_entry(unit: UnitOfWork, run: StoredRun, request: budget_api.OpenRun) -> None:
    run.is_command = request.command
    run.at_entry = {name: used for name in BUILT_IN if (used := run.account.reading(name, unit.now))}


def _deliver(unit: UnitOfWork, run: StoredRun, request: budget_api.OpenRun) -> None:
    """A new go at the run. The built-in limits start afresh, and its code's limits replace the earlier code's."""
    _begin_entry(unit, run, request)
    for agent in run.agents.values():
        agent.from_earlier = True
    _replace(unit, run, run.account, from_wire(request.limits))


def _replace(unit: UnitOfWork, run: StoredRun, account: RunAccount, limits: Limits) -> None:
    """A limit that is left out stands. A kill is lifted if the limit that made it has been raised, or starts afresh."""
    raised = {DIMENSIONS[name].reason for name, limit in limits.items() if limit > account.limits.get(name, limit)}
    account.limits, account.from_earlier = account.limits | limits, False
    if (kill := account.kill) and (kill.budget == bounds.BUILT_IN or (kill.budget == "code" and kill.reason in raised)):
        account.kill, account.streaks = None, {}
        if account is run.account:
            run.outcome = run.ended_ns = None
        unit.tx.notify(KILLS, run.id)


def open_by_call(unit: UnitOfWork, run_id: str, opening: budget_api.Opening, trace_id: str | None) -> StoredRun:
    """Open a run on first sight, if the unit has not found it. One that a shim has opened is only joined."""
    run = unit.runs.get(run_id) or unit.create(run_id, unit.now)
    _check_identity(run, {}, opening.tags)
    unit.label(run, opening.name, opening.service, opening.version, opening.tags)
    if not run.account.guarded:
        run.ends, run.straggling, run.trace_id = opening.ends, run.running, run.trace_id or trace_id
        run.resumable |= opening.resumable
    if run.ends and opening.version and opening.version != run.version and opening.service in (None, run.service):
        unit.set_version(run, opening.version)
        unit.arriving.add(run.id)
        unit.thaw(run, run.version)
    if run.account.kill and run.ends:
        refusals.readmit(unit, run)
    return run


def end_if_done(unit: UnitOfWork, run: StoredRun) -> None:
    """A run that a call opened ends with that call, or with its root span, once no call is in flight."""
    ending = run.likely_ending
    if (run.ends == "with_call" or (run.ends and ending and ending.certain)) and not run.account.held.steps:
        run.likely_ending = None
        if not run.account.kill:
            unit.end(run, unit.now, *(ending.error, ending.agent) if ending else (None, None))


def _check_identity(run: StoredRun, inherited: dict[str, str], given: dict[str, str]) -> None:
    """Joining would hand over the run's checkpoints, receipts and budget, so every tag that both have must agree."""
    for key, value in (inherited | given).items():
        if run.tags.get(key, value) != value:
            source = "" if key in given else ", which it takes from the run around it"
            raise Conflict(
                f"Run {run.id!r} has the tag {key}={run.tags[key]!r}, and cannot be joined with {key}={value!r}"
                f"{source}. If this is another job, give it another id, such as {f'{value}/{run.id}'!r}."
            )


def _tighten(account: RunAccount, limits: Limits, standing: Limits) -> None:
    for dimension, limit in limits.items():
        if dimension in account.limits:
            account.limits[dimension] = min(limit, account.limits[dimension])
        elif limit + account.extra.get(dimension, 0) <= standing.get(dimension, 2**63):
            account.limits[dimension] = limit


def end_run(unit: UnitOfWork, request: budget_api.EndRun) -> budget_api.Decision:
    run = unit.run(request.run_id)
    run.active_ns = unit.now
    killing.enforce(unit, run, (bound for bound in unit.bounds(run) if bound.dimension == "seconds"), request.agent)
    refusals.pass_out(unit, run, request)
    if not run.account.kill:
        deliveries.end(unit, run, request)
    warning = bypasses.warning(run)
    decision = _decide(unit, run, [])
    decision.warning = warning
    return decision


def open_agent(unit: UnitOfWork, request: budget_api.OpenAgent) -> budget_api.Decision:
    run = unit.run(request.run_id)
    take_up(unit, run, request.agents)
    account = run.agent(request.agents[-1])
    if account.from_earlier:
        _replace(unit, run, account, from_wire(request.limits))
    else:
        _tighten(account, from_wire(request.limits), {})
    if request.entry not in account.entries and not run.kill_for(request.agents):
        account.entries.append(request.entry)
        account.start_clock(unit.now)
    return _decide(unit, run, request.agents)


def end_agent(unit: UnitOfWork, request: budget_api.EndAgent) -> budget_api.Decision:
    run = unit.run(request.run_id)
    account = run.agent(request.agents[-1])
    if request.entry in account.entries:
        account.entries.remove(request.entry)
    if not account.entries:
        account.stop_clock(unit.now)
    return _decide(unit, run, request.agents)


def _decide(unit: UnitOfWork, run: StoredRun, agents: list[str]) -> budget_api.Decision:
    by = agents[-1] if agents else None
    found = unit.bounds(run, agents, unit.shared(run, agents, unit.now))
    # A shared account that other runs have overdrawn stops this one at its next call, not for opening or ending.
    killing.enforce(unit, run, (bound for bound in found if not (bound.shared_id or bound.outer)), by)
    unit.save()
    return status.decision(run, agents, found, unit.now)
