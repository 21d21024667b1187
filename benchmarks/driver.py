"""A load generator that leaves most of the processor to what it measures, and speaks only to loopback."""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

PROTOBUF, JSON = "application/x-protobuf", "application/json"


class Connection:
    def __init__(self, url: str, headers: str = "") -> None:
        self._port, self._headers = urlsplit(url).port, headers
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def post(self, path: str, body: bytes, media_type: str) -> tuple[int, bytes]:
        try:
            reader, writer = self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
            head = (
                f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\n{self._headers}"
                f"Content-Type: {media_type}\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            writer.writelines((head.encode(), body))
            reply = (await reader.readuntil(b"\r\n\r\n")).lower()
            if b"transfer-encoding: chunked" in reply:
                return int(reply[9:12]), await reader.readuntil(b"\r\n0\r\n\r\n")
            length = int(reply.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            return int(reply[9:12]), await reader.readexactly(length)
        except (OSError, EOFError) as error:
            self.close()
            raise ConnectionError from error

    async def ask(self, path: str, body: dict[str, Any]) -> Any:
        status, reply = await self.post(path, msgspec.json.encode(body), JSON)
        assert 200 <= status < 300, (status, reply)
        return msgspec.json.decode(reply)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None


async def rate(
    clients: Sequence[Callable[[], Awaitable[int]]], seconds: float, per_second: float | None = None
) -> float:
    """Call each client again and again, and return how much they say they did in a second. `per_second` paces them."""
    began, done = time.perf_counter(), 0

    async def repeat(client: Callable[[], Awaitable[int]]) -> None:
        nonlocal done
        while (elapsed := time.perf_counter() - began) < seconds:
            if per_second and done > elapsed * per_second:
                await asyncio.sleep(done / per_second - elapsed)
            else:
                amount = await client()
                done += amount

    await asyncio.gather(*map(repeat, clients))
    return done / (time.perf_counter() - began)


async def best_rate(clients: Sequence[Callable[[], Awaitable[int]]], seconds: float) -> float:
    """A peer's best showing: the better of a short run while it is fresh, and a long one once it is warm."""
    return max([await rate(clients, seconds / 6), await rate(clients, seconds)])


def percentile(values: Sequence[float], share: int) -> float:
    return statistics.quantiles(values, n=100)[share - 1]


def mebibytes(pid: int) -> float:
    """The resident memory of a process and its children."""
    process = psutil.Process(pid)
    return sum(one.memory_info().rss for one in (process, *process.children(recursive=True))) / 2**20


def metrics(url: str) -> Counter[str]:
    """One scrape, with each metric summed over its labels."""
    totals: Counter[Any] = Counter()
    for family in text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=60).text):
        for sample in family.samples:
            totals.update({sample.name: sample.value})
    return totals
