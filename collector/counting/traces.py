"""The spans seen so far of each live trace, and what each inherits from its ancestors.

A span's run, agent and enclosing spans only ever go from unknown to known, so the result is the same in any arrival
order, and the work for a whole trace is linear in its size.
"""

import threading
from collections.abc import Collection, Iterator

import msgspec

from killcord.budgets.ledger.pauses import QUIET
from killcord.budgets.ledger.stored.accounts import Ending, Parent
from killcord.collector.dialects.model import Kind, SpanSource, TraceSpan, agents_around
from killcord.storage.cleanup.expiry import RESEND_WINDOW
from killcord.storage.compression import compress, decompress
from killcord.storage.database import DAY, Row, Tx, replacing

_INLINE = 64
"""A trace of up to this many spans is one row. A larger one gets a page for each change, and is kept in memory."""
_CACHED_SPANS = 300_000
_MODEL = Kind.MODEL


class RunInTrace(msgspec.Struct, array_like=True, gc=False):
    """What a trace knows of one run. It is kept from the first span on, before anything shows that there is a run."""

    first_ns: int
    last_ns: int
    source: int
    name: str | None = None
    tags: dict[str, str] = {}
    ending: Ending | None = None
    blame: tuple[int, str] | None = None
    """The start and the agent of the latest span that failed, which is where an unhandled error came from."""
    marked: bool = False
    """Its spans include an agent, model or tool span, so it counts as a run."""
    above: bytes = b""
    """The parent of its topmost span, if that parent is in another run."""
    enclosing: list[dict[str, str]] = []
    """The labels of the runs around it, as the ledger was last told them."""
    top: bytes = b""
    """The span that `ending` is from."""
    queued: bool = False
    """It is a task or a workflow, whose own spans say how it ends."""
    telling: list[bytes] = []
    """The spans of an engine that say how a delivery went."""
    told: bool = False
    """The ledger has been told that this trace is one of its deliveries."""
    parent: Parent | None = None
    idle: bool = False
    """None of its spans makes it a run, and none has come since that was found."""

    def periods(self, new: list[TraceSpan]) -> list[tuple[int, int]]:
        """When these spans show the run at work. A part that is too short to hold a pause is one period."""
        if self.last_ns - self.first_ns <= QUIET:
            return [(self.first_ns, self.last_ns)]
        return sorted((span.start, span.end) for span in new)


class ThreadVisit(msgspec.Struct, array_like=True, gc=False):
    """What one trace did on a thread of LangGraph."""

    trace_id: bytes
    started_ns: int
    entered: tuple[int, bool] | None = None
    """When its first call of the graph began, and whether that call's input was a resumption."""
    tasks: dict[str, int] = {}
    """The first and last of those that it ran, each with its start."""
    job: str = ""


class Head(msgspec.Struct, array_like=True, gc=False):
    received_ns: int
    sources: list[SpanSource] = []
    parts: dict[str, RunInTrace] = {}
    """By `killcord.run.id`, or "" for the trace's own run."""
    rooted: bool = False
    spans: list[TraceSpan] = []
    pages: int = 0
    archived: bool = False
    """Its earlier spans are in the archive."""
    guessed: bool = False
    """One of its spans must be compared with a guarded call again when that call is settled."""
    renamed: dict[str, str] = {}
    """The runs that its spans name but are not counted under, such as another tenant's, each with the id used."""
    engine: bool = False
    """It has spans of Celery, Temporal or LangGraph."""
    sends: bool = False
    """It has spans of Celery or Temporal."""
    thread: tuple[str, ThreadVisit] | None = None
    job: str | None = None
    """The run of an earlier trace that it resumes. Spans that name no run belong to that one."""


