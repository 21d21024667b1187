"""Which sightings are one model call, and what that call used. The answer depends on the spans, not on their order."""

from itertools import permutations
from typing import Any

import msgspec

from killcord.budgets.policy.prices import Usage
from killcord.collector.counting.traces import Trace
from killcord.collector.dialects.model import Node, Origin, Sighting
from killcord.collector.dialects.spellings import PROVIDER_SDKS
from killcord.storage.database import SECOND

INSTANT_SLACK = 2 * SECOND
"""A log record marks a call's end with one instant, which may fall just outside the spans of the same call."""


class Seen(msgspec.Struct, eq=False, gc=False):
    """A sighting, with where it was made."""

    trace: Trace
    node: Node
    sighting: Sighting

    @property
    def key(self) -> bytes:
        return self.trace.id + self.node.id

    @property
    def origin(self) -> Origin:
        return self.trace.head.origins[self.node.origin]

    @property
    def counts(self) -> tuple[int | None, int | None] | None:
        usage = self.sighting.usage
        return None if usage is None else (usage.input, usage.output)


Group = list[Seen]


def contains(outer_start: int, outer_end: int, start: int, end: int) -> bool:
    return outer_start <= start and end <= outer_end + (INSTANT_SLACK if start == end else 0)


def same_response(a: Seen, b: Seen) -> bool:
    """Some servers reuse ids, which shows when one instrumentation reports one id twice, apart, with other usage."""
    if not a.sighting.response_id or a.sighting.response_id != b.sighting.response_id:
        return False
    apart = a.node.end <= b.node.start or b.node.end <= a.node.start
    return not (apart and a.origin.scope == b.origin.scope and a.counts and b.counts and a.counts != b.counts)


def look_alike(outer: Seen, inner: Seen) -> bool:
    """With no id and no ancestry to go by: two instrumentations of one service saw the same usage at the same time."""
    return (
        outer.counts == inner.counts
        and (outer.counts is not None or outer.trace is inner.trace)
        and outer.origin.scope != inner.origin.scope
        and outer.origin.service == inner.origin.service
        and contains(outer.node.start, outer.node.end, inner.node.start, inner.node.end)
        and _agree(outer.node.run, inner.node.run)
        and _agree(outer.sighting.response_id, inner.sighting.response_id)
    )


def _agree(a: str | None, b: str | None) -> bool:
    return a is None or b is None or a == b


def calls(cluster: list[Seen]) -> list[Group]:
    """Divide sightings into calls. A span that only wraps several calls is in none."""
    seen = sorted((one for one in cluster if not one.node.covered), key=_innermost_first)
    group_of = {one: [one] for one in seen}

    def join(a: Seen, b: Seen) -> None:
        if (ours := group_of[a]) is not (theirs := group_of[b]):
            ours += theirs
            group_of.update(dict.fromkeys(theirs, ours))

    pairs = list(permutations(seen, 2))
    for a, b in pairs:
        if same_response(a, b):
            join(a, b)

    wrappers = []
    for outer in seen:
        nested = (group_of[one] for one in seen if one.trace is outer.trace and one.node.enclosing == outer.node.id)
        inner = [group for group in _distinct(nested) if _ids_agree(group, group_of[outer])]
        if _one_call(inner, outer):
            for group in inner:
                join(outer, group[0])
        elif len(group_of[outer]) == 1:
            wrappers.append(group_of[outer])

    # Taking the span that ends first, with the earliest span inside it, pairs off as many as can be paired.
    alike = [(a, b) for a, b in pairs if look_alike(a, b)]
    for a, b in sorted(alike, key=lambda pair: (pair[0].node.end, pair[1].node.start, pair[0].key, pair[1].key)):
        ours, theirs = group_of[a], group_of[b]
        if (
            ours not in wrappers
            and theirs not in wrappers
            and _ids_agree(ours, theirs)
            and _scopes_differ([ours, theirs])
        ):
            join(a, b)
    return [group for group in _distinct(group_of.values()) if group not in wrappers]


def _one_call(inner: list[Group], outer: Seen) -> bool:
    """Whether all that is nested in one model span is that span's own call."""
    counts = [found for group in inner if (found := next((one.counts for one in group if one.counts), None))]
    response_ids = {one.sighting.response_id for group in inner for one in group} - {None}
    if len(response_ids) > 1:
        return False
    return (
        len(inner) <= 1
        or (not counts and outer.counts is not None)
        or (len(set(counts)) <= 1 and _scopes_differ(inner))
    )


def _distinct(groups: Any) -> list[Group]:
    return list({id(group): group for group in groups}.values())


def _ids_agree(a: Group, b: Group) -> bool:
    return len({one.sighting.response_id for one in a + b} - {None}) <= 1


def _scopes_differ(groups: list[Group]) -> bool:
    scopes = [{one.origin.scope for one in group} for group in groups]
    return sum(map(len, scopes)) == len(set().union(*scopes))


def _innermost_first(one: Seen) -> tuple[int, int, bool, bytes]:
    return -one.node.start, one.node.end, one.node.enclosing is None, one.key


def home(group: Group) -> Seen:
    """The sighting that knows best whose call this is."""
    ordered = sorted(group, key=_innermost_first)
    return max(ordered, key=lambda one: (one.node.run is not None, one.node.agent is not None, bool(one.node.parent)))


def merge(group: Group) -> Sighting:
    """Each field from the first sighting that has it: the provider's own SDK, then the innermost."""
    ordered = sorted(group, key=lambda one: (one.origin.scope not in PROVIDER_SDKS, _innermost_first(one)))
    sightings = [one.sighting for one in ordered]
    merged = Sighting(*(_first(sightings, field) for field in Sighting.__struct_fields__))
    if usages := [sighting.usage for sighting in sightings if sighting.usage is not None]:
        merged.usage = Usage(*(_first(usages, field) for field in Usage.__struct_fields__))
    return merged


def _first(records: list[Any], field: str) -> Any:
    """Some instrumentations write 0 for a count that they do not know, so any other value beats it."""
    values = [value for record in records if (value := getattr(record, field)) is not None]
    return next(filter(None, values), values[0] if values else None)
