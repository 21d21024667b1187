"""Every span is stored whole."""

import base64
import json
import random
import struct
from datetime import UTC, datetime

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from killcord.collector.otlp.decoding import LenientRequest
from tests import otlp
from tests.exporters.history.harness import History, on

pytestmark = on("sqlite")

TEXTS = [
    b"",
    b"plain",
    b'"',
    b"\\",
    b'\\"\\n',
    b"a\0b",
    b"\xff\xfe",
    b"\xed\xa0\x80",
    "é🙂".encode(),
    bytes(range(128)),
]
DOUBLES = [0.0, -0.0, 25.0, 0.1, 1e21, 1e-7, -1.5e300, float("inf"), float("-inf"), float("nan")]


def text(data):
    return data.decode(errors="replace")


def plain(value):
    kind = value.WhichOneof("value")
    held = kind and getattr(value, kind)
    match kind:
        case "string_value":
            return text(held)
        case "bytes_value":
            return {"base64": base64.b64encode(held).decode()}
        case "array_value":
            return [plain(item) for item in held.values]
        case "kvlist_value":
            return attributes(held.values)
    return held


def attributes(pairs):
    return {text(pair.key): plain(pair.value) for pair in pairs}


def sent(request):
    """What should be stored, found with protobuf's own reader. Comparing it as JSON tells 25 from 25.0."""
    return {
        span.span_id.hex(): json.dumps(
            [
                [span.trace_id.hex(), span.parent_span_id.hex() or None, text(span.name)],
                [span.start_time_unix_nano, span.end_time_unix_nano, text(span.status.message) or None],
                [text(scope.scope.name) or None, span.flags, span.dropped_attributes_count],
                [attributes(span.attributes), attributes(resource.resource.attributes)],
                attributes(scope.scope.attributes),
                [[text(event.name), event.time_unix_nano, attributes(event.attributes)] for event in span.events],
                [[link.trace_id.hex(), link.span_id.hex(), attributes(link.attributes)] for link in span.links],
            ]
        )
        for resource in LenientRequest.FromString(request).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }


def stored(history):
    assert history.column("SELECT bool_and(json_valid(attributes)) FROM spans") == [True]
    relation = history.connection.sql("FROM spans")
    rows = [dict(zip(relation.columns, row, strict=True)) for row in relation.fetchall()]
    assert len(rows) == len({row["span_id"] for row in rows})
    return {
        row["span_id"]: json.dumps(
            [
                [row["trace_id"], row["parent_span_id"], row["name"]],
                [row["started_ns"], row["ended_ns"], row["status_message"]],
                [row["scope"], row["flags"], row["dropped_attributes"]],
                [json.loads(row["attributes"]), json.loads(row["resource"])],
                json.loads(row["scope_details"])["attributes"],
                [[event["name"], event["time_ns"], json.loads(event["attributes"])] for event in row["events"]],
                [[link["trace_id"], link["span_id"], json.loads(link["attributes"])] for link in row["links"]],
            ]
        )
        for row in rows
    }


def fill(value, rng, depth):
    match rng.randrange(8 if depth < 3 else 6):
        case 0:
            value.bool_value = rng.random() < 0.5
        case 1:
            value.int_value = rng.choice([0, -1, 2**63 - 1, -(2**63), rng.getrandbits(40)])
        case 2:
            value.double_value = rng.choice([*DOUBLES, struct.unpack("d", rng.randbytes(8))[0]])
        case 3:
            value.bytes_value = rng.choice(TEXTS)
        case 4:
            value.string_value = b"".join(rng.choices(TEXTS, k=rng.randrange(3)))
        case 6:
            value.array_value.SetInParent()
            for _ in range(rng.randrange(3)):
                fill(value.array_value.values.add(), rng, depth + 1)
        case 7:
            value.kvlist_value.SetInParent()
            add_pairs(value.kvlist_value.values, rng, depth + 1)


def add_pairs(pairs, rng, depth=0):
    for _ in range(rng.choice([0, 0, 1, 5])):
        fill(pairs.add(key=rng.choice(TEXTS)).value, rng, depth)


def random_request(rng):
    """Anything optional is sometimes absent: the resource, the scope, the status, a value."""
    request = LenientRequest()
    for _ in range(rng.randrange(3)):
        resource = request.resource_spans.add()
        add_pairs(resource.resource.attributes, rng)
        for _ in range(rng.randrange(3)):
            scope = resource.scope_spans.add()
            if rng.random() < 0.5:
                scope.scope.name = rng.choice(TEXTS)
                add_pairs(scope.scope.attributes, rng)
            for _ in range(rng.randrange(4)):
                span = scope.spans.add(trace_id=rng.randbytes(16), span_id=rng.randbytes(8), name=rng.choice(TEXTS))
                span.parent_span_id = rng.randbytes(rng.choice([0, 8]))
                span.start_time_unix_nano, span.end_time_unix_nano = rng.choices([0, otlp.NOW, 2**63, 2**64 - 1], k=2)
                span.flags, span.dropped_attributes_count = rng.getrandbits(32), rng.getrandbits(32)
                if rng.random() < 0.5:
                    span.status.message = rng.choice(TEXTS)
                add_pairs(span.attributes, rng)
                for _ in range(rng.choice([0, 0, 2])):
                    event = span.events.add(name=rng.choice(TEXTS), time_unix_nano=rng.getrandbits(64))
                    add_pairs(event.attributes, rng)
                    add_pairs(span.links.add(trace_id=rng.randbytes(16), span_id=rng.randbytes(8)).attributes, rng)
    return request.SerializeToString()


