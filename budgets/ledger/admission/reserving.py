"""Holding a call before it leaves, and growing the hold of a stream."""

from killcord.budgets.ledger import bypasses, deliveries, killing, status
from killcord.budgets.ledger.admission import sizing
from killcord.budgets.ledger.admission.counts import demand, use_retry
from killcord.budgets.ledger.admission.sizing import WorstCase
from killcord.budgets.ledger.admission.waiting import Place
from killcord.budgets.ledger.bounds import Bound
from killcord.budgets.ledger.lifecycle import open_by_call, take_up
from killcord.budgets.ledger.saving import outcomes
from killcord.budgets.ledger.stored import holds
from killcord.budgets.ledger.stored.accounts import Spend, StoredRun
from killcord.budgets.ledger.stored.holds import Hold, HoldStatus, UnknownCall
from killcord.budgets.ledger.unit_of_work import UnitOfWork, UnknownRun
from killcord.budgets.policy.dimensions import SPEND
from killcord.budgets.pricing import calls
from killcord.budgets.pricing.calls import Quote
from killcord.budgets.records import CallRecord
from killcord.errors import Conflict
from killcord.protocol import budget_api
from killcord.storage.database import SECOND

_FOR_SIBLINGS = 0.03
"""How long a call that would take most of a budget waits to see whether others were started with it."""


def reserve(unit: UnitOfWork, request: budget_api.Reserve) -> budget_api.Decision:
    now, agents = unit.now, request.agents
    if now > (request.expires_ns or now):
        return budget_api.Decision(decision="wait", now_ns=now)
    opening, by = getattr(request, "opens", None), agents[-1] if agents else None
    unit.load([request.run_id], archived=not opening or opening.ends != "with_call")
    if not (opening or request.run_id in unit.runs):
        raise UnknownRun(request.run_id)
    if (earlier := unit.rows.hold(request.id)) and earlier.call.run_id != request.run_id:
        raise Conflict(
            f"Call id {request.id!r} belongs to another run. Give each call an id of its own, such as a UUID."
        )
    run = open_by_call(unit, request.run_id, opening, request.trace_id) if opening else unit.runs[request.run_id]
    take_up(unit, run, agents)
    shared = unit.shared(run, agents, now)
    bounds = unit.bounds(run, agents, shared)
    place = Place(unit, request.id, bounds)
    killing.enforce(unit, run, clocks := [bound for bound in bounds if bound.dimension == "seconds"], by)
    if not (earlier or run.kill_for(agents)):
        demand(unit, run, bounds, by, "request", request.fingerprint, "retries" if request.retry else None)
    if earlier or run.kill_for(agents):
        place.call_next()
        unit.save(record=False)
        return status.decision(run, agents, bounds, now, hold=earlier)

    worst = WorstCase(request, Quote.of(unit.policy.prices, request, now))
    # Most calls are far from every limit, and a bound with ample room changes nothing below.
    whole = worst.at(request.max_output_tokens)
    spending = [bound for bound in bounds if bound.dimension in SPEND and not sizing.is_ample(bound, whole, now)]
    size = sizing.Size(whole, request.max_output_tokens, request.max_output_tokens)
    if spending:
        size = sizing.size(unit, run, spending, worst, place)
        if run.kill_for(agents):
            place.call_next()
            unit.save()
            return status.decision(run, agents, bounds, now)
        if wait := _must_wait(request, worst, size, spending, place, now):
            place.call_next()
            unit.save(record=False)
            return wait
    place.call_next()

    if request.retry:
        use_retry(unit, run, agents)
    for account in run.accounts(agents) if request.fingerprint else ():
        account.repeat("request", request.fingerprint)
    capped_by = size.capped_by
    hold = Hold(
        call=_estimate(request, run, size.spend, worst.input_tokens, now),
        agents=agents,
        account_ids=[account_id for _, account_id in shared],
        requested_model=request.model,
        service_tier=request.service_tier,
        parent_span_id=request.parent_span_id,
        output_cap=size.cap if capped_by else None,
        capped_by=(capped_by.budget, capped_by.dimension, capped_by.key) if capped_by else None,
        outer=run.outer,
        stored_terms=worst.quote.terms,
        output_held=size.held if size.held < size.cap else None,
        pico_per_output=min(worst.quote.pico_per_output, 2**62) if request.min_output_tokens is not None else None,
    )
    worst.quote.label(hold.call)
    if run.deliveries:
        delivery, repeats = deliveries.count_call(run, request, now)
        hold.call.retry |= repeats
        if delivery and run.resumable:
            hold.call.delivery_id, hold.call.version = (
                outcomes.record_id(run, delivery),
                delivery.version or run.version,
            )
    unit.hold(run, hold, 1)
    unit.rows.keep_hold(hold, round(request.lease_seconds * SECOND))
    unit.save(record=False)
    return status.decision(run, agents, clocks if request.brief else bounds, now, hold=hold, ample=not spending)


