"""Coverage-guided fuzzing of killcord's own decoders and parsers. Only a refusal is an acceptable failure.

Run it with `python -m tests.faults.fuzz TARGET [-max_total_time=60]`. Further options go to libFuzzer.
"""

import asyncio
import gzip
import io
import json
import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import atheris
import httptools
from pydantic import ValidationError

with atheris.instrument_imports(include=["killcord"]):
    from killcord._client.client import Client
    from killcord._gate.providers.table import routes_at
    from killcord._gate.reading import Reading
    from killcord._gate.requests import ModelRequest
    from killcord._gate.target import RequestHead
    from killcord._gate.values import parse
    from killcord.budgets.policy.file import PolicyError, parse_policy
    from killcord.budgets.pricing import price_file
    from killcord.collector.content import drop_content
    from killcord.collector.otlp import file_formats, json_encoding
    from killcord.collector.otlp.errors import Refusal
    from killcord.collector.otlp.span_table import span_table
    from killcord.protocol.budget_api import Reserve, Settle
    from killcord.sidecar.assembly import SCHEMAS
    from killcord.sidecar.proxy.callers import Callers
    from killcord.sidecar.proxy.errors import ProxyError
    from killcord.sidecar.proxy.http.connection import Connection
    from killcord.storage.migrations import migrate
    from killcord.storage.queues.spool import Spool
    from killcord.storage.sqlite.database import Sqlite
    from killcord.testing import Reply, ToolCall
    from tests.ledger import Bench

from tests import otlp
from tests.budgets.test_policy_file import POLICY
from tests.collector import test_coding_agents as coding
from tests.sdk.gate import test_events as gate


def exporting(folder, path, seeds, as_json=False):
    """The whole way in, and then on to history's table."""
    db, loop, spool = Sqlite(folder / "ledger.db"), asyncio.new_event_loop(), Spool()
    migrate(db, *SCHEMAS)
    receiver = Bench(db).receiver
    signal = next(signal for signal in receiver.signals if signal.path == path)

    def target(data):
        with suppress(Refusal):
            request = json_encoding.to_protobuf(data, signal.request) if as_json else data
            loop.run_until_complete(receiver.export(signal, request))
        if ids := [member[0] for member in db.read(spool.waiting)]:
            items = db.read(lambda tx: spool.load(tx, ids))
            span_table(items).validate(full=True)
            drop_content(items[0].request)
        db.transact(lambda tx: [tx.execute(f"DELETE FROM {table}") for table in ("spool", "outbox", "traces")])

    return target, seeds


def traces(folder):
    root = otlp.agent("a", {"killcord.run.id": "r", "killcord.tag.tenant": "t"}, error="no")
    attempt = {"killcord.operation.id": "o", "killcord.operation.outcome": "confirmed", "killcord.operation.receipt": 1}
    made = [otlp.request(root, otlp.chat(parent=root), otlp.tool(parent=root), otlp.span(attempt, parent=root))]
    captured = [one for capture in otlp.CAPTURES for one in otlp.single_spans(otlp.capture(capture)[0])[:2]]
    return exporting(folder, "/v1/traces", made + captured)


def traces_as_json(folder):
    seeds = [path.read_bytes() for capture in otlp.CAPTURES for path in capture.glob("0*.json")]
    return exporting(folder, "/v1/traces", seeds, as_json=True)


def logs(folder):
    return exporting(folder, "/v1/logs", [coding.logs({"event.name": "api_request", **coding.CLAUDE_USAGE})])


def metrics(folder):
    return exporting(folder, "/v1/metrics", [coding.metered()(100)])


def policy(_):
    def target(data):
        with suppress(PolicyError):
            parse_policy(data)

    return target, [POLICY.encode(), b"prices: {m: &p {input: $1, output: 2k}}\nfallback_price: {<<: *p}"]


def streams(_):
    seeds, readers = zip(
        *(gate.streamed(api, Reply(tool_calls=[ToolCall("search", {"q": 1})])) for api in gate.PATHS), strict=True
    )

    def target(data):
        for new_reader in readers:
            reader = new_reader(reading := Reading())
            assert reader.feed(data[:50]) + reader.feed(data[50:]) + reader.rest() == data
            reading.tool_fingerprints()
            Settle(id="c", run_id="r", response_id=reading.response_id, **reading.report())

    return target, seeds


