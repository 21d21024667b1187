import gzip
import json
import os
import pty
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from killcord.collector.otlp import file_formats
from killcord.sidecar.cli.importing import job
from killcord.storage.database import DAY
from killcord.testing import Sidecar
from tests import otlp
from tests.sidecar.commands.stores import as_json, killcord, lines, query, recording
from tests.support import FakeClock

TOTALS = "SELECT (SELECT count(*) FROM spans), count(*), sum(tokens) FROM calls"


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def frames(contents):
    return b"".join(len(content).to_bytes(4) + content for content in contents)


def runs(count=3):
    """A request for each run, with two spans and 110 tokens."""
    roots = [otlp.agent("writer") for _ in range(count)]
    return [otlp.request(root, otlp.chat(parent=root)) for root in roots]


def protobuf_json(requests, **options):
    return MessageToDict(ExportTraceServiceRequest.FromString(b"".join(requests)), **options)


LAYOUTS = {
    "protobuf": b"".join,
    "one JSON document": lambda requests: as_json(b"".join(requests), indent=2),
    "JSON documents in a row": lambda requests: b"".join(as_json(request, indent=1) for request in requests),
    "a JSON array": lambda requests: b"[" + b",".join(map(as_json, requests)) + b"]",
    "JSON lines": lines,
    "JSON lines from PowerShell": lambda requests: lines(requests).decode().replace("\n", "\r\n\r\n").encode("utf-16"),
    "JSON lines with a byte order mark": lambda requests: b"\xef\xbb\xbf" + lines(requests),
    "base64 ids": lambda requests: json.dumps(protobuf_json(requests)).encode(),
    "base64 ids under protobuf's names": lambda requests: json.dumps(
        protobuf_json(requests, preserving_proto_field_name=True)
    ).encode(),
    "the API of Tempo": lambda requests: json.dumps({"trace": protobuf_json(requests)}).encode(),
    "protobuf frames": frames,
    "zstd frames of protobuf": lambda requests: frames(map(zstd, requests)),
    "zstd frames of JSON": lambda requests: frames(zstd(as_json(request)) for request in requests),
    "gzip members": lambda requests: b"".join(gzip.compress(lines([request])) for request in requests),
    "gzip of protobuf": lambda requests: gzip.compress(b"".join(requests)),
    "zstd of JSON lines": lambda requests: b"".join(zstd(lines([request])) for request in requests),
    "zstd of frames": lambda requests: zstd(frames(requests)),
}


def test_every_layout_is_read_whatever_the_name(data):
    Path("in/.git").mkdir(parents=True)
    Path("in/.git/config").write_text("not telemetry")
    for name, layout in LAYOUTS.items():
        Path("in", f"{name}.txt").write_bytes(layout(runs()))
    files = killcord("import", "in", "--format", "json").json
    assert {Path(file["file"]).stem: file["spans"] for file in files} == dict.fromkeys(LAYOUTS, 6)
    assert query(data, TOTALS) == [(6 * len(LAYOUTS), 3 * len(LAYOUTS), 330 * len(LAYOUTS))]


@pytest.mark.parametrize("name", ["import-base64-ids", "import-tempo-batches"])
def test_another_programs_export_is_counted_once(data, name):
    for _ in range(2):
        assert killcord("import", str(otlp.USAGE_CASES / f"{name}.json")).status == 0
    assert query(data, TOTALS) == [(1, 1, 620)]


def test_protobuf_that_starts_like_json_is_protobuf(data):
    sized = (otlp.request(otlp.span(name="x" * length)) for length in range(100))
    Path("a").write_bytes(next(request for request in sized if request.startswith(b"\n{")))
    assert killcord("import", "a").out.startswith("Imported 1 span ")


def test_the_captures_give_their_true_totals(data):
    done = killcord("import", *(file for folder in otlp.CAPTURES for file in sorted(folder.glob("0*"))))
    with recording(data.with_name("sent")) as sidecar:
        for folder in otlp.CAPTURES:
            sidecar.send(b"".join(otlp.capture(folder)[0]))
    assert (done.status, query(data, TOTALS)) == (0, query(data.with_name("sent"), TOTALS))


