"""Replacing a hold with what the call used, or an estimate with the truth."""

from contextlib import suppress

from msgspec.structs import replace

from killcord.budgets.ledger import killing, status
from killcord.budgets.ledger.admission.counts import use_tool
from killcord.budgets.ledger.admission.waiting import call_first
from killcord.budgets.ledger.lifecycle import end_if_done
from killcord.budgets.ledger.stored import holds
from killcord.budgets.ledger.stored.accounts import StoredRun
from killcord.budgets.ledger.stored.holds import Hold, HoldStatus, UnknownCall
from killcord.budgets.ledger.unit_of_work import UnitOfWork, UnknownRun
from killcord.budgets.pricing import calls
from killcord.budgets.records import CallRecord
from killcord.protocol import budget_api, pace
from killcord.storage.database import SECOND


def settle(unit: UnitOfWork, request: budget_api.Settle) -> budget_api.Decision:
    run = unit.run(request.run_id)
    hold = unit.rows.hold(request.id)
    if hold is None or hold.call.run_id != run.id:
        raise UnknownCall(request.id)
    agents, in_flight = hold.agents, hold.status is HoldStatus.HELD
    known = not request.answered or (not request.estimated and (request.usage or request.usd) is not None)
    changes = in_flight or (hold.status is HoldStatus.ESTIMATED and known)
    if changes:
        run.active_ns = unit.now
        close(unit, run, hold, _settled(unit, hold, request, known) if request.answered else None)
    call = hold.call
    attributed = agents or ([call.agent] if call.agent else [])
    bounds = unit.bounds(run, attributed, unit.shared(run, call.agents, call.received_ns))
    if changes:
        if request.cut_short and hold.capped_by:
            for bound in bounds:
                if (bound.budget, bound.dimension, bound.key) == hold.capped_by:
                    killing.breach(unit, run, bound, call.agent, cut_short=True)
        killing.enforce(unit, run, bounds, call.agent)
        for fingerprint in request.tool_calls:
            use_tool(unit, run, agents, bounds, fingerprint)
        end_if_done(unit, run)
        call_first(unit, bounds)
        unit.save()
    return status.decision(run, agents, bounds, unit.now, nano_usd=0 if call.deleted else call.nano_usd)


def correct(unit: UnitOfWork, request: budget_api.Correct) -> budget_api.Decision:
    """The caller may be in another run than the call was, so it is told nothing of that one."""
    for hold in holds.answered_as(unit.tx, [request.response_id]):
        if hold.status is HoldStatus.ESTIMATED:
            with suppress(UnknownRun):
                settle(unit, budget_api.Settle(id=hold.call.id, run_id=hold.call.run_id, **dict(request)))
            break
    return budget_api.Decision(decision="continue")


def expire(unit: UnitOfWork, hold: Hold) -> None:
    """Charge a call whose process has died: what could have been written by now, or else all that it holds."""
    fair = replace(hold, call=replace(hold.call, ended_ns=unit.now))
    if hold.pico_per_output is not None and not hold.extended:
        written = pace.unseen_tokens((unit.now - hold.call.received_ns) / SECOND) + pace.AFTERWARDS_TOKENS
        fair.resize(min(written - (hold.call.output_tokens or 0), 0))
    close(unit, unit.runs[hold.call.run_id], hold, fair.call)


def _settled(unit: UnitOfWork, hold: Hold, request: budget_api.Settle, known: bool) -> CallRecord:
    call = replace(
        hold.call, response_id=request.response_id, ended_ns=request.ended_ns or unit.now, estimated=not known
    )
    calls.price(unit.policy.prices, call, hold.terms, request)
    return call


def close(unit: UnitOfWork, run: StoredRun, hold: Hold, call: CallRecord | None) -> None:
    """Replace a hold, or the estimate charged for it, with the real call. An unanswered call is charged nothing."""
    before = hold.call
    agents = hold.agents or ([before.agent] if before.agent else [])
    if hold.status is HoldStatus.HELD:
        unit.hold(run, hold, -1)
    else:
        unit.charge(run, agents, [before], before.received_ns, -1)
    if call:
        unit.charge(run, agents, [call], call.received_ns)
    hold.call = call or replace(before, deleted=True)
    if call or hold.status is not HoldStatus.HELD:
        unit.calls.append(hold.call)
    hold.status = HoldStatus.RETURNED if not call else HoldStatus.ESTIMATED if call.estimated else HoldStatus.SETTLED
    unit.rows.keep_hold(hold)