@pytest.mark.parametrize("seed", range(4))
def test_any_span_comes_back_as_it_was_sent_before_and_after_compaction(history, seed):
    rng, expected = random.Random(seed), {}
    for _ in range(25):
        for _ in range(rng.choice([1, 1, 6])):
            request = random_request(rng) + random_request(rng)
            spans = list(sent(request).items())
            skip = [place for place in range(len(spans)) if rng.random() < 0.1]
            expected |= {key: value for place, (key, value) in enumerate(spans) if place not in skip}
            history.send(request, skip)
        history.writer.flush()
    assert stored(history) == expected
    history.compact()
    assert len(history.files("spans")) == 1
    assert stored(history) == expected
    assert history.metric("set_aside_total", what="batch") == 0


def test_every_capture_comes_back_as_it_was_sent(history):
    requests = [request for folder in otlp.CAPTURES for request in otlp.capture(folder)[0]]
    history.store(*requests)
    assert stored(history) == sent(b"".join(requests))


def test_long_values_are_escaped_whole(history):
    prompts = ['say "hi"\n\\' * 150_000, "x" * (2**19 - 1) + '"', "", '"']
    request = otlp.request(*(otlp.span({"prompt": prompt}) for prompt in prompts))
    history.store(request)
    assert stored(history) == sent(request)


def test_the_view_gives_names_times_and_attributes_plainly(history):
    span = otlp.chat(more={"killcord.run.id": "own"}, start=1, end=3.5, error="no")
    span.kind = 3
    odd = otlp.span(parent=span)
    odd.kind, odd.status.code, odd.start_time_unix_nano, odd.end_time_unix_nano = -7, 9, 2**64 - 1, 0
    history.store(otlp.request(span, odd, resource={"service.version": 2, "killcord.run.id": "inherited"}))
    assert history.rows(
        "SELECT run_id, kind, status, service, version, round(seconds, 1), year(started_at), year(ended_at), "
        "attributes ->> 'gen_ai.request.model', (attributes ->> 'gen_ai.usage.input_tokens')::INT "
        "FROM spans ORDER BY started_at"
    ) == [
        ("own", "client", "error", "shop", "2", 2.5, 2027, 2027, "gpt-4o", 100),
        ("inherited", "-7", "9", "shop", "2", -18446744073.7, 2554, 1970, None, None),
    ]
    assert history.column("SELECT DISTINCT received_at FROM spans") == [datetime(2027, 1, 1, tzinfo=UTC)]


def test_the_rest_of_a_resource_and_a_scope_is_kept(history):
    request = ExportTraceServiceRequest.FromString(otlp.request(otlp.span()))
    resource = request.resource_spans[0]
    resource.schema_url, resource.resource.dropped_attributes_count = "schema/1", 3
    resource.resource.entity_refs.add(type="service", id_keys=["service.name", 'a"b'])
    resource.scope_spans[0].schema_url, resource.scope_spans[0].scope.version = "schema/2", "0.9"
    history.store(request.SerializeToString())
    [(of_resource, of_scope, version)] = history.rows(
        "SELECT resource_details, scope_details, scope_version FROM spans"
    )
    entity = {"schema_url": "", "type": "service", "id_keys": ["service.name", 'a"b'], "description_keys": []}
    assert json.loads(of_resource) == {"entity_refs": [entity], "dropped_attributes": 3, "schema_url": "schema/1"}
    assert (json.loads(of_scope)["schema_url"], version) == ("schema/2", "0.9")


def test_a_long_resource_is_stored_once_however_many_spans_share_it(history):
    for seed in range(3):
        resource = {"blob": random.Random(seed).randbytes(2**20).hex()}
        history.store(otlp.request(*(otlp.span() for _ in range(500)), resource=resource))
    history.compact()
    [file] = history.files("spans")
    assert file.stat().st_size < 4 * 2**20
    assert history.column("SELECT count(*) FROM spans") == [1500]


def test_only_stored_spans_are_forwarded(db, tmp_path):
    forwarded = []
    history = History(db, tmp_path / "data", forward=forwarded.extend)
    first, resent, last = otlp.span(), otlp.span(), otlp.span()
    history.send(otlp.request(first, resent) + otlp.request(resent, last), [1, 2])
    history.send(otlp.request(resent), [0])
    history.store(whole := otlp.request(otlp.span()))
    assert [sent(request) for request in forwarded] == [sent(otlp.request(first, last)), sent(whole)]
