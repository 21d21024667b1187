"""Recognises the spans of calls that the shim has already accounted for.

A hold is made before its request leaves, so it is in the ledger before any span of the call can arrive. But until it is
settled it has no usage or response id to compare with, so a span that is matched without them is weighed again then.
"""

import re
from bisect import bisect_left
from functools import lru_cache
from itertools import islice, takewhile

from killcord.budgets.ledger.stored import holds
from killcord.budgets.ledger.stored.holds import Hold, HoldStatus
from killcord.collector.counting.merging import Group, LocatedSighting, home
from killcord.collector.dialects import logs
from killcord.collector.dialects.model import COUNTED, Kind
from killcord.storage.database import HOUR, SECOND, Tx

_MOST_AT_ONCE = 1024
_LONGEST_CALL = HOUR
"""A coding agent's log record may not say when its call began."""
_TO_LEAVE = SECOND // 2
"""How long after its span began a request may reach the proxy."""
_VERSION = re.compile(r"(?:[-@](?:\d{3,}(?:-\d\d-\d\d)?|\d\d-\d\d|latest|preview|v\d+(?::\d+)?))+$")
_FAMILY = re.compile(r"[a-z]*")


def find(tx: Tx, groups: list[Group]) -> dict[int, Hold | None]:
    """By position, the groups that a guarded call covers, each with its hold unless that is gone or ambiguous."""
    sightings = [one for group in groups for one in group]
    call_ids = {one.span.call_id for one in sightings if one.span.call_id}
    found: dict[int, Hold | None] = {
        position: None
        for position, group in (enumerate(groups) if COUNTED in call_ids else ())
        for one in group
        if one.span.call_id == COUNTED and not any(other.span.charge for other in group)
    }
    if not groups or not holds.exist(tx):
        return found
    by_id = {hold.call.id: hold for hold in holds.named(tx, call_ids)}
    response_ids = {one.sighting.response_id for one in sightings if one.sighting.response_id}
    by_response = {hold.call.response_id: hold for hold in holds.answered_as(tx, response_ids)}
    # A proxy knows a task's calls by their trace.
    sent = {one.trace.hex for one in sightings if one.trace.head.sends}
    guarded_runs = holds.runs_with_any(tx, {one.span.run or one.trace.hex for one in sightings} | sent)

    proxied = _proxied_in_flight(tx, sightings) if response_ids else []

    guesses = []
    for position, group in enumerate(groups) if by_id or by_response or guarded_runs or proxied else ():
        candidates = [by_id[one.span.call_id] for one in group if one.span.call_id in by_id]
        chief, awaited = home(group), None
        run_id = chief.span.run or chief.trace.hex
        if run_id not in guarded_runs and chief.trace.head.sends:
            run_id = chief.trace.hex
        if not candidates and run_id in guarded_runs:
            first, last = min(one.span.start for one in group), max(one.span.end for one in group)
            logged = chief.trace.head.sources[chief.span.source].scope == logs.SCOPE
            during = holds.started_within(tx, run_id, first - logged * _LONGEST_CALL, last, _MOST_AT_ONCE)
            if not (candidates := [hold for hold in during if any(_is_of(one, hold) for one in group)]):
                candidates = [hold for hold in during if all(_could_be(one, hold) for one in group)]
                awaited = _awaited(candidates, during)
        candidates = candidates or [
            by_response[key] for one in group if (key := one.sighting.response_id) in by_response
        ]
        if proxied and not (candidates or awaited) and (awaited := _began_with(chief, proxied)):
            found[position] = None
        if awaited and chief.span.kind is Kind.MODEL:
            guesses.append((chief.key, awaited.call.id, int(awaited.status)))
            chief.trace.head.guessed = True
            chief.trace.changed[chief.span.id] = chief.span
        if candidates:
            answered = [hold for hold in candidates if hold.status is not HoldStatus.RETURNED]
            found[position] = answered[0] if len(answered) == 1 and home(group).span.kind is Kind.MODEL else None
    tx.insert("guesses", guesses, "(id) DO UPDATE SET hold_id = excluded.hold_id, status = excluded.status")
    return found