def test_importing_again_changes_nothing_even_when_the_ledger_has_forgotten(data):
    requests = runs(4)
    Path("a.pb").write_bytes(b"".join(requests[:3]))
    Path("b.jsonl").write_bytes(lines(requests))
    killcord("import", "a.pb")
    with recording(data, FakeClock(otlp.NOW + 3650 * DAY)) as later:
        later.expire()
        assert later.sidecar.db.read(lambda tx: tx.rows("SELECT id FROM traces")) == []
    [file] = killcord("import", "b.jsonl", "--format", "json").json
    assert (file["spans"], file["already_stored"], query(data, TOTALS)) == (2, 6, [(8, 4, 440)])


@pytest.mark.parametrize("layout", ["protobuf", "one JSON document", "JSON lines"])
def test_a_file_larger_than_every_buffer_loses_nothing(data, monkeypatch, layout):
    monkeypatch.setattr(file_formats, "_READ_BYTES", 100)
    monkeypatch.setattr(job, "BATCH_BYTES", 50_000)
    monkeypatch.setattr(job, "REQUEST_BYTES", 5000)
    root = otlp.agent("writer")
    calls = [otlp.chat(more={"note": "é" * n}, parent=root, start=n, end=n + 1) for n in range(300)]
    Path("a").write_bytes(LAYOUTS[layout]([otlp.request(*calls, root), *runs(100)]))
    assert (killcord("import", "a").status, query(data, TOTALS)) == (0, [(501, 400, 44_000)])


def broken_files():
    a, b, c = map(as_json, runs())
    first, second, _ = runs()
    no_id = otlp.chat()
    no_id.span_id = b""
    bad_ids = b.replace(b'"traceId": "', b'"traceId": "x')
    return [
        (a + b"\n" + b[:50] + b"\n" + c, 4, "line 2, column 51: is cut short"),
        (a + b"\n" + b[:-3], 2, r"line 2, column \d+: is cut short"),
        (a + b'\n{"spans": []}\n' + c, 4, "line 2: is not OTLP: it has no resourceSpans"),
        (a + b'\n{"resourceSpans": 7}', 2, "line 2: is not OTLP JSON: resourceSpans is not an array"),
        (a + b"\n" + bad_ids + b"\n" + c, 4, "line 2: 2 spans were refused: traceId is not hex"),
        (first + second[:-5], 2, f"byte {len(first)}: is cut short"),
        (first + otlp.request(no_id), 2, f"byte {len(first)}: 1 span was refused: a span id must be 8 bytes"),
        (frames([first, second])[:-5], 2, f"byte {len(first) + 4}: is cut short"),
        (frames([zstd(first)[:-9], second]), 2, "byte 0: is damaged or cut short"),
        (gzip.compress(a + b"\n" + b + b"\n")[:-8], 4, "after line 2: is damaged or cut short"),
        (a + b"\n" + b.replace(b"writer", b"\xe9crivain") + b"\n" + c, 4, "line 2: is not UTF-8"),
        (b"trace_id,name\n1,chat\n", 0, "line 1, column 1: is not OTLP, as JSON or as protobuf: it starts 'trace_id"),
        (b"[" * 100_000, 0, "line 1: is nested too deeply"),
        (b"PK\x03\x04" + bytes(40), 0, "is an archive"),
    ]


def test_a_fault_is_named_with_its_place_and_the_rest_is_imported(data):
    cases = {f"{number:02}": case for number, case in enumerate(broken_files())}
    for name, (content, _, _) in cases.items():
        Path(name).write_bytes(content)
    done = killcord("import", *cases, "--format", "json")
    assert done.status == 1
    assert [(file["spans"] + file["already_stored"], file["faults"]) for file in json.loads(done.out)] == [
        (spans, 1) for _, spans, _ in cases.values()
    ]
    for name, (_, _, message) in cases.items():
        assert re.search(f"^{name}: {message}", done.err, re.MULTILINE)


def test_a_value_past_the_limit_is_refused_and_the_next_is_read(data, monkeypatch):
    monkeypatch.setattr(file_formats, "MAX_MESSAGE_BYTES", 1 << 20)
    Path("a").write_bytes(gzip.compress(b'{"a": "' + b"x" * (8 << 20) + b'"}\n' + lines(runs(1))))
    done = killcord("import", "a")
    assert done.err.startswith("a: line 1: is larger than") and "Imported 2 spans" in done.out


@pytest.mark.parametrize("content", [b"", b'{"resourceSpans": [{"Spans": [{}]}]}'])
def test_a_file_with_nothing_in_it_is_named(data, content):
    Path("a").write_bytes(content)
    assert killcord("import", "a")[::2] == (0, "a: has no spans, log records or metrics.\n")