class Trace:
    __slots__ = ("changed", "children", "head", "hex", "id", "responses", "spans")

    def __init__(self, trace_id: bytes, head: Head) -> None:
        self.id, self.hex, self.head = trace_id, trace_id.hex(), head
        self.spans: dict[bytes, TraceSpan] = {}
        self.children: dict[bytes, list[bytes]] = {}
        self.responses: dict[str, list[bytes]] = {}
        self.changed: dict[bytes, TraceSpan] = {}
        if head.spans:
            self.put(head.spans)

    @property
    def own(self) -> str:
        """The run of the spans that name none."""
        return self.head.job or self.hex

    def put(self, spans: list[TraceSpan]) -> None:
        """Add spans, or later states of spans, as they are."""
        known, children = self.spans, self.children
        for span in spans:
            if span.id not in known:
                if (siblings := children.get(span.parent)) is None:
                    children[span.parent] = [span.id]
                else:
                    siblings.append(span.id)
                if span.sighting is not None and span.sighting.response_id:
                    self.responses.setdefault(span.sighting.response_id, []).append(span.id)
            known[span.id] = span

    def add(self, new: list[TraceSpan]) -> None:
        """Add spans that have just arrived, and note in `changed` every span whose context that changes."""
        spans, children, changed = self.spans, self.children, self.changed
        waiting = [spans[child] for span in new for child in children.get(span.id, ())] if spans else []
        self.put(new)
        waiting += new
        for span in waiting:
            changed[span.id] = span
        while waiting:
            span = waiting.pop()
            if (parent := spans.get(span.parent)) is not None and _inherit(span, parent):
                changed[span.id] = span
                if span.id in children:
                    waiting += map(spans.__getitem__, children[span.id])

    def ancestry(self, span_id: bytes) -> Iterator[TraceSpan]:
        """A span and its ancestors that have arrived. It never ends if the parents form a cycle."""
        while span := self.spans.get(span_id):
            yield span
            span_id = span.parent

    def source(self, source: SpanSource) -> int:
        sources = self.head.sources
        if source not in sources:
            sources.append(source)
        return sources.index(source)


def _inherit(span: TraceSpan, parent: TraceSpan) -> bool:
    learnt = False
    if span.run is None and parent.run is not None:
        span.run, learnt = parent.run, True
    if span.agent is None and parent.agent is not None:
        span.agent, learnt = parent.agent, True
    if parent.agent is not None and (parent.outer_agents or parent.agent != span.agent):
        around = agents_around(span.agent, parent.agent, parent.outer_agents)
        if len(around) > len(span.outer_agents):
            span.outer_agents, learnt = around, True
    if parent.sighting is None and parent.container is None and parent.enclosing is None and parent.call_id is None:
        return learnt
    is_model = parent.kind is _MODEL
    if span.container is None:
        container = parent.id if parent.sighting is not None and not is_model else parent.container
        if container is not None and container != span.id:
            span.container, learnt = container, True
    if span.kind <= _MODEL:
        if span.enclosing is None:
            enclosing = parent.id if parent.sighting is not None and is_model else parent.enclosing
            if enclosing is not None and enclosing != span.id:
                span.enclosing, learnt = enclosing, True
        if span.call_id is None and parent.call_id is not None and parent.kind <= _MODEL:
            span.call_id, learnt = parent.call_id, True
    return learnt


_encode = msgspec.msgpack.Encoder().encode
_decode_head = msgspec.msgpack.Decoder(Head).decode
_decode_page = msgspec.msgpack.Decoder(list[TraceSpan]).decode


class TraceStore:
    """Reads and writes traces. The caller has their `TraceLocks`."""

    def __init__(self) -> None:
        self._large: dict[bytes, Trace] = {}
        self._caching = threading.Lock()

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
            head = _decode_head(decompress(state))
            # Out of the cache until this transaction commits, so that a rollback leaves no half-changed trace in it.
            with self._caching:
                trace = self._large.pop(trace_id, None)
            if trace is None or trace.head.received_ns != head.received_ns:
                trace, pages_read = Trace(trace_id, head), 0
            else:
                pages_read, trace.head = trace.head.pages, head
            if head.pages > pages_read:
                sql = "SELECT spans FROM trace_pages WHERE trace_id = ? AND page > ? ORDER BY page"
                for (page,) in tx.rows(sql, (trace_id, pages_read)):
                    trace.put(_decode_page(page))
            traces[trace_id] = trace
        return traces

    def save(self, tx: Tx, traces: Collection[Trace]) -> None:
        heads, large = [], []
        for trace in traces:
            head = trace.head
            if len(trace.spans) <= _INLINE:
                head.spans = list(trace.spans.values())
            else:
                large.append(trace)
                if trace.changed:
                    page = list((trace.changed if head.pages else trace.spans).values())
                    head.spans, head.pages = [], head.pages + 1
                    tx.execute("INSERT INTO trace_pages VALUES (?, ?, ?)", (trace.id, head.pages, _encode(page)))
            if trace.changed:
                kept = RESEND_WINDOW if head.rooted and not head.guessed else DAY
                # Traces are most of a busy ledger, and a typical one would otherwise fill a page.
                heads.append((trace.id, tx.now + kept, compress(_encode(head))))
                trace.changed = {}
        tx.insert("traces", heads, replacing("keep_until_ns", "state"))
        if large:
            tx.after_commit.append(lambda: self._keep(large))

    def _keep(self, traces: list[Trace]) -> None:
        with self._caching:
            self._large.update((trace.id, trace) for trace in traces)
            cached = sum(len(trace.spans) for trace in self._large.values())
            while cached > _CACHED_SPANS and len(self._large) > len(traces):
                cached -= len(self._large.pop(next(iter(self._large))).spans)
