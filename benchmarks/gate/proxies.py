"""`killcord proxy`, with budgets enforced, beside Portkey's gateway. Their provider answers at once.

`make bench` runs that. `python -m benchmarks.gate.proxies` shows instead whether ingest stalls a stream, and with
`sizes` what large calls and many streams cost.
"""

import asyncio
import itertools
import json
import multiprocessing
import resource
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httptools
import openai
import psutil
import uvloop

from benchmarks import clients
from benchmarks.compare import peers
from benchmarks.driver import JSON, Connection, mebibytes, metrics, percentile, rate
from benchmarks.gate import overhead
from benchmarks.gate.provider import mock_provider
from killcord.sidecar.proxy.http.connection import chunk
from killcord.testing import Reply

CLIENTS = 32
_MESSAGES = [{"role": "user", "content": overhead.SENTENCE * 4}]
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


def _provide(listener: socket.socket, protocol: type[asyncio.Protocol]) -> None:
    async def serve() -> None:
        await (await asyncio.get_running_loop().create_server(protocol, sock=listener, backlog=2048)).serve_forever()

    uvloop.run(serve())


@contextmanager
def provider(protocol: type[asyncio.Protocol] = _Provider) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_provide, args=[listener, protocol], daemon=True)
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


def caller(url: str, prefix: str, headers: dict[str, str]) -> clients.Client:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection = Connection(url, f"Authorization: Bearer mock\r\n{lines.format(run=secrets.token_hex(8))}")

    async def call() -> int:
        status, reply = await connection.post(f"{prefix}/v1/chat/completions", _REQUEST, JSON)
        assert status == 200, reply
        return 1

    return call


def measure(seconds: float) -> tuple[dict[str, float], dict[str, float]]:
    """By way: the milliseconds added to the openai client's calls, and the calls a second of 32 clients."""

    async def rates() -> list[dict[str, float]]:
        """The first turn is left out, since Node compiles its code as it runs."""
        crowds = {name: [caller(*way) for _ in range(CLIENTS)] for name, way in ways.items()}
        return [{name: await rate(crowd, seconds / 8) for name, crowd in crowds.items()} for _ in range(6)][1:]

    def client(url: str, prefix: str, headers: dict[str, str]) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{url}{prefix}/v1", api_key="mock", default_headers=headers)

    def median(asking: openai.OpenAI) -> float:
        took = statistics.median(overhead.milliseconds(asking, _MESSAGES[0]["content"], 0) for _ in range(50))
        time.sleep(0.05)
        return took

    with (
        provider() as upstream,
        clients.sidecar() as sidecar,
        killcord_proxy(sidecar.url, upstream) as ours,
        peers.portkey() as theirs,
    ):
        ways = {
            "a run's call": (ours.url, "/openai", {"Killcord-Run": "{run}", "Killcord-Tags": "tenant=acme"}),
            "a call with no run": (ours.url, "/openai", {"Killcord-Tags": "tenant=acme"}),
            "Portkey": (theirs.url, "", {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream}/v1"}),
        }
        served = uvloop.run(rates())
        time.sleep(3)
        # They take turns, 50 calls each, so that all meet the same noise.
        direct, proxied = client(upstream, "", {}), {name: client(*way) for name, way in ways.items()}
        added = [{name: median(one) - median(direct) for name, one in proxied.items()} for _ in range(int(seconds) + 1)]
        assert metrics(sidecar.url)["killcord_cost_usd_total"] > 0, "the proxy charged nothing"
    return tuple({name: statistics.median(turn[name] for turn in turns) for name in ways} for turns in (added, served))


def _ingest(url: str) -> None:
    bodies = clients.stocked(600)
    uvloop.run(rate([clients.exporter(url, bodies) for _ in range(6)], 600))


def stalls() -> Iterator[tuple[str, float, float]]:
    """The p99 and the longest gap, in milliseconds, in a stream whose events are 10 ms apart."""
    spawn, paced = multiprocessing.get_context("spawn"), Reply("x" * 500, chunks=500, chunk_delay=0.01)
    with mock_provider(paced) as upstream, clients.sidecar() as sidecar, killcord_proxy(sidecar.url, upstream) as proxy:

        def gaps(url: str) -> tuple[float, float]:
            asking = openai.OpenAI(base_url=f"{url}/v1", api_key="mock").chat.completions
            times = [time.perf_counter() for _ in asking.create(model="gpt-4o", messages=_MESSAGES, stream=True)]
            found = [(later - earlier) * 1000 for earlier, later in itertools.pairwise(times)]
            return percentile(found, 99), max(found)

        yield "through the proxy", *gaps(f"{proxy.url}/openai")
        (load := spawn.Process(target=_ingest, args=[sidecar.url], daemon=True)).start()
        while not metrics(sidecar.url)["killcord_calls_total"] > 1000:
            time.sleep(0.5)
        yield "through the proxy, at full ingest", *gaps(f"{proxy.url}/openai")
        yield "direct, at full ingest", *gaps(upstream)
        load.kill()


class _Streamer(asyncio.Protocol):
    """Streams as many chunks as the request's cap, with the pause after each that its `seed` gives in milliseconds."""

    def __init__(self) -> None:
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self.data_received = httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def on_message_complete(self) -> None:
        request = json.loads(b"".join(self._body))
        self._body.clear()
        self._task = asyncio.create_task(self._stream(request["max_tokens"], request["seed"] / 1000))

    async def _stream(self, chunks: int, pause: float) -> None:
        reply = json.loads(_REPLY % next(_Provider.numbers))
        usage = reply.pop("usage") | {"completion_tokens": chunks}

        def event(delta: dict[str, str], reason: str | None = None, **more: Any) -> bytes:
            said = reply | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]} | more
            return chunk(b"data: %b\n\n" % json.dumps(said).encode())

        self.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        words = [event({"content": f" {word}"}) for word in overhead.SENTENCE.split()]
        for word in itertools.islice(itertools.cycle(words), chunks):
            self.transport.write(word)
            if pause:
                await asyncio.sleep(pause)
        self.transport.write(event({}, "stop", usage=usage) + chunk(b"data: [DONE]\n\n") + chunk(b""))