def _must_wait(
    request: budget_api.Reserve, worst: WorstCase, size: sizing.Size, spending: list[Bound], place: Place, now: int
) -> budget_api.Decision | None:
    enforced, part = [bound for bound in spending if not bound.shadow], request.part
    if part and request.wait_seconds == 0 and (taken := sizing.shut_out(worst, size, enforced, now)):
        place.join(taken, worst.at(part.least), None)
        return budget_api.Decision(decision="wait", pause_seconds=_FOR_SIBLINGS, now_ns=now)
    full = [b for b in enforced if getattr(size.spend, b.dimension) > sizing.room(b, now, place.ahead(b), part)]
    if full:
        place.join(full, size.spend, request.wait_seconds)
    return budget_api.Decision(decision="wait", waiting_for=full[0].fullness(now), now_ns=now) if full else None


def _estimate(request: budget_api.Reserve, run: StoredRun, spend: Spend, input_tokens: int, now: int) -> CallRecord:
    return CallRecord(
        id=request.id,
        received_ns=now,
        deleted=False,
        run_id=run.id,
        trace_id=request.trace_id or run.trace_id,
        span_id=request.span_id,
        agent=request.agents[-1] if request.agents else None,
        service=run.service,
        version=run.version,
        model=request.model,
        provider=request.provider,
        response_id=None,
        started_ns=request.started_ns or now,
        ended_ns=request.started_ns or now,
        input_tokens=input_tokens,
        output_tokens=spend.tokens - input_tokens,
        cache_read_tokens=None,
        cache_write_tokens=None,
        reasoning_tokens=None,
        nano_usd=spend.usd,
        unpriced=False,
        guarded=True,
        estimated=True,
        retry=request.retry or request.rework,
        stage=request.stage,
        outer_agents=request.agents[:-1] or None,
    )


def extend(unit: UnitOfWork, request: budget_api.Extend) -> budget_api.Decision:
    """A stream cannot wait, so it goes before those in line."""
    run, now = unit.run(request.run_id), unit.now
    hold = unit.rows.hold(request.id)
    if not hold or hold.call.run_id != run.id or hold.status is not HoldStatus.HELD or hold.output_held is None:
        raise UnknownCall(request.id)
    bounds = unit.bounds(run, hold.agents, unit.shared(run, hold.agents, hold.call.received_ns))
    more, tightest = max(request.wanted - hold.output_held, 0), None
    spare = request.spare - hold.output_held
    pico_per_token = {"tokens": 1000, "usd": hold.pico_per_output}
    for bound in bounds:
        if not bound.shadow and (price := pico_per_token.get(bound.dimension)):
            fits = max(sizing.free(bound, now) * 1000 // price, 0)
            spare = min(spare, fits // (4 * max(bound.account.held.steps, 1)))
            if fits < more:
                more, tightest = fits, bound
    more = max(more, spare)
    unit.hold(run, hold, -1)
    hold.output_held, hold.extended = hold.output_held + more, True
    hold.resize(more)
    unit.hold(run, hold, 1)
    unit.rows.keep_hold(hold, None)
    cut = tightest if hold.output_held < request.needed else None
    if cut and cut.account.held.steps <= 1:
        killing.breach(unit, run, cut, hold.call.agent, cut_short=True)
    unit.save(record=False)
    decision = status.decision(run, hold.agents, bounds, now, hold=hold)
    if cut and not decision.kill:
        decision.decision, decision.kill = "wait", cut.cut(run, now, hold.call.agent).to_wire()
    return decision


def pass_call(unit: UnitOfWork, request: budget_api.PassCall) -> budget_api.Decision:
    """A call that a shim holds goes through a proxy without being held again."""
    if hold := holds.get(unit.tx, request.id):
        unit.load([hold.call.run_id])  # Its lock.
        hold = holds.get(unit.tx, request.id)
    if not hold or hold.status is not HoldStatus.HELD:
        raise UnknownCall(request.id)
    if calls.redirect(hold.call, hold.terms, request):
        holds.replace(unit.tx, hold)
    return budget_api.Decision(decision="continue")


def bypass(unit: UnitOfWork, request: budget_api.Bypass) -> budget_api.Decision:
    run, agents, now = unit.run(request.run_id), request.agents, unit.now
    around = [outer for outer, _ in unit.around(run.outer)]
    for marked in (run, *around):
        bypasses.mark(marked, request.where)
    bounds = unit.bounds(run, agents, unit.shared(run, agents, now))
    for bound in bounds if request.call else ():
        if bound.dimension in SPEND and bound.left(now) <= 0:
            killing.breach(unit, run, bound, agents[-1] if agents else None)
    decision = status.decision(run, agents, bounds, now)
    decision.warning = bypasses.warning(run, *around)
    unit.save(record=False)
    return decision
