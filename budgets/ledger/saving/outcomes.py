"""What a run's deliveries come to: which one each version counts it under, its recovery time, and their history."""

from collections.abc import Sequence

from killcord.budgets import records
from killcord.budgets.ledger.saving.observer import Replay, RunObserver
from killcord.budgets.ledger.stored.accounts import StoredRun
from killcord.budgets.ledger.stored.stored_delivery import BROKEN, SOUND, Counted, StoredDelivery
from killcord.budgets.policy.model import FOREVER
from killcord.storage.database import Tx
from killcord.storage.queues import outbox

UNFINISHED = ("running", "paused", "will_retry")
_STOPPED = ("killed", "refused")
KEPT = 12
"""Ended deliveries stay in the run's row up to this number, and up to five times as many if they are still needed."""


def deciding(run: StoredRun) -> StoredDelivery | None:
    """The delivery that says how the run stands: the last to end, unless that is a part which outlived the whole."""
    ended = sorted((d for d in run.deliveries if d.ended_ns is not None), key=_by_end)
    if ended and ended[-1].part and ended[-1].ending not in _STOPPED:
        return ended_since(run, ended[-1].started_ns) or ended[-1]
    return ended[-1] if ended else None


def ended_since(run: StoredRun, at: int) -> StoredDelivery | None:
    """The last delivery of the whole run that has ended since this time."""
    return max((d for d in run.deliveries if not d.part and (d.ended_ns or 0) > at), key=_by_end, default=None)


def _by_end(delivery: StoredDelivery) -> tuple[int, int]:
    return delivery.ended_ns or 0, delivery.number


def imply(run: StoredRun) -> None:
    """A run that nobody reports deliveries of has one, which ends as the run does."""
    if not run.deliveries:
        run.deliveries = [StoredDelivery("", 1, run.received_ns, run.started_ns, implied=True)]
        if before := run.counted:
            run.deliveries[0].counted = Counted(before[0], before[1], None, before[2])
            run.deliveries[0].outcome, run.noted, run.counted = before[2], (before[2], 1), None
    if (only := run.deliveries[-1]).implied:
        state = run.state if run.state != "running" else only.outcome or run.outcome or "abandoned"
        only.started_ns, only.version = run.started_ns, run.version or only.version
        state = _stopped(run) if state == "killed" else state
        only.close(run.ended_ns or run.active_ns, "lost" if state == "abandoned" else state, run.error, run.error_agent)


def _stopped(run: StoredRun) -> str:
    """A run that a spent account turns away says nothing of its version's health, so no rate counts it."""
    return "refused" if run.account.kill and run.account.kill.repeated else "killed"


def recount(tx: Tx, run: StoredRun, gone: bool, observers: Sequence[RunObserver]) -> str | None:
    """Bring the counters and history up to date. If the run has come to a new ending, return its state before."""
    state, before = run.state, None
    if state == "paused" and run.is_lifted:
        state = "running"  # It stays counted as killed.
    unbegun = state == "paused" and not run.deliveries
    if not (state == "running" or unbegun) or (gone and run.counted):
        imply(run)
        if state in ("killed", "abandoned"):
            for delivery in run.live if run.ended_ns is not None else ():
                kill = run.account.kill
                delivery.close(kill.at_ns if kill else run.active_ns, _stopped(run) if kill else "lost")
        if last := deciding(run):
            run.listed |= last.ending != state and (last.ending == "refused" or not last.implied)
            _assign(run, last, state)
            if run.noted != (state, last.number):
                before, run.noted = run.noted[0] if run.noted else "running", (state, last.number)
    elif not run.listed and run.deliveries and (only := run.deliveries[0]).outcome:
        # The run's own row no longer says how it is counted, as after a top-up.
        only.changed = run.listed = not (only.implied and run.running)
    if changed := [delivery for delivery in run.deliveries if delivery.changed or gone]:
        if len(run.deliveries) > 1:
            run.listed = True
            changed = list({d.number: d for d in (*changed, *_time_recoveries(run))}.values())
        for delivery in changed:
            _count(tx, run, delivery, gone, observers)
        if run.listed:
            outbox.put(tx, records.DELIVERIES, [_record(run, delivery, gone) for delivery in changed])
            _trim(run)
    return before or (run.noted[0] if gone and run.noted else None)


def _assign(run: StoredRun, last: StoredDelivery, state: str) -> None:
    """A version counts a run once, by its last delivery there. A lost worker's run goes to whichever took it over.

    A run that was killed, or that a person brought back, still counts as dead. So it stays finished while it waits.
    """
    last.decided = True
    _set_outcome(last, None if state in UNFINISHED or last.ending == "refused" else state)
    if len(run.deliveries) == 1:
        return
    ended = sorted((d for d in run.deliveries if d.ended_ns is not None and d is not last), key=_by_end, reverse=True)
    unexcused, next_version = last.needed_person or last.ending in _STOPPED, last.version or run.version
    counted = {next_version} if last.outcome else set()
    for delivery in ended:
        version = delivery.version or run.version
        stands = version not in counted and _stands(delivery, unexcused, version != next_version)
        _set_outcome(delivery, delivery.ending if stands else None)
        if stands:
            counted.add(version)
        if delivery.decided and not (delivery.seen and delivery.part) and delivery.ending not in _STOPPED:
            unexcused, next_version = delivery.needed_person, version
        else:
            unexcused |= delivery.needed_person


