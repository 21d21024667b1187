"""Spooled OTLP requests as history's table of spans, with nothing left out."""

from collections.abc import Sequence

import numpy as np
import ptars
import pyarrow as pa
import pyarrow.compute as pc

from killcord.collector.otlp import decoding, json_columns
from killcord.collector.otlp.json_columns import AttributeColumn, constant, join, objects, offsets, relist, strings
from killcord.storage.queues.batches import chunks
from killcord.storage.queues.spool import Spooled
from killcord.storage.tables import columns as types, span_schema
from killcord.storage.tables.span_schema import CELERY_ACTION, CELERY_ID, TEMPORAL_EXECUTION, TEMPORAL_ID

SPANS = types.arrow_schema(span_schema.SPANS)
EVENT, LINK, JSON, TIME = span_schema.EVENT.arrow, span_schema.LINK.arrow, types.JSON.arrow, types.TIME.arrow

_DECODE_BYTES = 2**18
"""How much is decoded in one call, which keeps every other thread waiting."""

_handler = ptars.HandlerPool([decoding.SHALLOW.file]).get_for_message(decoding.SHALLOW)
_HEX = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)
_NO_PARENT = pa.array(["", "0" * 16], pa.string())


def span_table(items: Sequence[Spooled]) -> pa.Table:
    """One row per span of these requests, except the skipped ones."""
    resources, request_of = _decode(items)
    scopes, resource_of = _flatten(resources.field("scope_spans"))
    spans, scope_of = _flatten(scopes.field("spans"))
    if any(item.skip for item in items):
        keep = np.ones(len(spans), bool)
        firsts = np.searchsorted(request_of[resource_of[scope_of]], np.arange(len(items)))
        for first, item in zip(firsts, items, strict=True):
            keep[first + np.array(item.skip, np.int64)] = False
        spans, scope_of = spans.filter(keep), scope_of[keep]
    resource_of = resource_of[scope_of]

    resource = resources.field("resource")
    attributes, resource_attributes = (AttributeColumn(part.field("attributes")) for part in (spans, resource))
    scope = scopes.field("scope")
    scope_attributes = objects(AttributeColumn(scope.field("attributes")))
    received = np.array([item.received_ns for item in items], np.uint64)
    parent = _hex(spans.field("parent_span_id"))
    columns = {
        "trace_id": _hex(spans.field("trace_id")),
        "span_id": _hex(spans.field("span_id")),
        "parent_span_id": pc.if_else(pc.is_in(parent, _NO_PARENT), constant(None), parent),
        "run_id": _run_ids(attributes, resource_attributes, resource_of),
        "name": json_columns.as_text(spans.field("name")),
        "kind": spans.field("kind"),
        "service": _shared(_attribute(resource_attributes, b"service.name"), resource_of),
        "version": _shared(_attribute(resource_attributes, b"service.version"), resource_of),
        "started_at": _time(spans.field("start_time_unix_nano").to_numpy()),
        "started_ns": spans.field("start_time_unix_nano"),
        "ended_ns": spans.field("end_time_unix_nano"),
        "status": spans.field("status").field("code"),
        "status_message": _optional(spans.field("status").field("message")),
        "attributes": _json(attributes),
        "events": _events(spans.field("events")),
        "links": _links(spans.field("links")),
        "resource": _shared(objects(resource_attributes), resource_of),
        "resource_details": _shared(_details(resources, resource, "entity_refs", _entities(resource)), resource_of),
        "scope": _shared(_optional(scope.field("name")), scope_of),
        "scope_version": _shared(_optional(scope.field("version")), scope_of),
        "scope_details": _shared(_details(scopes, scope, "attributes", scope_attributes), scope_of),
        "trace_state": _optional(spans.field("trace_state")),
        "flags": spans.field("flags"),
        "dropped_attributes": spans.field("dropped_attributes_count"),
        "dropped_events": spans.field("dropped_events_count"),
        "dropped_links": spans.field("dropped_links_count"),
        "received_at": _time(received[request_of[resource_of]]),
    }
    return pa.table(columns, schema=SPANS)


def _decode(items: Sequence[Spooled]) -> tuple[pa.StructArray, np.ndarray]:
    """The `resource_spans` of all the requests, and the request that each came from."""
    decoded = list(map(to_arrow, chunks((item.request for item in items), len, _DECODE_BYTES)))
    pieces, counts = (
        [lists.flatten() for lists in decoded],
        np.concatenate([np.diff(offsets(lists)) for lists in decoded]),
    )
    return pa.concat_arrays(pieces), np.repeat(np.arange(len(items)), counts)


def _flatten(lists: pa.ListArray) -> tuple[pa.Array, np.ndarray]:
    """The elements, and the row that each came from."""
    return lists.flatten(), np.repeat(np.arange(len(lists)), np.diff(offsets(lists)))


def _hex(ids: pa.Array) -> pa.Array:
    digits = _HEX.take(np.frombuffer(ids.buffers()[2] or b"", np.uint8))
    return pa.StringArray.from_buffers(len(ids), pa.py_buffer(offsets(ids) * 2), pa.py_buffer(digits))


