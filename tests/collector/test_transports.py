"""One suite for OTLP over HTTP and gRPC, against a real sidecar."""

import gzip
import json
import time
import zlib
from functools import partial

import grpc
import pytest
import requests
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import killcord
from killcord.testing import Sidecar
from tests import otlp
from tests.otlp import CAPTURES, capture, request, run_id
from tests.support import eventually

POLICY = "budgets: [{name: short, per: run, match: {service: limited}, limits: {steps: 2}}]"
PROTOBUF = {"Content-Type": "application/x-protobuf"}
LIMITED = {"service.name": "limited"}
chat = partial(otlp.chat, base=time.time_ns())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Sidecar(tmp_path_factory.mktemp("otlp") / "data", policy=POLICY) as running:
        yield running


class Refused(Exception):
    pass


def over_http(server, body, compressed=False):
    headers = PROTOBUF | ({"Content-Encoding": "gzip"} if compressed else {})
    reply = requests.post(f"{server.url}/v1/traces", gzip.compress(body, 1) if compressed else body, headers=headers)
    if not reply.ok:
        raise Refused(reply.status_code, Status.FromString(reply.content).message)
    return ExportTraceServiceResponse.FromString(reply.content), reply.headers


def over_grpc(server, body, compressed=False):
    with grpc.insecure_channel(server.grpc, compression=grpc.Compression.Gzip if compressed else None) as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        try:
            reply, call = export.with_call(body)
        except grpc.RpcError as error:
            raise Refused(
                {"INVALID_ARGUMENT": 400, "RESOURCE_EXHAUSTED": 413}[error.code().name], error.details()
            ) from None
        return ExportTraceServiceResponse.FromString(reply), dict(call.initial_metadata())


@pytest.fixture(params=[over_http, over_grpc], ids=["http", "grpc"])
def send(request, server):
    return partial(request.param, server)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_request_is_counted_by_the_time_it_is_answered(server, send, compressed):
    response, headers = send(request(call := chat()), compressed)
    assert not response.HasField("partial_success") and "killcord-kill" not in headers
    assert server.status(run_id(call)).used.tokens == 110


def test_an_empty_request_succeeds(send):
    assert not send(b"")[0].HasField("partial_success")


def test_invalid_spans_are_a_partial_success(server, send):
    response, _ = send(request(good := chat(), chat(trace=b"short")))
    assert response.partial_success.rejected_spans == 1
    assert "trace id must be 16 bytes" in response.partial_success.error_message
    assert server.status(run_id(good)).used.steps == 1


def test_a_kill_is_a_warning_and_a_header(send):
    root = chat()
    response, headers = send(request(*(chat(trace=root.trace_id) for _ in range(3)), resource=LIMITED))
    assert response.partial_success.rejected_spans == 0
    assert f"kill run {run_id(root)} (step_budget_exceeded)" in response.partial_success.error_message
    assert headers["killcord-kill"] == f"{run_id(root)}=step_budget_exceeded"


def test_what_cannot_be_decoded_is_refused_for_good(send):
    with pytest.raises(Refused, match=r"400.*not an OTLP trace request"):
        send(b"\x0a\xff\xff\x03junk")


def test_a_compression_bomb_is_refused(send):
    with pytest.raises(Refused, match="413"):
        send(bytes(65 << 20), True)


def test_a_request_of_many_spans_and_long_prompts_is_stored_whole(server, send):
    first = chat(more={"gen_ai.input.messages": "x" * (5 << 20)})
    send(request(first, *(chat(trace=first.trace_id) for _ in range(700))) + request(chat(1, trace=first.trace_id)))
    assert server.status(run_id(first)).used.steps == 702
    stored = f"SELECT count(*), count(DISTINCT span_id) FROM spans WHERE trace_id = '{run_id(first)}'"
    eventually(lambda: killcord.connect(server.data).sql(stored).fetchall() == [(702, 702)])


def json_span(**fields):
    one = chat()
    attributes = [{"key": "gen_ai.usage.input_tokens", "value": {"intValue": "25"}}]
    return {"traceId": run_id(one).upper(), "spanId": one.span_id.hex(), "attributes": attributes, **fields}


