"""The spans seen so far of each live trace, and what each inherits from its ancestors.

A span's run, agent and enclosing spans only ever go from unknown to known, so the result is the same in any arrival
order, and the work for a whole trace is linear in its size.
"""

from collections.abc import Collection, Iterator

import msgspec
import pyarrow as pa

from killcord.budgets.ledger.accounts import Ending
from killcord.collector.dialects.model import Kind, Node, Origin, agents_around
from killcord.storage.cleanup.expiry import RESEND_WINDOW
from killcord.storage.database import DAY, Row, Tx, replacing

_INLINE = 64
"""A trace of up to this many spans is one row. A larger one gets a page for each change, and is kept in memory."""
_CACHED_SPANS = 300_000
_MODEL = Kind.MODEL


class Part(msgspec.Struct, array_like=True, gc=False):
    """What a trace knows of one run. It is kept from the first span on, before anything shows that there is a run."""

    first_ns: int
    last_ns: int
    origin: int
    name: str | None = None
    tags: dict[str, str] = {}
    ending: Ending | None = None
    blame: tuple[int, str] | None = None
    """The start and the agent of the latest span that failed, which is where an unhandled error came from."""
    marked: bool = False
    """Its spans make a run."""
    above: bytes = b""
    """The span of another run that its topmost span is beneath."""
    enclosing: list[dict[str, str]] = []
    """The labels of the runs around it, as the ledger was last told them."""


class Head(msgspec.Struct, array_like=True, gc=False):
    received_ns: int
    origins: list[Origin] = []
    parts: dict[str, Part] = {}
    """By `killcord.run.id`, or "" for the trace's own run."""
    rooted: bool = False
    nodes: list[Node] = []
    pages: int = 0
    archived: bool = False
    """Its earlier spans are in the archive."""
    guessed: bool = False
    """A span of it is to be weighed again when a guarded call is settled."""
    renamed: dict[str, str] = {}
    """The ids of other tenants' runs that its spans name, each with the id that they are counted under."""


class Trace:
    __slots__ = ("changed", "children", "head", "hex", "id", "nodes", "responses")

    def __init__(self, trace_id: bytes, head: Head) -> None:
        self.id, self.hex, self.head = trace_id, trace_id.hex(), head
        self.nodes: dict[bytes, Node] = {}
        self.children: dict[bytes, list[bytes]] = {}
        self.responses: dict[str, list[bytes]] = {}
        self.changed: dict[bytes, Node] = {}
        self.put(head.nodes)

    def put(self, nodes: list[Node]) -> None:
        """Add nodes, or later states of nodes, as they are."""
        known, children = self.nodes, self.children
        for node in nodes:
            if node.id not in known:
                if (siblings := children.get(node.parent)) is None:
                    children[node.parent] = [node.id]
                else:
                    siblings.append(node.id)
                if node.sighting is not None and node.sighting.response_id:
                    self.responses.setdefault(node.sighting.response_id, []).append(node.id)
            known[node.id] = node

    def add(self, new: list[Node]) -> None:
        """Add spans that have just arrived, and note in `changed` every span whose context that changes."""
        nodes, children, changed = self.nodes, self.children, self.changed
        waiting = [nodes[child] for node in new for child in children.get(node.id, ())] if nodes else []
        self.put(new)
        waiting += new
        for node in waiting:
            changed[node.id] = node
        while waiting:
            node = waiting.pop()
            if (parent := nodes.get(node.parent)) is not None and _inherit(node, parent):
                changed[node.id] = node
                if node.id in children:
                    waiting += [nodes[child] for child in children[node.id]]

    def ancestry(self, span_id: bytes) -> Iterator[Node]:
        """A span and those above it, as far as they have come. It has no end if their parents form a circle."""
        while node := self.nodes.get(span_id):
            yield node
            span_id = node.parent

    def origin(self, origin: Origin) -> int:
        origins = self.head.origins
        if origin not in origins:
            origins.append(origin)
        return origins.index(origin)


