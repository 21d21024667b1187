"""A guarded run's deliveries: beginning and ending them, and the leases by which a dead worker is noticed."""

from killcord.budgets.ledger import bounds, killing
from killcord.budgets.ledger.saving import outcomes
from killcord.budgets.ledger.saving.lifetimes import RETRY_WAIT
from killcord.budgets.ledger.stored.accounts import StoredRun
from killcord.budgets.ledger.stored.stored_delivery import BROKEN, SOUND, StoredDelivery
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.protocol import budget_api, delivery_api
from killcord.storage.database import SECOND

LEASE = 20 * SECOND
LAST_CHANCE = 5 * SECOND
"""Counted from when the sidecar sees that a lease has run out, since it may have been away itself until then."""
LOST = "WorkerLost: its process died, or could not reach the sidecar."
_SWEEP_LATE = 2 * SECOND
_RENEW_LEAST, _RENEW_MOST = SECOND // 4, 5 * SECOND
_MOST_WORK = 64


def find(run: StoredRun, delivery_id: str | None) -> StoredDelivery | None:
    """With no id, the latest that is live, or else the latest of all."""
    if delivery_id is None:
        return next(reversed(run.live or run.deliveries), None)
    return next((delivery for delivery in reversed(run.deliveries) if delivery.id == delivery_id), None)


def make_way(unit: UnitOfWork, run: StoredRun, terms: delivery_api.Delivery | None) -> None:
    """Before a new delivery: end those that it takes over from, and leave out the time since they went silent."""
    now, part = unit.now, (terms.part if terms else None) or ""
    if not (live := run.live):
        return
    for delivery in live:
        if delivery.renew_ns and delivery.part == part and (delivery.doubted or (terms and terms.redelivered)):
            delivery.close(delivery.alive_ns, "lost", LOST)
    if run.running and all(delivery.ended_ns is not None or delivery.is_silent(now) for delivery in live):
        run.finish(max(delivery.alive_ns for delivery in live), run.outcome or "lost")
        # One that is only silent may yet be alive, so the newcomer joins it, and cannot loosen its limits.
        run.running = bool(run.live)


