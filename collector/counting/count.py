"""Counts each call, tool call and run once, and revises the count as later spans show more."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from killcord.budgets.ledger.accounts import Ending
from killcord.budgets.policy.prices import Prices, Usage
from killcord.budgets.records import Call
from killcord.budgets.usage.from_spans import Activity
from killcord.collector.counting import archiving, guarded, identity, merging, sighting_index
from killcord.collector.counting.archiving import Past
from killcord.collector.counting.merging import Group, Seen
from killcord.collector.counting.traces import Head, Part, Trace, TraceStore
from killcord.collector.dialects.batch import MAX_TAGS, Batch
from killcord.collector.dialects.model import COUNTED, Charge, Kind, Node
from killcord.recovery.report import Report
from killcord.storage.database import Lock, Tx

_CLUSTER = 64
"""The most spans that are weighed against each other as possible twins. Ids and nesting may take it to twice this."""
_SAME_ID = 8
_UNREPORTED = Usage()
_TOOL, _AGENT, _MODEL = Kind.TOOL, Kind.AGENT, Kind.MODEL


class Count:
    """One batch's effect: `activities` for budgets, `reports` for recovery, and which spans were `resent`.

    `again` has the keys of sightings that are to be weighed once more.
    """

    def __init__(self, tx: Tx, store: TraceStore, prices: Prices, batch: Batch, again: Collection[bytes] = ()) -> None:
        self._tx, self._store, self._prices = tx, store, prices
        self.activities: dict[str, Activity] = defaultdict(Activity)
        self.reports: list[Report] = []
        self.resent: list[int] = []
        self._runs_of_archived: dict[bytes, str] = {}
        tx.lock(Lock.TRACES)
        new = self._admit(batch)
        self.warnings = identity.separate_tenants(tx, self._traces.values())
        changed = [one for trace in list(self._traces.values()) for one in self._place(trace)]
        arrived = [one for one in changed if id(one.node) in new]
        for one in archiving.already_counted(tx, [one for one in arrived if one.node.end < tx.now - archiving.LATE]):
            one.node.call_id = COUNTED
        self._cluster(changed, arrived)
        self._charge(changed + self._seen(again))
        store.save(tx, self._traces.values())

    def run_of(self, trace_id: bytes, span_id: bytes) -> str:
        trace = self._traces[trace_id]
        node = trace.nodes.get(span_id)
        return (node.run if node else self._runs_of_archived.get(trace_id + span_id)) or trace.hex

    def _admit(self, batch: Batch) -> set[int]:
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
        late = zip(batch.trace_ids, batch.nodes, strict=True)
        dropped = archiving.dropped(tx, [(key, node) for key, node in late if node.end < recent and key not in pasts])
        admitted: set[int] = set()
        for trace_id, positions in arrivals.items():
            past = pasts.get(trace_id)
            if (trace := traces.get(trace_id)) is None:
                trace = traces[trace_id] = Trace(trace_id, Head(tx.now, archived=past is not None))
            new: dict[bytes, Node] = {}
            origins: dict[int, int] = {}
            for position in positions:
                node = batch.nodes[position]
                if known := trace.nodes.get(node.id) or new.get(node.id):
                    self.resent.append(position)
                    self.activities.setdefault(known.run or trace.hex, Activity())
                    continue
                if (past or dropped) and self._was_archived(position, trace, node, past, id(node) in dropped):
                    continue
                if node.origin not in origins:
                    origins[node.origin] = trace.origin(batch.origins[node.origin])
                # The batch stays as it came, as the transaction may be run again.
                new[node.id] = replace(node, origin=origins[node.origin])
                if past:
                    past.hand_down(new[node.id])
            trace.add(list(new.values()))
            for node in past.repeating(trace) if past else ():
                self._cover(trace, node)
            admitted.update(map(id, new.values()))
        return admitted

    def _was_archived(self, position: int, trace: Trace, node: Node, past: Past | None, dropped: bool) -> bool:
        """A span of a trace that the archive has dropped may yet be new, so it is stored, though it is not charged."""
        context, key = past.find(node.id) if past else None, trace.id + node.id
        if context is None and not dropped:
            return False
        if context or key in self._runs_of_archived:
            self.resent.append(position)
        run = self._runs_of_archived[key] = (context.run if context else node.run) or trace.hex
        self.activities.setdefault(run, Activity())
        return True

    def _place(self, trace: Trace) -> list[Seen]:
        """Put each changed span in its run, and return those that may be calls."""
        nodes, head = trace.nodes, trace.head
        by_run: dict[str | None, list[Node]] = defaultdict(list)
        for node in list(trace.changed.values()):
            by_run[node.run].append(node)
            if node.container is not None and (node.sighting is not None or node.kind is _MODEL):
                self._cover(trace, nodes[node.container])
        for run, members in by_run.items():
            activity = self.activities[run or trace.hex]
            if (part := head.parts.get(run or "")) is None:
                part = head.parts[run or ""] = Part(members[0].start, members[0].end, members[0].origin)
            for node in members:
                parent = nodes.get(node.parent)
                self._describe(trace, part, node, parent)
                if node.marked:
                    part.marked = True
                    self._book(trace, node, parent, activity)
            self._summarise(trace, part, activity, named=run is not None)
        for run_id, enclosing in identity.newly_enclosed(trace) if by_run and len(head.parts) > 1 else ():
            self.activities[run_id or trace.hex].enclosing = enclosing
        return [Seen(trace, node, node.sighting) for node in trace.changed.values() if node.sighting is not None]

    @staticmethod
    def _cover(trace: Trace, node: Node) -> None:
        if not node.covered:
            node.covered = True
            trace.changed[node.id] = node

    @staticmethod
    def _describe(trace: Trace, part: Part, node: Node, parent: Node | None) -> None:
        if node.start < part.first_ns:
            part.first_ns = node.start
        if node.end > part.last_ns:
            part.last_ns = node.end
        if node.tags and len(part.tags) < MAX_TAGS:
            part.tags = node.tags | part.tags
        if node.error and node.agent:
            part.blame = max(part.blame or (0, ""), (node.start, node.agent))
        certain = not node.parent or (parent is not None and parent.run != node.run)
        if certain or (node.entry and parent is None):
            trace.head.rooted |= parent is None
            if parent is not None:
                part.above = parent.id
            if (ending := Ending(node.end, node.error, node.agent, certain)).beats(part.ending):
                part.ending, part.origin = ending, node.origin
                part.name = node.agent or node.name

    def _book(self, trace: Trace, node: Node, parent: Node | None, activity: Activity) -> None:
        """Count a span as evidence of its run, as a tool call and as an agent's time, undoing any earlier count."""
        is_tool = node.kind is _TOOL
        if is_tool and parent is not None and parent.kind is _TOOL and parent.name == node.name:
            is_tool = trace.head.origins[parent.origin].scope == trace.head.origins[node.origin].scope
        # Instrumentations nest several spans of one agent, and the outermost has its time.
        is_agent = node.kind is _AGENT and (parent is None or parent.agent != node.agent)
        booked = (node.run, node.agent, is_tool or is_agent)
        if booked != node.booked:
            if node.booked:
                self._enter(self.activities[node.booked[0] or trace.hex], node, node.booked, -1)
            self._enter(activity, node, booked, 1)
            if node.report and (node.booked or (0, 0))[:2] != booked[:2]:
                self.reports.append(_report(trace, node, node.report))
            node.booked = booked

    @staticmethod
    def _enter(activity: Activity, node: Node, booked: tuple[str | None, str | None, bool], sign: int) -> None:
        _, agent, counts = booked
        activity.evidence += sign
        if counts and node.kind is _TOOL:
            activity.tool_calls[agent] = activity.tool_calls.get(agent, 0) + sign
        elif counts and agent:
            activity.agent_ns[agent] = activity.agent_ns.get(agent, 0) + sign * (node.end - node.start)

    @staticmethod
    def _summarise(trace: Trace, part: Part, activity: Activity, *, named: bool) -> None:
        origin = trace.head.origins[part.origin]
        activity.trace_id, activity.named = activity.trace_id or trace.hex, named
        activity.name = activity.name or part.name
        activity.service, activity.version = activity.service or origin.service, activity.version or origin.version
        if origin.tags or part.tags:
            activity.tags = origin.tags | part.tags | activity.tags
        activity.first_ns = min(activity.first_ns or part.first_ns, part.first_ns)
        activity.last_ns = max(activity.last_ns, part.last_ns)
        if (ending := part.ending) and ending.beats(activity.ending):
            activity.ending = replace(ending, agent=part.blame[1]) if ending.error and part.blame else ending

    def _cluster(self, changed: list[Seen], new: list[Seen]) -> None:
        """Gather the spans that might be one call, and add those that this affects to `changed`."""
        for one in list(changed):
            trace, node = one.trace, one.node
            if node.enclosing is not None and node.kind <= _MODEL:
                (outer,) = self._seen([trace.id + node.enclosing])
                if not self._link(one, outer, 2 * _CLUSTER):
                    self._cover(trace, outer.node)
                    changed.append(outer)
        for one in new:
            if (response_id := one.sighting.response_id) and len(same := one.trace.responses[response_id]) > 1:
                for other in self._seen(one.trace.id + span_id for span_id in same[-_SAME_ID:]):
                    if merging.same_response(one, other):
                        self._link(one, other, 2 * _CLUSTER)
        if pairs := list(sighting_index.record_and_find(self._tx, new)) if new else []:
            self._load(key for _, key in pairs)
        for one, key in pairs:
            for other in self._seen([key]):
                if merging.same_response(one, other):
                    self._link(one, other, 2 * _CLUSTER)
                elif merging.look_alike(one, other) or merging.look_alike(other, one):
                    self._link(one, other, _CLUSTER)

    def _link(self, a: Seen, b: Seen, most: int) -> bool:
        if b.key in (a.node.cluster or (a.key,)):
            return True
        keys = sorted({*(a.node.cluster or (a.key,)), *(b.node.cluster or (b.key,))})
        if len(keys) > most:
            return False
        for one in self._seen(keys):
            one.node.cluster = keys
            one.trace.changed[one.node.id] = one.node
        return True

    def _load(self, keys: Iterable[bytes]) -> None:
        if missing := {key[:16] for key in keys} - self._traces.keys():
            self._traces.update(self._store.load(self._tx, missing))

    def _seen(self, keys: Iterable[bytes]) -> list[Seen]:
        """The sightings with these keys, but for those whose trace the ledger has forgotten."""
        self._load(keys := list(keys))
        traces = ((self._traces.get(key[:16]), key[16:]) for key in keys)
        nodes = ((trace, trace.nodes.get(span_id)) for trace, span_id in traces if trace)
        return [Seen(trace, node, node.sighting) for trace, node in nodes if node and node.sighting]

    def _charge(self, changed: list[Seen]) -> None:
        """Work out the calls among the changed sightings afresh, and charge the difference."""
        groups: list[Group] = []
        weighed: list[Seen] = []
        clusters = {one.node.cluster[0]: one.node.cluster for one in changed if one.node.cluster}
        for one in changed:
            if one.node.cluster is None:
                weighed.append(one)
                if not one.node.covered:
                    groups.append([one])
        for keys in clusters.values():
            weighed += (cluster := self._seen(keys))
            groups += merging.calls(cluster)
        known = guarded.find(self._tx, groups)
        charges: dict[int, Charge] = {}
        for position, group in enumerate(groups):
            home = group[0] if len(group) == 1 else merging.home(group)
            if position not in known:
                charges[id(home.node)] = self._price(home, group)
            elif (hold := known[position]) and home.node.agent and not hold.call.agent:
                self.activities[hold.call.run_id].agents_of_guarded[hold.call.id] = [
                    *home.node.outer_agents,
                    home.node.agent,
                ]
        for one in weighed:
            trace, node = one.trace, one.node
            before, after = node.charge, charges.get(id(node))
            if before != after:
                node.charge = after
                trace.changed[node.id] = node
                if before:
                    activity = self.activities[before.run or trace.hex]
                    activity.removed.append(_call(one, before))
                    activity.evidence -= 1
                if after:
                    activity = self.activities[after.run or trace.hex]
                    if activity.trace_id is None:
                        self._summarise(trace, trace.head.parts[after.run or ""], activity, named=after.run is not None)
                    activity.added.append(_call(one, after))
                    activity.evidence += 1

    def _price(self, home: Seen, group: Group) -> Charge:
        node, sighting = home.node, home.sighting if len(group) == 1 else merging.merge(group)
        merged = None if sighting is home.sighting or sighting == home.sighting else sighting
        if sighting.usage is None:
            return Charge(node.run, node.agent, None, False, merged, node.outer_agents)
        rates = self._prices.rates(
            sighting.provider, sighting.model, sighting.requested_model, node.start, sighting.service_tier
        )
        return Charge(node.run, node.agent, rates.cost(sighting.usage), rates.unpriced, merged, node.outer_agents)


def _call(one: Seen, charge: Charge) -> Call:
    trace, node, sighting = one.trace, one.node, charge.merged or one.sighting
    origin, usage, span_id = trace.head.origins[node.origin], sighting.usage or _UNREPORTED, node.id.hex()
    return Call(
        trace.hex + span_id,
        trace.head.received_ns,
        False,
        charge.run or trace.hex,
        trace.hex,
        span_id,
        charge.agent,
        origin.service,
        origin.version,
        sighting.model,
        sighting.provider,
        sighting.response_id,
        node.start,
        node.end,
        usage.input,
        usage.output,
        usage.cache_read,
        usage.cache_write,
        usage.reasoning,
        charge.nano_usd,
        charge.unpriced,
        outer_agents=list(charge.outer_agents) if charge.outer_agents else None,
    )


def _report(trace: Trace, node: Node, attributes: dict[str, str]) -> Report:
    origin = trace.head.origins[node.origin]
    return Report(
        trace_id=trace.hex,
        span_id=node.id.hex(),
        name=node.name or "",
        run_id=node.run or trace.hex,
        agent=node.agent,
        service=origin.service,
        version=origin.version,
        started_ns=node.start,
        ended_ns=node.end,
        error=node.error,
        attributes=attributes,
    )