def _time(nanoseconds: np.ndarray) -> pa.Array:
    return pa.array((nanoseconds // 1000).astype(np.int64), TIME)


def _optional(column: pa.Array) -> pa.Array:
    """Text, null where it is empty."""
    text = json_columns.as_text(column)
    present = np.packbits(np.diff(offsets(text)) > 0, bitorder="little")
    return pa.StringArray.from_buffers(len(text), pa.py_buffer(offsets(text)), text.buffers()[2], pa.py_buffer(present))


def _json(attributes: AttributeColumn) -> pa.Array:
    return pa.ExtensionArray.from_storage(JSON, objects(attributes))


def _shared(values: pa.Array, owner_of: np.ndarray) -> pa.Array:
    return values.dictionary_encode().take(owner_of)


def _attribute(attributes: AttributeColumn, key: bytes) -> pa.Array:
    """One attribute of each row as text, if it is a string or an integer."""
    number = attributes.keys.dictionary.index(pa.scalar(key, pa.binary())).as_py() if len(attributes.places) else -1
    if number < 0:
        return pa.nulls(attributes.rows, pa.string())
    has_key = attributes.keys.indices.to_numpy() == number
    values, found = attributes.values.filter(has_key), np.flatnonzero(has_key[attributes.places])
    texts = pc.coalesce(_optional(values.field("string_value")), values.field("int_value").cast(pa.string()))
    places = np.full(attributes.rows, -1)
    places[np.searchsorted(attributes.bounds, found, "right") - 1] = np.cumsum(has_key)[attributes.places[found]] - 1
    return texts.take(pa.array(places, mask=places < 0))


def _run_ids(attributes: AttributeColumn, resource_attributes: AttributeColumn, resource_of: np.ndarray) -> pa.Array:
    own, inherited = _attribute(attributes, b"killcord.run.id"), _attribute(resource_attributes, b"killcord.run.id")
    if (jobs := _job_ids(attributes)) is not None:
        own = pc.coalesce(own, pc.if_else(inherited.is_null().take(resource_of), jobs, constant(None)))
    places = np.where(own.is_valid().to_numpy(zero_copy_only=False), np.arange(len(own)), len(own) + resource_of)
    return _shared(pa.concat_arrays([own, inherited]), places)


def _job_ids(attributes: AttributeColumn) -> pa.Array | None:
    """The task or workflow of each span that a worker of Celery or Temporal made. None if there is no such span."""
    action, execution = (
        _attribute(attributes, CELERY_ACTION.encode()),
        _attribute(attributes, TEMPORAL_EXECUTION.encode()),
    )
    if action.null_count == execution.null_count == attributes.rows:
        return None
    task = pc.if_else(pc.equal(action, constant("run")), _attribute(attributes, CELERY_ID.encode()), constant(None))
    workflow = pc.if_else(execution.is_valid(), _attribute(attributes, TEMPORAL_ID.encode()), constant(None))
    return pc.coalesce(task, workflow)


def _details(holders: pa.StructArray, parts: pa.StructArray, name: str, value: pa.Array) -> pa.Array:
    """What little else OTLP says of each resource or scope, as a JSON object."""
    dropped = parts.field("dropped_attributes_count").cast(pa.string())
    url = strings(holders.field("schema_url"))
    return join(f'{{"{name}":', value, ',"dropped_attributes":', dropped, ',"schema_url":', url, "}")


def _entities(resources: pa.StructArray) -> pa.Array | str:
    def array(lists: pa.ListArray, elements: pa.Array) -> pa.Array:
        return join("[", pc.binary_join(relist(lists, elements), constant(",")), "]")

    # Releases of opentelemetry-proto before 1.34 do not have the field.
    if "entity_refs" not in resources.type.names:
        return "[]"
    lists = resources.field("entity_refs")
    if not len(entities := lists.flatten()):
        return "[]"
    members = [
        join(f'"{name}":', array(column, strings(column.flatten())) if name.endswith("keys") else strings(column))
        for name, column in zip(entities.type.names, entities.flatten(), strict=True)
    ]
    return array(lists, join("{", pc.binary_join_element_wise(*members, constant(",")), "}"))


def _events(lists: pa.ListArray) -> pa.Array:
    events = lists.flatten()
    if not len(events):
        return relist(lists, pa.nulls(0, EVENT))
    time = events.field("time_unix_nano")
    columns = [json_columns.as_text(events.field("name")), _time(time.to_numpy()), time, *_attributed(events)]
    return relist(lists, pa.StructArray.from_arrays(columns, fields=list(EVENT)))


def _links(lists: pa.ListArray) -> pa.Array:
    links = lists.flatten()
    if not len(links):
        return relist(lists, pa.nulls(0, LINK))
    ids = [_hex(links.field("trace_id")), _hex(links.field("span_id"))]
    columns = [*ids, _optional(links.field("trace_state")), links.field("flags"), *_attributed(links)]
    return relist(lists, pa.StructArray.from_arrays(columns, fields=list(LINK)))


def _attributed(parts: pa.StructArray) -> list[pa.Array]:
    return [_json(AttributeColumn(parts.field("attributes"))), parts.field("dropped_attributes_count")]


def to_arrow(requests: list[bytes]) -> pa.ListArray:
    """The `resource_spans` of each checked request, one row per request. Every string and attribute is binary."""
    return _handler.list_to_record_batch(requests).column("resource_spans")