def begin(unit: UnitOfWork, run: StoredRun, request: budget_api.OpenRun) -> StoredDelivery:
    terms, now = request.delivery, unit.now
    number = run.deliveries[-1].number + 1 if run.deliveries else 1
    # A version means nothing outside its service.
    if request.version and request.service == run.service:
        for earlier in run.deliveries:
            earlier.version = earlier.version or run.version
        unit.set_version(run, request.version)
    delivery = StoredDelivery(terms.id if terms else "", number, now, now, run.version, needed_person=run.needs_person)
    delivery.decided = False
    if terms:
        left = [bound.left(now) for bound in bounds.clocks(run, unit.plan(run)) if not bound.shadow]
        delivery.part, delivery.inside = terms.part or "", terms.inside
        delivery.renew_ns = min(max(min(left) // 10, _RENEW_LEAST), _RENEW_MOST) if left else _RENEW_MOST
        _heard(delivery, now)
    if number == 2 and not run.listed:
        run.deliveries[0].changed = True
    run.deliveries.append(delivery)
    run.error = run.error_agent = None
    return delivery


def _heard(delivery: StoredDelivery, now: int) -> None:
    delivery.alive_ns, delivery.due_ns, delivery.doubted = now, now + LEASE, False


def count_call(run: StoredRun, request: budget_api.Reserve, now: int) -> tuple[StoredDelivery | None, bool]:
    """The call's delivery, and whether the call repeats one that a broken delivery made for the same work."""
    delivery = find(run, request.delivery)
    if not delivery or delivery.ended_ns is not None:
        return delivery if request.delivery else None, False
    if request.delivery:
        _heard(delivery, now)
    if request.retry or request.rework or not run.resumable:
        return delivery, False
    work = request.work or ""
    made = delivery.calls[work] = delivery.calls.pop(work, 0) + 1
    if made == 1 and request.fingerprint:
        delivery.first_calls[work] = request.fingerprint[:12]
    if len(delivery.calls) > _MOST_WORK:
        del delivery.calls[oldest := next(key for key in delivery.calls if key)]
        delivery.first_calls.pop(oldest, None)
    return delivery, any(
        made <= earlier.calls.get(work, 0) and _is_redone(earlier, delivery, work, now)
        for earlier in run.deliveries
        if earlier.number < delivery.number and earlier.part == delivery.part
    )


def _is_redone(earlier: StoredDelivery, later: StoredDelivery, work: str, now: int) -> bool:
    """A worker that is restarted at once is not yet known to have died. It shows by beginning with the same call."""
    if earlier.ending in BROKEN or earlier.is_silent(now):
        return True
    unheard = earlier.ended_ns is None and earlier.alive_ns < later.started_ns
    return unheard and earlier.first_calls.get(work, "") == later.first_calls.get(work)


def end(unit: UnitOfWork, run: StoredRun, request: budget_api.EndRun) -> None:
    now, error = unit.now, request.error or None
    ending = request.ending or ("completed" if error is None else "failed")
    delivery = find(run, request.delivery)
    if request.delivery and (not delivery or delivery.ending not in ("running", "lost")):
        return
    if ending in SOUND and not (delivery and delivery.part):
        run.needs_person = False
    if not delivery or delivery.implied or (delivery.renew_ns and not request.delivery):
        unit.end(run, now, error, request.agent, ending)
        return
    if delivery.ending == "lost":
        _revive(unit, run, delivery)
    if delivery.ended_ns is None or run.running or (delivery.ending, delivery.error) != (ending, error):
        # A retry is sent before its sender has left the block, and may even end first.
        retries = (d.started_ns for d in run.deliveries if d.number > delivery.number and d.part == delivery.part)
        delivery.close(min(retries, default=now) if ending == "will_retry" else now, ending, error, request.agent)
    if others := [other for other in run.live if _goes_on(other, delivery, now)]:
        unit.take_version(run, others[-1])
    else:
        _conclude(unit, run, now)


def _goes_on(other: StoredDelivery, ended: StoredDelivery, now: int) -> bool:
    """An earlier go at the same work may have died unnoticed. If it has not, its next sign of life reopens the run."""
    if not other.renew_ns or other.is_silent(now) or (other.part and not ended.part):
        return False
    return other.part != ended.part or other.alive_ns >= ended.started_ns


def _conclude(unit: UnitOfWork, run: StoredRun, at: int) -> None:
    if last := outcomes.deciding(run):
        between_parts = last.part and last.ending in ("completed", "failed")
        state = "paused" if between_parts else "failed" if last.ending in ("killed", "refused") else last.ending
        covered = state == "lost" and last.inside
        unit.end(run, at, None if state in SOUND or covered else last.error, last.agent, state)


def renew(unit: UnitOfWork, request: delivery_api.RenewDeliveries) -> None:
    """A leased run's deadline fires only here or at a decision: while its worker is silent, it may be dead."""
    unit.load(set(request.deliveries.values()))
    reopened = False
    for delivery_id, run_id in request.deliveries.items():
        run = unit.runs.get(run_id)
        delivery = find(run, delivery_id) if run else None
        if not run or not delivery or delivery.ending not in ("running", "lost") or run.account.kill:
            continue
        if delivery.ending == "lost":
            _revive(unit, run, delivery)
        _heard(delivery, unit.now)
        run.active_ns = unit.now
        if not (delivery.part and outcomes.ended_since(run, delivery.started_ns)):
            reopened |= not run.running
            run.account.start_clock(run.ended_ns or unit.now)
            run.running, run.straggling = True, False
            killing.enforce(unit, run, bounds.clocks(run, unit.plan(run)), None)
    unit.save(record=reopened)


def _revive(unit: UnitOfWork, run: StoredRun, delivery: StoredDelivery) -> None:
    if delivery.outcome == "lost":
        unit.news.revived.append(run)
        run.outcome = run.error = run.noted = None
        run.running = True
        run.account.start_clock(delivery.alive_ns)
    delivery.ending, delivery.ended_ns, delivery.error, delivery.outcome = "running", None, None, None
    delivery.changed, delivery.overcome = True, False


def expire(unit: UnitOfWork, run: StoredRun) -> None:
    """Give up on silent workers, and on a retry that never came."""
    now, lost = unit.now, False
    for delivery in run.live:
        if delivery.renew_ns and now >= delivery.due_ns:
            if delivery.doubted and now < delivery.due_ns + _SWEEP_LATE:
                delivery.close(delivery.alive_ns, "lost", LOST)
                lost = True
            else:
                delivery.doubted, delivery.due_ns = True, now + LAST_CHANCE
    if lost and run.running and run.live:
        unit.take_version(run, run.live[-1])
    elif lost and run.running:
        _conclude(unit, run, max(delivery.ended_ns or 0 for delivery in run.deliveries))
    elif run.state == "will_retry" and run.resumable and now >= run.active_ns + RETRY_WAIT:
        unit.end(run, now, run.error or "Its retry never came.", run.error_agent)