def post_json(server, *spans, **options):
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}], "newField": 1}]}).encode()
    encode, headers = options.get("encode", bytes), {"Content-Type": "application/json; charset=utf-8"}
    return requests.post(f"{server.url}/v1/traces", encode(body), headers=headers | options.get("headers", {}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"encode": lambda body: iter([body[:9], body[9:]])},
        {"encode": zlib.compress, "headers": {"Content-Encoding": "deflate"}},
    ],
    ids=["plain", "chunked", "deflate"],
)
def test_json_is_answered_in_json(server, options):
    one = json_span(name="a\0\ud800", kind="SPAN_KIND_CLIENT", endTimeUnixNano=2**70, status=None)
    reply = post_json(server, one, **options)
    assert (reply.status_code, reply.headers["Content-Type"], reply.json()) == (200, "application/json", {})
    assert server.status(one["traceId"].lower()).used.tokens == 25


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"traceId": "W47/95gDgQPSabYzgT/GDA=="}, "traceId is not hex"),
        ({"startTimeUnixNano": "noon"}, "startTimeUnixNano"),
    ],
)
def test_one_unreadable_json_span_costs_only_itself(server, fields, why):
    partial_success = post_json(server, good := json_span(), json_span(**fields)).json()["partialSuccess"]
    assert partial_success["rejectedSpans"] == "1" and why in partial_success["errorMessage"]
    assert server.status(good["traceId"].lower()).used.steps == 1


@pytest.mark.parametrize(
    ("headers", "body", "status", "why"),
    [
        ({"Content-Type": "text/plain"}, b"{}", 415, "Content-Type"),
        ({"Content-Encoding": "br"}, b"{}", 415, "Content-Encoding"),
        ({"Content-Encoding": "gzip"}, gzip.compress(b"{}", mtime=0)[:-9], 400, "not valid gzip"),
        ({}, b"{", 400, "not OTLP JSON"),
        ({}, b"[]", 400, "is not an object"),
        ({}, b'{"resourceSpans": {}}', 400, "resourceSpans is not an array"),
        ({}, b"[" * 100_000, 400, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_http_request_is_told_why(server, headers, body, status, why):
    reply = requests.post(f"{server.url}/v1/traces", body, headers={"Content-Type": "application/json"} | headers)
    assert reply.status_code == status and why in reply.json()["message"]


@pytest.mark.slow
def test_the_captures_reach_duckdb_with_their_true_totals(tmp_path):
    captures = [capture(folder) for folder in CAPTURES]
    known = [(sent, true) for sent, true in captures if not {"llm_calls", "input_tokens"} & {*true["not_in_telemetry"]}]
    with Sidecar(tmp_path / "data") as server:
        for body in [body for sent, _ in known for body in sent] * 2:
            over_http(server, body)
    history = killcord.connect(server.data)
    assert history.execute("SELECT count(*), sum(input_tokens) FROM calls").fetchone() == tuple(
        sum(true[total] for _, true in known) for total in ("llm_calls", "input_tokens")
    )
    assert history.execute("SELECT count(*) FROM spans").fetchone() == (
        sum(len(otlp.single_spans(sent)) for sent, _ in known),
    )


@pytest.mark.parametrize("transport", ["http", "grpc"])
@pytest.mark.slow
def test_a_stock_exporter_gets_a_run_killed_and_the_kill_outlives_a_crash(server, transport):
    exporter = (
        HttpExporter(f"{server.url}/v1/traces") if transport == "http" else GrpcExporter(server.grpc, insecure=True)
    )
    provider = TracerProvider(resource=Resource(LIMITED))
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("app")
    with tracer.start_as_current_span("job") as root:
        url = f"{server.url}/v1/runs/{root.get_span_context().trace_id:032x}"
        decisions = []
        for _ in range(3):
            tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat", **otlp.usage()}).end()
            decisions.append(requests.get(url).json()["decision"])
    provider.shutdown()
    assert decisions == ["continue", "continue", "kill"]
    before = requests.get(url).json()
    server.restart()
    assert requests.get(url).json() == before
    assert (before["reason"], before["used"]["steps"], before["used"]["tokens"]) == ("step_budget_exceeded", 3, 330)
