"""The shim never breaks its host: a missing or confused sidecar, forks, exits, and any event loop or none."""

import asyncio
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import trio

import killcord
from killcord.testing import Reply, Sidecar
from tests.sdk.clients import chat, output, start_python

pytestmark = pytest.mark.slow


@pytest.fixture
def no_sidecar(monkeypatch, provider):
    """A port that is ours, where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("KILLCORD_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        monkeypatch.setenv("KILLCORD_PATIENCE", "0.1")
        yield


@pytest.fixture
def own_sidecar(tmp_path, monkeypatch, provider):
    with Sidecar(tmp_path / "data") as running:
        monkeypatch.setenv("KILLCORD_URL", running.url)
        monkeypatch.setenv("KILLCORD_PATIENCE", "60")
        yield running


def test_with_no_sidecar_a_run_does_not_begin(no_sidecar):
    with pytest.raises(killcord.SidecarUnavailable, match="killcord serve"), killcord.run("alone"):
        pytest.fail("the block ran")
    assert chat(openai.OpenAI()).choices


@pytest.mark.timeout(30)
def test_going_on_unguarded_is_opt_in_and_keeps_the_deadline(no_sidecar, provider, caplog):
    provider.script = [Reply(), Reply(), Reply(), Reply(delay=3600)]
    client = openai.OpenAI()
    chat(client)  # A client's first call spends a while on imports.
    with (
        pytest.raises(killcord.BudgetExceeded) as caught,
        killcord.run("brave", steps=1, seconds=2, fail_open=True),
        killcord.agent("helper"),
    ):
        for _ in range(3):
            chat(client)
    assert (caught.value.reason, len(provider.requests)) == ("wall_clock_budget_exceeded", 4)
    assert caplog.text.count("no limit but its deadline") == 1


def test_spend_and_kills_stand_across_restarts_that_the_shim_rides_out(own_sidecar, provider):
    def die_during_the_second_call(request):
        if request.number == 2:
            own_sidecar.kill()
            threading.Timer(0.2, own_sidecar.start).start()
        return Reply()

    provider.script = die_during_the_second_call
    client = openai.OpenAI()
    with pytest.raises(killcord.BudgetExceeded), killcord.run("survivor", id="survivor", steps=3) as run:
        while True:
            chat(client)
    own_sidecar.restart()
    with pytest.raises(killcord.BudgetExceeded), killcord.run("survivor", id="survivor"):
        pytest.fail("the kill was forgotten")
    assert (len(provider.requests), run.used.tokens, run.status().estimated_calls) == (3, provider.tokens, 0)


def test_a_sidecar_that_dies_costs_no_reply_and_lets_no_further_call_out(own_sidecar, provider, monkeypatch):
    monkeypatch.setenv("KILLCORD_PATIENCE", "0.5")
    provider.script = lambda request: (own_sidecar.kill(), Reply())[1]
    client = openai.OpenAI()
    with pytest.raises(killcord.SidecarUnavailable), killcord.run("orphan") as run:
        assert chat(client).choices
        chat(client)
    own_sidecar.start()
    assert (len(provider.requests), run.used.tokens) == (1, provider.tokens)


@pytest.mark.parametrize(
    "nonsense",
    [
        b"",
        b"\x00\xff not HTTP",
        b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>",
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}",
        b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{",
        b'HTTP/1.1 200 OK\r\nContent-Length: 19\r\n\r\n{"decision":"kill"}',
        b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 500 Oops\r\nContent-Length: 0\r\n\r\n",
    ],
)
def test_a_sidecar_that_answers_nonsense_is_a_missing_one(nonsense, provider, monkeypatch):
    class Confused(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(1 << 16)
            self.request.sendall(nonsense)

    async def enter():
        async with killcord.run("confused"):
            pass

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Confused) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("KILLCORD_URL", f"http://127.0.0.1:{server.server_address[1]}")
        monkeypatch.setenv("KILLCORD_PATIENCE", "0.02")
        try:
            with pytest.raises(killcord.SidecarUnavailable):
                asyncio.run(enter())
            with killcord.run("confused", fail_open=True) as run:
                assert run.remaining.steps is None
                assert chat(openai.OpenAI()).choices
        finally:
            server.shutdown()


def test_one_run_spans_several_event_loops(provider, sidecar):
    async def ask():
        async with openai.AsyncOpenAI() as client:
            await asyncio.gather(chat(client), chat(client))

    with killcord.run("loops") as run, ThreadPoolExecutor(3) as pool:
        asyncio.run(ask())
        list(pool.map(lambda _: asyncio.run(ask()), range(6)))
    assert run.used.steps == len(provider.requests) == 14


@pytest.mark.timeout(30)
def test_trio_is_guarded_and_interrupted(provider, sidecar):
    async def main():
        async with openai.AsyncOpenAI() as client, killcord.run("trio", id="trio"):
            while True:
                await chat(client)

    def hang_on_the_second(request):
        if request.number == 2:
            sidecar.kill_run("trio")
        return Reply(delay=3600 * (request.number - 1))

    provider.script = hang_on_the_second
    with pytest.raises(killcord.BudgetExceeded):
        trio.run(main)
    assert len(provider.requests) == 2


def test_a_forked_child_shares_the_budget_and_neither_ends_the_run_nor_settles_its_parents_call(provider, sidecar):
    child = start_python("""
        import os, sys, killcord, openai
        from killcord._gate.adapters import streams

        streams.IDLE_SECONDS = 3600

        def ask(**options):
            return openai.OpenAI().responses.create(model="gpt-4o", input="Hello", **options)

        with killcord.run("forked") as run:
            stream = ask(stream=True)
            if not os.fork():
                ask()
                sys.exit()
            assert os.wait()[1] == 0
            print(run.status().state, run.status().held.steps)
            list(stream)
        print(run.used.steps, run.status().estimated_calls)
    """)
    assert output(child).split() == ["running", "1", "2", "0"]


def test_an_exit_with_a_call_in_flight_is_prompt_quiet_and_charged(provider, sidecar):
    provider.script = Reply(chunk_delay=3600)
    child = start_python("""
        import killcord, openai
        with killcord.run("leaving", id="leaving"):
            stream = openai.OpenAI().responses.create(model="gpt-4o", input="Hello", stream=True)
    """)
    assert child.communicate(timeout=60) == ("", "")
    status = sidecar.status("leaving")
    assert (child.returncode, status.estimated_calls, status.held.steps) == (0, 1, 0)


def test_a_run_loads_no_server_package_and_no_http_client(sidecar):
    child = start_python("""
        import sys, killcord
        with killcord.run("light"):
            pass
        print(*{"fastapi", "duckdb", "pyarrow", "grpc", "numpy", "httpx", "httpx2", "requests"} & set(sys.modules))
    """)
    assert output(child) == ""


@pytest.mark.parametrize("other", ["mock", "wrapt", "plain"])
def test_budgets_hold_after_another_library_undoes_its_patches(provider, sidecar, other):
    code = """
        import contextlib, multiprocessing, sys, threading, httpx2, killcord.services, openai, wrapt
        from unittest import mock
        from opentelemetry.instrumentation.utils import unwrap

        def ask():
            with contextlib.suppress(killcord.BudgetExceeded):
                openai.OpenAI().responses.create(model="gpt-4o", input="Hello")

        def attempt():
            with contextlib.suppress(killcord.BudgetExceeded), killcord.run("job", steps=2) as run:
                for kind in (threading.Thread, multiprocessing.get_context("fork").Process, threading.Thread):
                    (worker := kind(target=ask)).start()
                    worker.join()
            print(run.used.steps)

        process = multiprocessing.process.BaseProcess
        places = [(httpx2.HTTPTransport, "handle_request"), (threading.Thread, "start"), (process, "start")]
        if sys.argv[1] == "plain":
            killcord.services.install()
        with contextlib.ExitStack() as undo:
            for owner, name in places:
                if sys.argv[1] == "wrapt":
                    wrapt.wrap_function_wrapper(owner, name, lambda call, _, args, kwargs: call(*args, **kwargs))
                    undo.callback(unwrap, owner, name)
                else:
                    def theirs(*args, original=getattr(owner, name)):
                        return original(*args)
                    undo.enter_context(mock.patch.object(owner, name, theirs))
            attempt()
        attempt()
    """
    assert (output(start_python(code, other)).split(), len(provider.requests)) == (["2", "2"], 4)
