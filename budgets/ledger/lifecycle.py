"""Opening and ending guarded runs and agents, and what an operator can do to them."""

import json

from killcord.budgets.ledger import bounds, status
from killcord.budgets.ledger.accounts import Kill, Meter, Run
from killcord.budgets.ledger.unit_of_work import KILLS, Books
from killcord.budgets.policy.dimensions import SPEND, Limits, from_wire
from killcord.budgets.usage import from_metrics
from killcord.errors import Conflict
from killcord.protocol import budget_api
from killcord.storage.database import DAY, Tx

MAX_DEPTH = 16
"""How many of the runs around it a run draws on: the outermost, and its own parent."""


class NotApplicable(Exception):
    """An operator's request that does not fit the run as it is."""


def first_time(tx: Tx, run: Run, request_id: str, *, remember: bool = True) -> bool:
    """Whether this request has not been applied to the run yet. The caller holds the run's lock."""
    key = json.dumps([run.id, request_id])
    # Format 1 kept the request's id alone.
    if tx.row("SELECT 1 FROM applied WHERE id IN (?, ?)", (key, request_id)):
        return False
    if remember:
        tx.execute("INSERT INTO applied VALUES (?, ?) ON CONFLICT DO NOTHING", (key, tx.now + DAY))
    return True


def take_up(books: Books, run: Run, agents: list[str]) -> None:
    """Note that a shim is at work in the run. One that goes on after another has ended it was running all along."""
    run.active_ns = books.now
    if not run.meter.kill and not run.running:
        run.running = run.straggling = True
        run.meter.start_clock(run.ended_ns if run.meter.guarded and run.ended_ns else books.now)
    elif not run.meter.kill:
        run.meter.start_clock(books.now)
    for meter in run.meters(agents):
        meter.guarded = True


def open_run(books: Books, request: budget_api.OpenRun) -> budget_api.Decision:
    books.load({request.id, request.outer_run_id or request.id})
    run = books.runs.get(request.id) or books.create(request.id, books.now)
    outer = books.runs.get(request.outer_run_id or "")
    # A run learns its conversation from spans, so the one around it may have one that nobody chose.
    _check_identity(run, {k: v for k, v in outer.tags.items() if k != "conversation"} if outer else {}, request.tags)
    if outer and outer is not run and run.id not in outer.outer:
        around = [*outer.outer.items(), (outer.id, request.outer_agents)]
        run.outer = dict(around if len(around) <= MAX_DEPTH else around[: MAX_DEPTH - 1] + around[-1:])
    elif not run.running:
        run.outer = {}
    books.label(run, request.name, request.service, request.version, (outer.tags if outer else {}) | request.tags)
    run.trace_id = run.trace_id or request.trace_id
    run.rooted |= request.trace_id is not None
    run.resumable |= request.resumable
    # A built-in limit gives way to the code that opens a run, but not to code that joins it later.
    standing = bounds.tightest((b, b.limit) for b in books.bounds(run) if not b.outer) if run.meter.guarded else {}
    _tighten(run.meter, from_wire(request.limits), standing)
    if not run.meter.kill:
        run.running, run.straggling = True, False
    take_up(books, run, [])
    decision = _decide(books, run, [])
    from_metrics.note_traced(books.tx, [run.service or ""])
    return decision


def _check_identity(run: Run, inherited: dict[str, str], given: dict[str, str]) -> None:
    """Joining would hand over the run's checkpoints, receipts and budget, so every tag that both have must agree."""
    for key, value in (inherited | given).items():
        if run.tags.get(key, value) != value:
            source = "" if key in given else ", which it takes from the run around it"
            raise Conflict(
                f"Run {run.id!r} has the tag {key}={run.tags[key]!r}, and cannot be joined with {key}={value!r}"
                f"{source}. If this is another job, give it another id, such as {f'{value}/{run.id}'!r}."
            )


def _tighten(meter: Meter, limits: Limits, standing: Limits) -> None:
    for dimension, limit in limits.items():
        if dimension in meter.limits:
            meter.limits[dimension] = min(limit, meter.limits[dimension])
        elif limit + meter.extra.get(dimension, 0) <= standing.get(dimension, 2**63):
            meter.limits[dimension] = limit