# Name, characters of prompt, chunks, milliseconds between them, streams at once, and rounds.
_SIZES = [
    ("1 MB prompt", 1_000_000, 1, 0, 1, 20),
    ("10,000 chunks", 200, 10_000, 0, 1, 5),
    ("1,000 streams of 5 s", 200, 25, 200, 1000, 1),
]


def sizes() -> Iterator[str]:
    """Each call's median and longest time, directly and through the proxy, and what the proxy uses."""

    async def milliseconds(url: str, prefix: str, body: bytes) -> float:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port, limit=1 << 26)
        head = f"POST {prefix}/v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {JSON}\r\n"
        began = time.perf_counter()
        writer.write(f"{head}Killcord-Tags: tenant=acme\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        assert b" 200 " in await reader.readline()
        assert b"[DONE]" in await reader.readuntil(b"\r\n0\r\n\r\n")
        writer.close()
        return (time.perf_counter() - began) * 1000

    async def together(url: str, prefix: str, body: bytes, streams: int) -> list[float]:
        return await asyncio.gather(*(milliseconds(url, prefix, body) for _ in range(streams)))

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with provider(_Streamer) as upstream, clients.sidecar() as sidecar, killcord_proxy(sidecar.url, upstream) as proxy:
        for name, characters, chunks, pause, streams, rounds in _SIZES:
            times: dict[tuple[str, str], list[float]] = {(upstream, ""): [], (proxy.url, "/openai"): []}
            before = sum(psutil.Process(proxy.pid).cpu_times()[:2])
            for _ in range(rounds):
                messages = [{"role": "user", "content": overhead.new_prompt(characters)}]
                asked = {"model": "gpt-4o", "messages": messages, "stream": True, "max_tokens": chunks, "seed": pause}
                for way, taken in times.items():
                    taken += uvloop.run(together(*way, json.dumps(asked).encode(), streams))
            cpu = (sum(psutil.Process(proxy.pid).cpu_times()[:2]) - before) * 1000 / (rounds * streams)
            direct, proxied = (f"{statistics.median(one):.0f} ms, longest {max(one):.0f}" for one in times.values())
            yield f"{name:22}direct {direct}; proxied {proxied}; {cpu:.1f} ms of CPU; {mebibytes(proxy.pid):.0f} MiB"


if __name__ == "__main__":
    if sys.argv[1:] == ["sizes"]:
        print(*sizes(), sep="\n")
    else:
        for way, p99, longest in stalls():
            print(f"{way:36}p99 {p99:5.1f} ms, longest {longest:5.1f} ms")