def model_requests(_):
    """A path, a content type, an encoding and a body. Whatever the gate takes for a model call, it can hold and cap."""
    said = [{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {}}]}]
    more = {"messages": said, "n": 2, "tools": [{"type": "web_search"}], "service_tier": "flex"}
    bodies = [json.dumps(body).encode() for body in (gate.BODY, gate.BODY | more)]
    seeds = [f"{path}\napplication/json\n\n".encode() + body for path in gate.PATHS.values() for body in bodies]
    seeds.append(b"/v1/chat/completions\n\ngzip\n" + gzip.compress(bodies[0], mtime=0))
    seeds.append(b'/v1/audio/transcriptions\nmultipart/form-data\n\nform-data; name="model"\r\n\r\nwhisper-1\r\n')

    def target(data):
        *lines, body = (data + b"\n" * max(3 - data.count(b"\n"), 0)).split(b"\n", 3)
        path, kind, coding = (line.decode("latin-1") for line in lines)
        headers = {"content-type": kind} | ({"content-encoding": coding} if coding else {})
        head = RequestHead.of("POST", f"http://127.0.0.1/{path}", headers, named=True)
        if (routes := routes_at(head.path)) and (request := ModelRequest.parse(routes, head, body)):
            Reserve(id="c", run_id="r", **request.worst_case())
            if (edited := request.edits(7, "c").body) and not coding:
                assert parse(edited).keys() >= (parse(body) or {}).keys()

    return target, seeds


def proxy_requests(_):
    """The proxy's HTTP, and the headers that name a run."""
    heads = (
        "Killcord-Run: r\r\nKillcord-Agent: a\r\nKillcord-Tags: tenant=acme,plan=a%2Cb\r\nConnection: close, te",
        f"traceparent: 00-{'1' * 32}-{'2' * 16}-01\r\nbaggage: killcord.run.id=r;p,killcord.agents=[%22a%22]",
        "Upgrade: h2c\r\nConnection: Upgrade\r\nx-claude-code-session-id: s",
    )
    ends = ("Content-Length: 2\r\n\r\n{}", "Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nA: b\r\n\r\n")
    start = "POST /s/~r/openai/v1/responses HTTP/1.1\r\nHost: 127.0.0.1"
    client, transport, loop = Client("http://127.0.0.1:1", None), Mock(), asyncio.new_event_loop()

    async def read(data):
        (connection := Connection(httptools.HttpRequestParser)).connection_made(transport)
        for piece in (data[:50], data[50:]):
            connection.data_received(piece)
        connection.connection_lost(None)
        transport.reset_mock()
        while True:
            request = await connection.next_message()
            request.end_to_end()
            for callers in (Callers(client), Callers(client, ("s", "r"))):
                with suppress(ProxyError, ValidationError):
                    callers.identify(request.headers, callers.admit(request.target, request.headers)[1])

    def target(data):
        with suppress(ConnectionError):
            loop.run_until_complete(read(data))

    return target, [f"{start}\r\n{head}\r\n{end}".encode() for head in heads for end in ends]


def files(_):
    request, lines = otlp.request(otlp.chat()), b'{"resourceSpans": []}\n{"resourceLogs": [{}]}\n'
    seeds = [request, len(request).to_bytes(4) + request, lines, lines.decode().encode("utf-16")]
    return lambda data: list(file_formats.messages(io.BytesIO(data))), [*seeds, gzip.compress(lines, mtime=0)]


def price_lists(_):
    prices = {"input_mtok": {"base": 1, "tiers": [{"start": 9, "price": 2}]}, "output_mtok": 2.5}
    model = {"id": "m", "match": {"or": [{"equals": "m"}, {"regex": "m-.+"}]}, "prices": prices}
    dated = model | {"prices": [{"prices": prices}, {"constraint": {"start_date": "2026-01-01"}, "prices": prices}]}
    provider = {"id": "p", "name": "P", "api_pattern": "p", "models": [model, dated]}

    def target(data):
        with suppress(price_file.PriceListError):
            price_file.parse(data, "prices.json", 0)

    return target, [json.dumps(each).encode() for each in ([provider], {"units": {}, "providers": [provider]})]


TARGETS = {
    target.__name__: target
    for targets in (
        (traces, traces_as_json, logs, metrics, files),
        (policy, price_lists, model_requests, streams, proxy_requests),
    )
    for target in targets
}

if __name__ == "__main__":
    logging.disable()
    scratch = Path(tempfile.mkdtemp(prefix="killcord-fuzz-"))
    test_one, corpus = TARGETS[sys.argv[1]](scratch)
    (scratch / "corpus").mkdir()
    for number, seed in enumerate(corpus):
        (scratch / "corpus" / str(number)).write_bytes(seed)
    options = ["-timeout=10", "-max_total_time=60", f"-artifact_prefix={scratch}/", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], str(scratch / "corpus"), *options], test_one)
    atheris.Fuzz()
