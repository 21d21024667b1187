"""A client that the gate has no adapter for is never silent, and reaches no provider after a kill."""

import asyncio
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

import grpc
import pytest
import requests
import uvloop
from opentelemetry.sdk.trace import TracerProvider
from websockets.sync.client import connect

import killcord
from tests.sdk.clients import MESSAGES, chat
from tests.support import eventually
from tests.tls import TlsServer

BODY = json.dumps({"model": "gpt-4o", "messages": MESSAGES})
REQUEST = f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}".encode()


@pytest.fixture
def wire(provider, sidecar):
    """A connection that was open before the run began."""
    with socket.create_connection(("127.0.0.1", urlsplit(provider.url).port)) as connection:
        yield connection


def ask(wire):
    wire.sendall(REQUEST)
    return json.loads(wire.recv(65536).partition(b"\r\n\r\n")[2])


def bypassed_runs(sidecar):
    lines = requests.get(f"{sidecar.url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("killcord_bypassed_runs_total"))


def test_the_run_is_marked_in_its_status_and_the_metrics_with_one_warning(wire, sidecar, caplog):
    before = bypassed_runs(sidecar)
    with killcord.run("outer") as outer, killcord.run("raw") as run:
        for _ in range(3):
            ask(wire)
    assert run.status().bypassed == outer.status().bypassed == ["127.0.0.1"]
    assert (caplog.text.count("around killcord's gate"), "killcord.call" in caplog.text) == (1, True)
    eventually(lambda: bypassed_runs(sidecar) == before + 2)


def test_calls_known_only_from_spans_stop_at_the_limit(wire, provider):
    tracer = TracerProvider().get_tracer("own")
    with pytest.raises(killcord.BudgetExceeded, match="3 steps"), killcord.run("spans", steps=3) as run:
        for _ in range(30):
            with tracer.start_as_current_span("chat") as span:
                usage = ask(wire)["usage"]
                span.set_attributes(
                    {
                        "gen_ai.operation.name": "chat",
                        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
                        "gen_ai.usage.output_tokens": usage["completion_tokens"],
                    }
                )
    assert (len(provider.requests), run.status().unguarded_calls, run.used.tokens) == (3, 3, provider.tokens)


def test_a_span_of_no_guarded_call_marks_the_run(sidecar, caplog):
    usage = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 9}
    with killcord.run("native") as run:
        TracerProvider().get_tracer("own").start_span("chat", attributes=usage).end()
    assert run.status().bypassed
    assert caplog.text.count("around killcord's gate") == 1


def test_a_call_inside_killcord_call_is_no_bypass(wire):
    with killcord.run("explicit") as run, killcord.call(usd=0.01):
        ask(wire)
    assert run.status().bypassed == []


@pytest.mark.parametrize("runner", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_nothing_is_written_to_an_asyncio_stream_after_a_kill(provider, sidecar, runner):
    async def main():
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(provider.url).port)
        with closing(writer):
            async with killcord.run("streams") as run:
                for _ in range(5):
                    writer.write(REQUEST)
                    await reader.read(65536)
                    sidecar.kill_run(run.id)

    with pytest.raises(killcord.BudgetExceeded):
        runner(main())
    assert len(provider.requests) == 1


def test_any_protocol_over_tls_to_a_provider_is_noticed_and_stopped(client, tmp_path):
    with TlsServer(tmp_path, "api.openai.com") as server, server.connect() as wire:
        with pytest.raises(killcord.BudgetExceeded), killcord.run("tls", steps=0) as run:
            wire.sendall(b"PRI * HTTP/2.0")
            assert wire.recv(99) == b"PRI * HTTP/2.0"
            with suppress(killcord.BudgetExceeded):
                chat(client)
            wire.sendall(b"more")
        wire.sendall(b"outside")
        assert wire.recv(99) == b"outside"
    assert run.status().bypassed == ["api.openai.com"]


def test_a_websocket_to_a_model_is_noticed(provider, sidecar):
    with killcord.run("live") as run, suppress(Exception):
        connect(provider.openai_url.replace("http", "ws") + "/realtime?model=gpt-realtime", proxy=None)
    assert (len(provider.requests), run.status().bypassed) == (1, ["127.0.0.1"])


def test_grpc_calls_to_a_model_are_noticed_and_stopped(sidecar):
    answered, service = [], "google.cloud.aiplatform.v1.PredictionService"
    handlers = {"GenerateContent": grpc.unary_unary_rpc_method_handler(lambda request, _: answered.append(1) or b"ok")}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(service, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(killcord.BudgetExceeded):
        generate = channel.unary_unary(f"/{service}/GenerateContent")
        with killcord.run("grpc") as run:
            for _ in range(5):
                generate(b"")
                sidecar.kill_run(run.id)
    server.stop(0)
    assert (answered, run.status().bypassed) == ([1], ["google.cloud.aiplatform over gRPC"])


def test_a_coding_agent_started_with_no_proxy_is_noticed(sidecar, tmp_path, caplog):
    (claude := tmp_path / "claude").write_text("#!/bin/sh\n")
    claude.chmod(0o700)
    with killcord.run("version") as version:
        subprocess.run([claude, "--version"])
    with killcord.run("agent") as run:
        subprocess.run([claude, "-p", "Hello"])
    assert (version.status().bypassed, run.status().bypassed) == ([], ["the program claude"])
    assert "killcord run" in caplog.text