def _stands(delivery: StoredDelivery, unexcused: bool, on_other_version: bool) -> bool:
    """Whether its version still counts the run as finished. `unexcused` unless its queue got the run going again."""
    if delivery.ending == "completed":
        return on_other_version and not delivery.part
    if delivery.ending == "failed":
        return delivery.decided and (unexcused or on_other_version) and not delivery.part
    return delivery.decided and (delivery.ending == "killed" or (delivery.ending == "lost" and unexcused))


def _set_outcome(delivery: StoredDelivery, outcome: str | None) -> None:
    if delivery.outcome != outcome:
        delivery.outcome, delivery.changed = outcome, True


def _time_recoveries(run: StoredRun) -> list[StoredDelivery]:
    """Returns the deliveries that turn out to have got past a broken one."""
    found = []
    for broken in run.deliveries:
        if broken.ending in BROKEN and not broken.overcome:
            failed_ns = broken.ended_ns or 0
            # Once the whole run has failed too, only the whole can recover, and that is one recovery.
            wholes = (d.ended_ns or 0 for d in run.deliveries if not d.part and d.ending in BROKEN)
            until = min((at for at in wholes if at >= failed_ns), default=FOREVER)
            sound = [
                later
                for later in run.deliveries
                if later.ending in SOUND
                and (not later.part or (later.part == broken.part and later.started_ns < until))
                and later.started_ns >= broken.started_ns
                and (later.ended_ns or 0) >= failed_ns
            ]
            if first := min(sound, key=_by_end, default=None):
                broken.overcome, broken.calls, broken.first_calls = True, {}, {}
                first.recovery_ns = max(first.recovery_ns or 0, (first.ended_ns or 0) - failed_ns)
                found.append(first)
    return found


def _count(tx: Tx, run: StoredRun, delivery: StoredDelivery, gone: bool, observers: Sequence[RunObserver]) -> None:
    before, after = delivery.counted, None
    if delivery.ended_ns is not None and not gone:
        labels = run.service or (before.service if before else ""), delivery.version or run.version or ""
        after = Counted(*labels, delivery.ending, delivery.outcome, delivery.recovery_ns, delivery.needed_person)
    delivery.counted, delivery.changed = after, False
    for counted, sign in ((before, -1), (after, 1)) if before != after else ():
        if counted and counted.ending == "refused":
            tx.count("refused_runs", (counted.service, counted.version), sign)
        elif counted and counted.ending:
            tx.count("deliveries", (counted.service, counted.version, counted.ending), sign)
        if counted and counted.outcome:
            tx.count("runs", (counted.service, counted.version, counted.outcome), sign)
        if counted and counted.recovery_ns is not None:
            for observer in observers:
                observer.recovered(tx, counted.service, counted.recovery_ns, counted.needed_person, sign)


def withdraw(tx: Tx, run: StoredRun, delivery: StoredDelivery, observers: Sequence[RunObserver]) -> None:
    """Its spans have proved to be another run's."""
    _count(tx, run, delivery, True, observers)
    if run.listed:
        outbox.put(tx, records.DELIVERIES, [_record(run, delivery, True)])
    run.deliveries = [other for other in run.deliveries if other is not delivery]


def replay(tx: Tx, late: Replay, observer: RunObserver) -> None:
    if late.outdated:
        observer.outdated(tx, late.run_id, late.outdated)
    for run, agent, needed_person in late.endings:
        if run.state == "failed":
            observer.failed(tx, run, agent, needed_person)
        else:
            observer.went_on(tx, run, 0, needed_person)


def record_id(run: StoredRun, delivery: StoredDelivery) -> str:
    """Parts may overlap, so a call that is known from spans names its part's span."""
    return f"{run.id}/{delivery.id if delivery.seen and delivery.part else delivery.number}"


def _record(run: StoredRun, delivery: StoredDelivery, gone: bool) -> records.DeliveryRecord:
    return records.DeliveryRecord(
        id=record_id(run, delivery),
        received_ns=delivery.received_ns,
        deleted=gone,
        run_id=run.id,
        part=delivery.part or None,
        service=run.service,
        version=delivery.version or run.version,
        ending=delivery.ending,
        outcome=delivery.outcome,
        error=delivery.error,
        started_ns=delivery.started_ns,
        ended_ns=delivery.ended_ns,
        recovery_ns=delivery.recovery_ns,
        needed_person=delivery.needed_person,
    )


def _trim(run: StoredRun) -> None:
    """Keep the row small. Still needed are those that count the run, and the first failure of each part."""
    ended = [delivery for delivery in run.deliveries[:-1] if delivery.ended_ns is not None]
    if len(ended) > KEPT:
        failing = {d.part: d.number for d in reversed(ended) if d.ending in BROKEN and not d.overcome}
        needed = [d for d in ended[:-KEPT] if d.outcome or failing.get(d.part) == d.number][-4 * KEPT :]
        dropped = {d.number for d in ended[:-KEPT]} - {d.number for d in needed}
        run.deliveries = [delivery for delivery in run.deliveries if delivery.number not in dropped]
