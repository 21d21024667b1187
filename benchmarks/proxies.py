"""`killcord proxy`, with budgets enforced, beside Portkey's gateway. Their provider answers at once."""

import asyncio
import itertools
import json
import multiprocessing
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httptools
import uvloop

from benchmarks import clients, gate_overhead, peers
from benchmarks.driver import JSON, Connection, metrics, rate

CLIENTS = 32
_MESSAGES = [{"role": "user", "content": gate_overhead.SENTENCE * 4}]
_REQUEST = json.dumps({"model": "gpt-4o-mini", "messages": _MESSAGES, "max_tokens": 100}).encode()
_REPLY = json.dumps(
    {
        "id": "chatcmpl-%032x",
        "object": "chat.completion",
        "created": 1_800_000_000,
        "model": "gpt-4o-mini",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 50, "completion_tokens": 20, "total_tokens": 70},
    }
).encode()
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(_REPLY % 0)


class _Provider(asyncio.Protocol):
    """The test kit's mock takes more time than either proxy."""

    numbers = itertools.count()

    def __init__(self) -> None:
        self.data_received = httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def on_message_complete(self) -> None:
        self.transport.write(_HEAD + _REPLY % next(self.numbers))


def _provide(listener: socket.socket) -> None:
    async def serve() -> None:
        await (await asyncio.get_running_loop().create_server(_Provider, sock=listener)).serve_forever()

    uvloop.run(serve())


@contextmanager
def provider() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_provide, args=[listener], daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


@contextmanager
def killcord_proxy(sidecar: str, upstream: str) -> Iterator[peers.Peer]:
    command = [sys.executable, "-m", "killcord.sidecar", "proxy", "--port", "0", "--url", sidecar]
    with subprocess.Popen([*command, "--upstream", f"openai={upstream}"], stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            yield peers.Peer(process.stdout.readline().split()[0].removesuffix("/openai"), process.pid)
        finally:
            process.terminate()


def caller(url: str, prefix: str, headers: str) -> clients.Client:
    connection = Connection(url, f"Authorization: Bearer mock\r\n{headers.format(run=secrets.token_hex(8))}")

    async def call() -> int:
        status, reply = await connection.post(f"{prefix}/v1/chat/completions", _REQUEST, JSON)
        assert status == 200, reply
        return 1

    return call


def measure(seconds: float) -> tuple[dict[str, float], dict[str, float]]:
    """By way: the milliseconds added to one client's calls, and the calls a second of 32 clients."""

    async def median(call: clients.Client) -> float:
        took = []
        for _ in range(200):
            began = time.perf_counter()
            await call()
            took.append((time.perf_counter() - began) * 1000)
        await asyncio.sleep(0.1)
        return statistics.median(took)

    async def take_turns() -> tuple[dict[str, float], dict[str, float]]:
        """Each way meets the same noise. The first turn is left out, since Node compiles its code as it runs."""
        crowds = {name: [caller(*way) for _ in range(CLIENTS)] for name, way in ways.items()}
        rates = [{name: await rate(crowd, seconds / 8) for name, crowd in crowds.items()} for _ in range(6)][1:]
        direct = caller(upstream, "", "")
        times = [
            {name: await median(crowd[0]) - await median(direct) for name, crowd in crowds.items()} for _ in range(9)
        ]
        return tuple(
            {name: statistics.median(turn[name] for turn in turns) for name in ways} for turns in (times, rates)
        )

    with (
        provider() as upstream,
        clients.sidecar() as sidecar,
        killcord_proxy(sidecar.url, upstream) as ours,
        peers.portkey() as theirs,
    ):
        ways = {
            "a run's call": (ours.url, "/openai", "Killcord-Run: {run}\r\nKillcord-Tags: tenant=acme\r\n"),
            "a call with no run": (ours.url, "/openai", "Killcord-Tags: tenant=acme\r\n"),
            "Portkey": (theirs.url, "", f"x-portkey-provider: openai\r\nx-portkey-custom-host: {upstream}/v1\r\n"),
        }
        found = uvloop.run(take_turns())
        time.sleep(2)
        assert metrics(sidecar.url)["killcord_cost_usd_total"] > 0, "the proxy charged nothing"
    return found
