"""Counts each call, tool call and run once, and revises the count as later spans show more."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from killcord.budgets.ledger.stored.accounts import Ending
from killcord.budgets.pricing.prices import Prices
from killcord.budgets.usage.from_spans import Activity
from killcord.collector.counting import archiving, guarded, identity, merging, records, running_totals, sighting_index
from killcord.collector.counting.archiving import ArchivedTrace
from killcord.collector.counting.engines import deliveries, repeats, threads
from killcord.collector.counting.locks import TraceLocks
from killcord.collector.counting.merging import Group, LocatedSighting
from killcord.collector.counting.traces import Head, RunInTrace, Trace, TraceStore
from killcord.collector.dialects.batch import MAX_TAGS, SpanBatch
from killcord.collector.dialects.model import COUNTED, CountedCall, Kind, TraceSpan
from killcord.recovery.from_spans.model import Report, ToolReport

_CLUSTER = 64
"""The most sightings that are compared as possibly one call. Ids and nesting may take it to twice this."""
_SAME_ID = 8
_TOOL, _AGENT, _MODEL = Kind.TOOL, Kind.AGENT, Kind.MODEL


class Count:
    """One batch's effect: `activities` for budgets, `reports` and `tools` for recovery, and the spans `resent`.

    The batch's spans become the traces' own, so a batch can be counted only once.
    `again` has the keys of sightings that must be compared with guarded calls again.
    """

    def __init__(
        self, locks: TraceLocks, store: TraceStore, prices: Prices, batch: SpanBatch, again: Collection[bytes] = ()
    ) -> None:
        self._locks, self._store, self._prices = locks, store, prices
        self._tx = tx = locks.tx
        self.activities: dict[str, Activity] = defaultdict(Activity)
        self.reports: list[Report] = []
        self.tools: list[ToolReport] = []
        self.resent: list[int] = []
        self._runs_of_archived: dict[bytes, str] = {}
        locks.wait_for(_subjects(batch))
        new = self._admit(batch)
        self.warnings = identity.separate_tenants(locks, self._traces.values())
        self.delivered: dict[tuple[Trace, str | None], Activity] = {}
        self._follow_threads()
        changed = [one for trace in list(self._traces.values()) for one in self._place(trace)]
        arrived = [one for one in changed if id(one.span) in new]
        for one in archiving.already_counted(tx, [one for one in arrived if one.span.end < tx.now - archiving.LATE]):
            one.span.call_id = COUNTED
        self._cluster(changed, arrived)
        self._charge(changed + self._sightings(again))
        for trace in self._traces.values():
            # Its spans may have left for another run.
            if trace.head.engine and "" in trace.head.parts and trace.own in self.activities:
                self.delivered.setdefault((trace, None), self.activities[trace.own])
        for (trace, run), activity in self.delivered.items():
            deliveries.tell(trace, run, activity, new)
        store.save(tx, self._traces.values())

    def run_of(self, trace_id: bytes, span_id: bytes) -> str:
        trace = self._traces[trace_id]
        span = trace.spans.get(span_id)
        return (span.run if span else self._runs_of_archived.get(trace_id + span_id)) or trace.own

    def retries(self) -> dict[str, Activity]:
        """Once the ledger has had `activities`: the calls that turn out to be retries, or not to be."""
        if revised := repeats.revise(self.activities, self.delivered, self._trace):
            self._store.save(self._tx, [trace for trace in self._traces.values() if trace.changed])
        return revised

    def _trace(self, trace_id: bytes) -> Trace | None:
        self._load([trace_id])
        return self._traces.get(trace_id)

    def _admit(self, batch: SpanBatch) -> set[int]:
        """Add the spans that are new to their traces, and return their identities."""
        arrivals: dict[bytes, list[int]] = defaultdict(list)
        for position, trace_id in enumerate(batch.trace_ids):
            arrivals[trace_id].append(position)
        if batch.invalid:
            valid = ((key, [at for at in found if at not in batch.invalid]) for key, found in arrivals.items())
            arrivals = {trace_id: positions for trace_id, positions in valid if positions}
        tx, traces = self._tx, self._store.load(self._tx, arrivals.keys())
        self._traces = traces
        pasts = archiving.recall(tx, [key for key in arrivals if key not in traces or traces[key].head.archived])
        recent = tx.now - archiving.LATE
        late = zip(batch.trace_ids, batch.spans, strict=True)
        dropped = archiving.dropped(tx, [(key, span) for key, span in late if span.end < recent and key not in pasts])
        admitted: set[int] = set()
        for trace_id, positions in arrivals.items():
            past = pasts.get(trace_id)
            if (trace := traces.get(trace_id)) is None:
                trace = traces[trace_id] = Trace(trace_id, Head(tx.now, archived=past is not None))
            new: dict[bytes, TraceSpan] = {}
            sources: dict[int, int] = {}
            for position in positions:
                span = batch.spans[position]
                if known := trace.spans.get(span.id) or new.get(span.id):
                    self.resent.append(position)
                    self.activities.setdefault(known.run or trace.own, Activity())
                    continue
                if (past or dropped) and self._was_archived(position, trace, span, past, id(span) in dropped):
                    continue
                if span.source not in sources:
                    sources[span.source] = trace.source(batch.sources[span.source])
                new[span.id], span.source = span, sources[span.source]
                if past:
                    past.hand_down(span)
            trace.add(list(new.values()))
            if batch.has_engine and any(span.engine for span in new.values()):
                trace.head.engine = True
            if trace.head.engine:
                identity.join_guarded_workflows(trace)
            for span in past.repeating(trace) if past else ():
                self._cover(trace, span)
            admitted.update(map(id, new.values()))
        return admitted

    def _was_archived(
        self, position: int, trace: Trace, span: TraceSpan, past: ArchivedTrace | None, dropped: bool
    ) -> bool:
        """A span of a trace that the archive has dropped may yet be new, so it is stored, though it is not charged."""
        context, key = past.find(span.id) if past else None, trace.id + span.id
        if context is None and not dropped:
            return False
        if context or key in self._runs_of_archived:
            self.resent.append(position)
        run = self._runs_of_archived[key] = (context.run if context else span.run) or trace.hex
        self.activities.setdefault(run, Activity())
        return True

    def _follow_threads(self) -> None:
        """Move each trace that resumes a job to that job's run."""
        jobs = threads.jobs(self._locks, [trace for trace in self._traces.values() if trace.head.engine])
        self._load(jobs)
        for trace_id, job in jobs.items():
            if not (trace := self._traces.get(trace_id)) or not (part := trace.head.parts.get("")):
                if trace and trace.changed:
                    trace.head.job = None if job == trace.hex else job
                continue
            if job != trace.own:
                deliveries.withdraw(trace, self.activities[trace.own])
                trace.head.job, part.told = None if job == trace.hex else job, False
                trace.changed.update((span.id, span) for span in trace.spans.values() if span.run is None)
            self._summarise(trace, part, self.activities[job], [], named=False)
            self.delivered[trace, None] = self.activities[job]

    def _place(self, trace: Trace) -> list[LocatedSighting]:
        """Put each changed span in its run, and return those that may be calls."""
        running_totals.revise(trace)
        spans, head = trace.spans, trace.head
        by_run: dict[str | None, list[TraceSpan]] = defaultdict(list)
        for span in list(trace.changed.values()):
            by_run[span.run].append(span)
            if span.container is not None and (span.sighting is not None or span.kind is _MODEL):
                self._cover_above(trace, span)
        for run, members in by_run.items():
            activity = self.activities[run or trace.own]
            if (part := head.parts.get(run or "")) is None:
                part = head.parts[run or ""] = RunInTrace(members[0].start, members[0].end, members[0].source)
            part.idle = False
            for span in members:
                parent = spans.get(span.parent)
                if span.start < part.first_ns:
                    part.first_ns = span.start
                if span.end > part.last_ns:
                    part.last_ns = span.end
                if span.tags or span.error or parent is None or parent.run != span.run:
                    self._describe(trace, part, span, parent)
                if span.engine is not None:
                    deliveries.note(trace, part, span, span.engine)
                if span.marked:
                    part.marked = True
                    self._book(trace, span, parent, activity)
                elif span.report and span.booked is None:
                    self.reports.append(records.report(trace, span, span.report))
                    span.booked = (span.run or head.job, span.agent, False)
            self._summarise(trace, part, activity, members, named=run is not None)
            if head.engine or (run is not None and part.ending):
                self.delivered[trace, run] = activity
        for run_id, enclosing in identity.newly_enclosed(trace) if by_run and len(head.parts) > 1 else ():
            self.activities[run_id or trace.own].enclosing = enclosing
            if head.parts[run_id].queued:
                self.delivered.setdefault((trace, run_id), self.activities[run_id])
        for run_id, former, found in identity.new_parents(trace) if by_run and len(head.parts) > 1 else ():
            activity = self.activities[run_id or trace.own]
            activity.former_parent, activity.parent = former[0] if former else None, found
        return [
            LocatedSighting(trace, span, span.sighting) for span in trace.changed.values() if span.sighting is not None
        ]

    def _cover_above(self, trace: Trace, span: TraceSpan) -> None:
        """A call replaces the usage of the span above it. One that only looks like a call gives way to that usage."""
        while span.container is not None:
            container = trace.spans[span.container]
            if _is_vague(span) and not span.above_calls:
                self._cover(trace, container if _is_vague(container) else span)
                return
            self._cover(trace, container)
            if container.above_calls or not _is_vague(container):
                return
            container.above_calls = True
            span = trace.changed[container.id] = container

    @staticmethod
    def _cover(trace: Trace, span: TraceSpan) -> None:
        if not span.covered:
            span.covered = True
            trace.changed[span.id] = span

    @staticmethod
    def _describe(trace: Trace, part: RunInTrace, span: TraceSpan, parent: TraceSpan | None) -> None:
        """Note what a span says of its run: its tags, its error, or, if it is topmost, the run's ending."""
        if span.tags and len(part.tags) < MAX_TAGS:
            part.tags = span.tags | part.tags
        if span.error and span.agent:
            part.blame = max(part.blame or (0, ""), (span.start, span.agent))
        certain = not span.parent or (parent is not None and parent.run != span.run)
        if certain or (span.entry and parent is None):
            trace.head.rooted |= parent is None
            if parent is not None:
                part.above = parent.id
            if part.queued or (span.engine is not None and span.engine.role in deliveries.OF_A_QUEUE):
                return
            if (ending := Ending(span.end, span.error, span.agent, certain)).beats(part.ending):
                part.ending, part.source, part.top = ending, span.source, span.id
                part.name = span.agent or span.name

    def _book(self, trace: Trace, span: TraceSpan, parent: TraceSpan | None, activity: Activity) -> None:
        """Count a span toward its run, its tool calls and its agent's time, after undoing any earlier count of it."""
        is_tool = span.kind is _TOOL
        if is_tool and parent is not None and parent.kind is _TOOL and parent.name == span.name:
            is_tool = trace.head.sources[parent.source].scope == trace.head.sources[span.source].scope
        # Instrumentations nest several spans of one agent, and the outermost has its time.
        is_agent = span.kind is _AGENT and (parent is None or parent.agent != span.agent)
        booked = (span.run or trace.head.job, span.agent, is_tool or is_agent)
        if booked != span.booked:
            if span.booked:
                self._enter(self.activities[span.booked[0] or trace.hex], span, span.booked, -1)
            self._enter(activity, span, booked, 1)
            if (span.report or span.effect) and (span.booked or (0, 0))[:2] != booked[:2]:
                self.reports += [records.report(trace, span, span.report)] if span.report else []
                self.tools += [records.tool_report(trace, span, span.effect)] if span.effect else []
            span.booked = booked

    @staticmethod
    def _enter(activity: Activity, span: TraceSpan, booked: tuple[str | None, str | None, bool], sign: int) -> None:
        _, agent, counts = booked
        activity.evidence += sign
        if counts and span.kind is _TOOL:
            activity.tool_calls[agent] = activity.tool_calls.get(agent, 0) + sign
        elif counts and agent:
            activity.agent_spans.append((agent, span.start, span.end, sign))

    @staticmethod
    def _summarise(trace: Trace, part: RunInTrace, activity: Activity, new: list[TraceSpan], *, named: bool) -> None:
        source = trace.head.sources[part.source]
        activity.trace_id, activity.named = activity.trace_id or (trace.hex if named else trace.own), named
        activity.name, activity.parent = activity.name or part.name, activity.parent or part.parent
        activity.service, activity.version = activity.service or source.service, activity.version or source.version
        if source.tags or part.tags:
            activity.tags = source.tags | part.tags | activity.tags
        activity.first_ns = min(activity.first_ns or part.first_ns, part.first_ns)
        activity.last_ns = max(activity.last_ns, part.last_ns)
        activity.periods = activity.periods or []
        activity.periods += part.periods(new)
        if (ending := part.ending) and ending.beats(activity.ending):
            activity.ending = replace(ending, agent=part.blame[1]) if ending.error and part.blame else ending

    def _cluster(self, changed: list[LocatedSighting], new: list[LocatedSighting]) -> None:
        """Gather the spans that might be one call, and add those that this affects to `changed`."""
        for one in (waiting := list(changed)):
            trace, span = one.trace, one.span
            if span.enclosing is not None and span.kind <= _MODEL:
                (outer,) = self._sightings([trace.id + span.enclosing])
                if span.cache_hit and not outer.span.cache_hit:
                    outer.span.cache_hit = True
                    waiting.append(outer)
                if span.cache_hit or not self._link(one, outer, 2 * _CLUSTER):
                    self._cover(trace, outer.span)
                    changed.append(outer)
        for one in new:
            if (response_id := one.sighting.response_id) and len(same := one.trace.responses[response_id]) > 1:
                for other in self._sightings(one.trace.id + span_id for span_id in same[-_SAME_ID:]):
                    if merging.same_response(one, other):
                        self._link(one, other, 2 * _CLUSTER)
        if pairs := list(sighting_index.record_and_find(self._locks, new)) if new else []:
            self._load(key for _, key in pairs)
        for one, key in pairs:
            for other in self._sightings([key]):
                if merging.same_response(one, other):
                    self._link(one, other, 2 * _CLUSTER)
                elif merging.look_alike(one, other) or merging.look_alike(other, one):
                    self._link(one, other, _CLUSTER)

    def _link(self, a: LocatedSighting, b: LocatedSighting, most: int) -> bool:
        if b.key in (a.span.cluster or (a.key,)):
            return True
        keys = sorted({*(a.span.cluster or (a.key,)), *(b.span.cluster or (b.key,))})
        if len(keys) > most:
            return False
        for one in self._sightings(keys):
            one.span.cluster = keys
            one.trace.changed[one.span.id] = one.span
        return True

    def _load(self, keys: Iterable[bytes]) -> None:
        if missing := {key[:16] for key in keys} - self._traces.keys():
            self._locks.need(map(bytes.hex, missing))
            self._traces.update(self._store.load(self._tx, missing))

    def _sightings(self, keys: Iterable[bytes]) -> list[LocatedSighting]:
        """The sightings with these keys, except those whose trace the ledger no longer has."""
        self._load(keys := list(keys))
        traces = ((self._traces.get(key[:16]), key[16:]) for key in keys)
        spans = ((trace, trace.spans.get(span_id)) for trace, span_id in traces if trace)
        return [LocatedSighting(trace, span, span.sighting) for trace, span in spans if span and span.sighting]

    def _charge(self, changed: list[LocatedSighting]) -> None:
        """Work out the calls among the changed sightings afresh, and charge the difference."""
        groups: list[Group] = []
        weighed: list[LocatedSighting] = []
        clusters = {one.span.cluster[0]: one.span.cluster for one in changed if one.span.cluster}
        for one in changed:
            if one.span.cluster is None:
                weighed.append(one)
                if not (one.span.covered or one.span.cache_hit):
                    groups.append([one])
        for keys in clusters.values():
            weighed += (cluster := self._sightings(keys))
            groups += merging.calls(cluster)
        known = guarded.find(self._tx, groups)
        charges: dict[int, CountedCall] = {}
        for position, group in enumerate(groups):
            home = group[0] if len(group) == 1 else merging.home(group)
            if position not in known:
                charges[id(home.span)] = records.counted(self._prices, home, group)
            elif (hold := known[position]) and home.span.agent and not hold.call.agent:
                self.activities[hold.call.run_id].agents_of_guarded[hold.call.id] = [
                    *home.span.outer_agents,
                    home.span.agent,
                ]
        for one in weighed:
            trace, span = one.trace, one.span
            before, after = span.charge, charges.get(id(span))
            if after and (trace.head.engine or before):
                repeats.carry_over(trace, span, before, after)
            if before != after:
                span.charge = after
                trace.changed[span.id] = span
                if before:
                    activity = self.activities[before.run or trace.hex]
                    activity.removed.append(records.call_record(one, before))
                    activity.evidence -= 1
                if after:
                    activity = self.activities[after.run or trace.hex]
                    if activity.trace_id is None:
                        part = trace.head.parts[span.run or ""]
                        self._summarise(trace, part, activity, [span], named=span.run is not None)
                    activity.added.append(records.call_record(one, after))
                    activity.evidence += 1


def _subjects(batch: SpanBatch) -> Iterator[str]:
    """Its traces, and the runs that it names."""
    yield from (trace_id.hex() for at, trace_id in enumerate(batch.trace_ids) if at not in batch.invalid)
    yield from (span.run for span in batch.spans if span.run)


def _is_vague(span: TraceSpan) -> bool:
    """It names a model, but has no usage and does not say that it is a call."""
    return span.kind is not _MODEL and span.sighting is not None and span.sighting.usage is None