def outdated_guesses(tx: Tx, status: HoldStatus, most: int) -> list[bytes]:
    """The keys of sightings that were compared with a hold in this status, whose status has since changed."""
    rows = tx.rows(
        "SELECT guesses.id FROM guesses LEFT JOIN holds ON holds.id = hold_id "
        "WHERE guesses.status = ? AND (holds.id IS NULL OR holds.status <> guesses.status) LIMIT ?",
        (int(status), most),
    )
    return [key for (key,) in rows]


def _proxied_in_flight(tx: Tx, sightings: list[LocatedSighting]) -> list[Hold]:
    """The earliest first. A proxy makes no span, and hands a reply on while its settlement is still on the way."""
    starts = [one.span.start for one in sightings]
    return [hold for hold in holds.in_flight(tx, min(starts), max(starts) + _TO_LEAVE) if not hold.call.span_id]


def _began_with(one: LocatedSighting, proxied: list[Hold]) -> Hold | None:
    """A call whose response id, once it is settled, may show that this span is its own."""
    if one.span.kind is not Kind.MODEL or not one.sighting.response_id:
        return None
    first, last = one.span.start, min(one.span.start + _TO_LEAVE, one.span.end)
    later = islice(proxied, bisect_left(proxied, first, key=lambda hold: hold.call.started_ns), None)
    during = takewhile(lambda hold: hold.call.started_ns <= last, later)
    return next((hold for hold in during if _could_be(one, hold)), None)


def _awaited(candidates: list[Hold], during: list[Hold]) -> Hold | None:
    """A hold that is not settled yet. Its usage may show that this span is another call after all."""
    if any(hold.status is HoldStatus.SETTLED for hold in candidates):
        return None
    unsettled = [hold for hold in candidates or during if hold.status in (HoldStatus.HELD, HoldStatus.ESTIMATED)]
    return min(unsettled, key=lambda hold: hold.status, default=None)


def _is_of(one: LocatedSighting, hold: Hold) -> bool:
    response_id = one.sighting.response_id
    return hold.parent_span_id == one.span.id.hex() or (
        response_id is not None and response_id == hold.call.response_id
    )


def _could_be(one: LocatedSighting, hold: Hold) -> bool:
    """Whether this span could be that of a guarded call that began while the span was open."""
    call, sighting = hold.call, one.sighting
    if one.span.kind is not Kind.MODEL:
        return call.trace_id == one.trace.hex
    if hold.status is HoldStatus.RETURNED:
        return False
    ours, theirs = _models(sighting.model, sighting.requested_model), _models(call.model, hold.requested_model)
    same_model = not (ours and theirs) or not ours.keys().isdisjoint(theirs)
    if hold.status is HoldStatus.SETTLED and sighting.usage is not None and sighting.usage.input is not None:
        # Some instrumentations misreport a stream's output, or leave the cache out of the input.
        uncached = (call.input_tokens or 0) - (call.cache_read_tokens or 0) - (call.cache_write_tokens or 0)
        # A router's alias is like no model's name. But one prompt sent to gpt-4o and to gpt-4o-mini is two calls.
        siblings = not same_model and not set(ours.values()).isdisjoint(theirs.values())
        return sighting.usage.input in (call.input_tokens, uncached) and not siblings
    return same_model


@lru_cache(maxsize=1024)
def _models(*names: str | None) -> dict[str, str]:
    """Each name without its provider and its date, as `gpt-4o` for `openai/gpt-4o-2024-08-06`, and its first word."""
    plain = (_VERSION.sub("", name.lower().rpartition("/")[2]) for name in names if name)
    return {name: "".join(_FAMILY.findall(name)[:1]) for name in plain}