def _inherit(node: Node, parent: Node) -> bool:
    learnt = False
    if node.run is None and parent.run is not None:
        node.run, learnt = parent.run, True
    if node.agent is None and parent.agent is not None:
        node.agent, learnt = parent.agent, True
    if parent.agent is not None and (parent.outer_agents or parent.agent != node.agent):
        around = agents_around(node.agent, parent.agent, parent.outer_agents)
        if len(around) > len(node.outer_agents):
            node.outer_agents, learnt = around, True
    is_model = parent.kind is _MODEL
    if node.container is None:
        container = parent.id if parent.sighting is not None and not is_model else parent.container
        if container is not None and container != node.id:
            node.container, learnt = container, True
    if node.kind <= _MODEL:
        if node.enclosing is None:
            enclosing = parent.id if parent.sighting is not None and is_model else parent.enclosing
            if enclosing is not None and enclosing != node.id:
                node.enclosing, learnt = enclosing, True
        if node.call_id is None and parent.call_id is not None and parent.kind <= _MODEL:
            node.call_id, learnt = parent.call_id, True
    return learnt


_encode = msgspec.msgpack.Encoder().encode
_decode_head = msgspec.msgpack.Decoder(Head).decode
_LZ4 = pa.Codec("lz4_raw")
_COMPRESSED = b"\0"
"""Starts a compressed head, before its size. No MessagePack array starts so."""
_decode_page = msgspec.msgpack.Decoder(list[Node]).decode


def _pack(head: Head) -> bytes:
    """Traces are most of a busy ledger. A usual one would take a page to itself, and compressed takes a third."""
    encoded = _encode(head)
    return b"".join((_COMPRESSED, len(encoded).to_bytes(4), _LZ4.compress(encoded, asbytes=True)))


def _unpack(state: bytes) -> Head:
    if state.startswith(_COMPRESSED):
        state = _LZ4.decompress(state[5:], int.from_bytes(state[1:5]), asbytes=True)
    return _decode_head(state)


class TraceStore:
    """Reads and writes traces. The caller holds `Lock.TRACES`."""

    def __init__(self) -> None:
        self._large: dict[bytes, Trace] = {}

    def load(self, tx: Tx, trace_ids: Collection[bytes]) -> dict[bytes, Trace]:
        return self._read(tx, tx.rows_in("SELECT id, state FROM traces WHERE id IN ({})", trace_ids))

    def remove(self, tx: Tx, trace_ids: Collection[bytes], until: int) -> list[Trace]:
        """Delete and return those of these traces that are kept until this time at most."""
        sql = "DELETE FROM traces WHERE keep_until_ns <= ? AND id IN ({}) RETURNING id, state"
        traces = list(self._read(tx, tx.rows_in(sql, trace_ids, (until,))).values())
        paged = [trace.id for trace in traces if trace.head.pages]
        tx.rows_in("DELETE FROM trace_pages WHERE trace_id IN ({}) RETURNING page", paged)
        return traces

    def _read(self, tx: Tx, rows: list[Row]) -> dict[bytes, Trace]:
        traces = {}
        for trace_id, state in rows:
            head = _unpack(state)
            # Out of the cache until this transaction commits, so that a rollback leaves no half-changed trace in it.
            trace = self._large.pop(trace_id, None)
            if trace is None or trace.head.received_ns != head.received_ns:
                trace, pages_read = Trace(trace_id, head), 0
            else:
                pages_read, trace.head = trace.head.pages, head
            if head.pages > pages_read:
                sql = "SELECT nodes FROM trace_pages WHERE trace_id = ? AND page > ? ORDER BY page"
                for (page,) in tx.rows(sql, (trace_id, pages_read)):
                    trace.put(_decode_page(page))
            traces[trace_id] = trace
        return traces

    def save(self, tx: Tx, traces: Collection[Trace]) -> None:
        heads, large = [], []
        for trace in traces:
            head = trace.head
            if len(trace.nodes) <= _INLINE:
                head.nodes = list(trace.nodes.values())
            else:
                large.append(trace)
                if trace.changed:
                    page = list((trace.changed if head.pages else trace.nodes).values())
                    head.nodes, head.pages = [], head.pages + 1
                    tx.execute("INSERT INTO trace_pages VALUES (?, ?, ?)", (trace.id, head.pages, _encode(page)))
            if trace.changed:
                heads.append(
                    (trace.id, tx.now + (RESEND_WINDOW if head.rooted and not head.guessed else DAY), _pack(head))
                )
                trace.changed = {}
        tx.insert("traces", heads, replacing("keep_until_ns", "state"))
        if large:
            tx.after_commit.append(lambda: self._keep(large))

    def _keep(self, traces: list[Trace]) -> None:
        self._large.update((trace.id, trace) for trace in traces)
        spans = sum(len(trace.nodes) for trace in self._large.values())
        while spans > _CACHED_SPANS and len(self._large) > len(traces):
            spans -= len(self._large.pop(next(iter(self._large))).nodes)