def test_a_missing_path_stops_it_before_anything_is_imported(data):
    Path("a").write_bytes(runs()[0])
    done = killcord("import", "a", "typo")
    assert (done.status, data.exists()) == (1, False) and "no file or folder at typo" in done.err


def logs_and_metrics():
    logs, metrics = ExportLogsServiceRequest(), ExportMetricsServiceRequest()
    records = logs.resource_logs.add().scope_logs.add().log_records
    call = {"event.name": "api_request", "session.id": "s", "input_tokens": 70, "output_tokens": 7, "model": "m"}
    records.add(time_unix_nano=otlp.NOW, attributes=otlp.pairs(call))
    records.add(time_unix_nano=otlp.NOW).body.string_value = "started"
    for service in ("shop", "metered"):
        resource = metrics.resource_metrics.add()
        resource.resource.attributes.extend(otlp.pairs({"service.name": service}))
        points = resource.scope_metrics.add().metrics.add(name="gen_ai.client.token.usage").histogram.data_points
        points.add(count=1, sum=500, attributes=otlp.pairs({"gen_ai.token.type": "input"}))
    return logs.SerializeToString(), metrics.SerializeToString()


@pytest.mark.parametrize("as_text", [False, True])
def test_logs_and_metrics_in_one_file_with_traces_count_once(data, as_text):
    logs, metrics = logs_and_metrics()
    text = as_json(metrics, ExportMetricsServiceRequest) + as_json(logs, ExportLogsServiceRequest) + lines(runs(1))
    Path("a").write_bytes(text if as_text else frames([metrics, logs, *runs(1)]))
    [file] = killcord("import", "a", "--format", "json").json
    killcord("import", "a")
    assert (file["spans"], file["token_points"], file["ignored"], query(data, TOTALS)) == (3, 2, 1, [(3, 2, 187)])
    with closing(sqlite3.connect(data / "ledger.db")) as ledger:
        metered = ledger.execute("SELECT labels, value FROM counters WHERE name = 'metric_tokens'").fetchall()
    assert metered == [('["metered", "", "input"]', 500)]


def test_prices_and_dropping_content_apply_with_no_sidecar(data):
    Path("a").write_bytes(otlp.request(otlp.chat(10**6, 0, {"gen_ai.input.messages": "a secret"})))
    Path("p.yaml").write_text("prices: {gpt-4o: {input: 9, output: 9}}")
    killcord("import", "a", "--policy", "p.yaml", "--drop-content")
    assert query(data, "SELECT usd, 'secret' IN attributes::VARCHAR FROM calls, spans") == [(9, False)]


def test_standard_input_goes_to_the_running_sidecar_and_is_in_history_at_once(data):
    content = gzip.compress(lines(runs()))
    with Sidecar(data) as sidecar:
        command = [sys.executable, "-m", "killcord.sidecar", "import", "-"]
        done = subprocess.run(command, input=content, capture_output=True, check=True)
        assert (done.stdout.decode(), query(data, TOTALS)) == (
            f"Imported 6 spans into the sidecar at {sidecar.url}.\n",
            [(6, 3, 330)],
        )
        Path("a").write_bytes(content)
        assert "there already: 6" in killcord("import", "a").out
        assert "has its own policy" in killcord("import", "a", "--policy", "p.yaml").err


def test_a_terminal_gets_a_progress_bar(data):
    Path("a").write_bytes(runs()[0])
    ours, theirs = pty.openpty()
    command, environment = [sys.executable, "-m", "killcord.sidecar", "import", "a"], os.environ | {"TERM": "xterm"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=environment, check=True)
    with open(ours, "rb", 0) as terminal, open(theirs, "rb", 0):
        assert b"Importing" in terminal.read(1 << 16) and done.stdout.startswith(b"Imported 2 spans")


def test_it_waits_out_back_pressure_and_leaves_local_history_out_of_it(data):
    statuses, received = [503, 429, 200, 401], []

    class Busy(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(statuses.pop(0))
            self.send_header("Retry-After", "0")
            self.send_header("Content-Type", "application/x-protobuf")
            self.end_headers()

    Path("a").write_bytes(request := runs()[0])
    killcord("import", "a")
    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        done, refused = (killcord("import", "a", "--url", f"http://127.0.0.1:{server.server_port}") for _ in range(2))
        server.shutdown()
    assert (done.status, received) == (0, [request] * 4)
    assert refused.status == 1 and "answered 401" in refused.err and "run the same command again" in refused.err