def end_run(books: Books, request: budget_api.EndRun) -> budget_api.Decision:
    run = books.run(request.run_id)
    run.active_ns = books.now
    books.enforce(run, (bound for bound in books.bounds(run) if bound.dimension == "seconds"), request.agent)
    if not run.meter.kill:
        books.end(run, books.now, request.error or None, request.agent)
    return _decide(books, run, [])


def open_agent(books: Books, request: budget_api.OpenAgent) -> budget_api.Decision:
    run = books.run(request.run_id)
    take_up(books, run, request.agents)
    meter = run.agent(request.agents[-1])
    _tighten(meter, from_wire(request.limits), {})
    if request.entry not in meter.entries and not run.kill_for(request.agents):
        meter.entries.append(request.entry)
        meter.start_clock(books.now)
    return _decide(books, run, request.agents)


def end_agent(books: Books, request: budget_api.EndAgent) -> budget_api.Decision:
    run = books.run(request.run_id)
    meter = run.agent(request.agents[-1])
    if request.entry in meter.entries:
        meter.entries.remove(request.entry)
    if not meter.entries:
        meter.stop_clock(books.now)
    return _decide(books, run, request.agents)


def _decide(books: Books, run: Run, agents: list[str]) -> budget_api.Decision:
    by = agents[-1] if agents else None
    found = books.bounds(run, agents, books.shared(run, agents, books.now))
    # A shared account that other runs have overdrawn stops this one at its next call, not for opening or ending.
    books.enforce(run, (bound for bound in found if not (bound.shared_id or bound.outer)), by)
    books.save()
    return status.decision(run, agents, found, books.now)


def kill_run(books: Books, request: budget_api.KillRun) -> budget_api.RunStatus:
    run = books.run(request.run_id)
    # A run with a name of its own can be resumed, so its kill means something even between two attempts.
    if not (run.running or run.resumable or run.meter.kill):
        raise NotApplicable(f"Run {run.id!r} has already ended ({run.state}), so there is nothing to kill.")
    run.active_ns = books.now
    message = f"Run {run.name or run.id!r} was killed by {request.by}" + (f": {request.note}" if request.note else ".")
    books.kill(run, Kill(budget_api.Reason.OPERATOR, message, "operator", books.now, by=request.by))
    # Reading the status locks accounts, which must come before the dead letter that saving files.
    killed = status.run_status(books, run)
    books.save()
    return killed


def top_up(books: Books, request: budget_api.TopUp) -> budget_api.RunStatus:
    """Lift the kills and add to the limits. A run that is still over one is killed again when it next spends."""
    run = books.run(request.run_id)
    if request.agent and request.agent not in run.agents:
        raise NotApplicable(
            f"Run {run.id!r} has no agent {request.agent!r}. It has: {', '.join(run.agents) or 'none'}."
        )
    if first_time(books.tx, run, request.id):
        kill, added = run.meter.kill, from_wire(request.add)
        meter = run.agent(request.agent) if request.agent else run.meter
        books.shared(run, (), books.now)
        shared = books.account(kill.account) if kill and kill.account and not request.agent else None
        for dimension, amount in added.items():
            for account in (meter, shared) if shared and dimension in SPEND else (meter,):
                account.extra[dimension] = min(account.extra.get(dimension, 0) + amount, 2**61)
        for lifted in (run.meter, meter) if request.agent else (run.meter, *run.agents.values()):
            lifted.kill, lifted.streaks = None, {}
        run.active_ns, run.resumable = books.now, True
        if kill:
            # It waits, with its clock stopped, for someone to resume it. It stays counted as killed until it ends.
            run.outcome, run.ended_ns = None, None
        books.tx.notify(KILLS, run.id)
        books.save()
    return status.run_status(books, run)


def release(books: Books, run_id: str) -> None:
    books.load([run_id])
    if run := books.runs.get(run_id):
        run.released, run.active_ns = True, books.now
        books.save(record=False)
