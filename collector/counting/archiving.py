"""Counting goes on after a trace has left the live tables: a resent span is known, and a late one finds its place.

The archive has each trace's span ids, and what a child of each span would inherit. When the archive has had to drop a
trace, a fingerprint still says in which minutes it had spans, and a span from such a minute is not charged.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import islice
from typing import NamedTuple
from zlib import crc32

import msgspec

from killcord.collector.counting import sighting_index
from killcord.collector.counting.merging import Seen
from killcord.collector.counting.traces import Trace, TraceStore
from killcord.collector.dialects.model import COUNTED, Kind, Node, agents_around
from killcord.storage.cleanup import archive
from killcord.storage.database import MINUTE, Lock, Tx

LATE = MINUTE
"""Nothing is archived until five minutes after it came, so a span younger than this needs no search."""
_SHORT_IDS = 64
"""In a trace of up to this many spans, four bytes tell them apart."""
_ANCESTORS = 64


class Context(NamedTuple):
    """What a span hands down to its children."""

    run: str | None
    agent: str | None
    outer_agents: tuple[str, ...]
    counted: bool
    """A model span beneath it would repeat a call that is already counted."""


class Summary(msgspec.Struct, array_like=True, gc=False):
    ids: bytes
    places: list[int]
    """For each id, a position in `contexts`."""
    contexts: list[Context]
    awaited: dict[bytes, bool]
    """The missing parents that have calls beneath them, and whether with no tool or agent between."""


_decode = msgspec.msgpack.Decoder(list[Summary]).decode


class Past:
    """What the archive has of one trace: a summary for each time that it was archived."""

    def __init__(self, entry: bytes) -> None:
        self._contexts: dict[bytes, Context] = {}
        self._awaited: dict[bytes, bool] = {}
        for summary in _decode(entry):
            ids, width = summary.ids, len(summary.ids) // len(summary.places)
            keys = (ids[start : start + width] for start in range(0, len(ids), width))
            self._contexts.update(zip(keys, map(summary.contexts.__getitem__, summary.places), strict=True))
            self._awaited |= summary.awaited

    def find(self, span_id: bytes) -> Context | None:
        return self._contexts.get(span_id) or self._contexts.get(_short(span_id))

    def hand_down(self, node: Node) -> None:
        """Give a new span what it would have inherited from an archived parent."""
        if node.parent and (parent := self.find(node.parent)):
            node.run, node.agent, node.entry = node.run or parent.run, node.agent or parent.agent, False
            node.outer_agents = agents_around(node.agent, parent.agent, parent.outer_agents)
            if parent.counted and node.kind <= Kind.MODEL:
                node.call_id = node.call_id or COUNTED
            if node.run != parent.run:
                node.parent = b""

    def repeating(self, trace: Trace) -> Iterable[Node]:
        """The spans that came after the archived calls beneath them, and only repeat their usage."""
        for span_id, directly in self._awaited.items():
            for node in islice(trace.ancestry(span_id), _ANCESTORS):
                if node.sighting is not None and (directly or node.kind is not Kind.MODEL):
                    yield node
                directly &= node.kind <= Kind.MODEL


def recall(tx: Tx, trace_ids: Collection[bytes]) -> dict[bytes, Past]:
    return {trace_id: Past(entry) for trace_id, entry in archive.get(tx, trace_ids).items()}


def dropped(tx: Tx, spans: list[tuple[bytes, Node]]) -> set[int]:
    """The identities of these spans, each given with its trace id, that ended in a minute in which it had spans."""
    until = archive.forgotten_until(tx) if spans else 0
    prints = {id(node): (node.end, archive.fingerprint(trace_id)) for trace_id, node in spans if node.end <= until}
    found = archive.noted(tx, prints.values(), f"source = {archive.TRACES}")
    return {identity for identity, seen in prints.items() if seen in found}


def already_counted(tx: Tx, late: list[Seen]) -> Iterable[Seen]:
    """The late sightings whose id is that of a guarded call, or of one that another instrumentation reported."""
    asked: dict[str, list[tuple[Seen, bytes]]] = defaultdict(list)
    for one in late:
        for name in filter(None, (one.node.call_id, one.sighting.response_id)):
            asked[f"source = {archive.GUARDED}"].append((one, archive.fingerprint(name.encode())))
        if response_id := one.sighting.response_id:
            others = f"source >= 0 AND source <> {sighting_index.source(one.origin.scope)}"
            asked[others].append((one, sighting_index.fingerprint(sighting_index.response_key(response_id))))
    for sources, prints in asked.items():
        wanted = [(one, (one.node.end + shift, each)) for one, each in prints for shift in (-MINUTE, 0, MINUTE)]
        found = archive.noted(tx, (seen for _, seen in wanted), sources)
        yield from (one for one, seen in wanted if seen in found)


def archive_traces(tx: Tx, trace_ids: Collection[bytes], until: int) -> None:
    tx.lock(Lock.TRACES)
    traces = TraceStore().remove(tx, trace_ids, until)
    earlier = archive.get(tx, [trace.id for trace in traces if trace.head.archived])
    entries, minutes = {}, []
    for trace in traces:
        summaries = _decode(earlier[trace.id]) if trace.id in earlier else []
        entries[trace.id] = msgspec.msgpack.encode([*summaries, _summarise(trace)])
        ends = {node.end // MINUTE * MINUTE for node in trace.nodes.values()}
        minutes += [(end, archive.fingerprint(trace.id)) for end in ends]
    archive.put(tx, entries)
    archive.note(tx, archive.TRACES, minutes)


def _summarise(trace: Trace) -> Summary:
    nodes = trace.nodes
    charged = {span_id for span_id, node in nodes.items() if node.charge}
    contexts: dict[tuple[object, ...], int] = {}
    places = []
    for node in nodes.values():
        counted = node.id in charged or node.enclosing in charged or node.container in charged or bool(node.call_id)
        places.append(contexts.setdefault((node.run, node.agent, node.outer_agents, counted), len(contexts)))
    missing = trace.children.keys() - nodes.keys() - {b""}
    awaited = {span_id: any(beneath) for span_id in missing if (beneath := _calls_beneath(trace, span_id))}
    ids = map(_short, nodes) if len(nodes) <= _SHORT_IDS else nodes
    return Summary(b"".join(ids), places, list(map(Context._make, contexts)), awaited)


def _calls_beneath(trace: Trace, span_id: bytes) -> set[bool]:
    """For each call beneath a span, whether no tool or agent is between."""
    found, waiting = set(), [(span_id, True)]
    while waiting:
        parent, directly = waiting.pop()
        for node in map(trace.nodes.__getitem__, trace.children.get(parent, ())):
            nested = directly and node.kind <= Kind.MODEL
            if node.sighting is not None:
                found.add(nested)
            waiting.append((node.id, nested))
    return found


def _short(span_id: bytes) -> bytes:
    return crc32(span_id).to_bytes(4)
