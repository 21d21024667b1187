"""Streamed replies. The caller gets each event as it comes, and the last ones once the call is settled.

A stream that its caller has stopped reading is read ahead into memory. Its hold would otherwise last for ever, and the
caller's next call could be waiting for just that hold.
"""

import asyncio
import contextvars
import os
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from killcord._client.mode import SYNC, run_sync
from killcord._client.threads import BackgroundThread
from killcord._gate.events import EventReader
from killcord._gate.exchange import Exchange
from killcord._runs import context

IDLE_SECONDS = 1.0

Item = bytes | BaseException | None
"""What reading ahead found: data, an error, or the end."""


def is_stream(response: Any) -> bool:
    return bool(response.status_code < 300 and "text/event-stream" in response.headers.get("content-type", ""))


def _relayed(exchange: Exchange, response: Any) -> Iterator[bytes]:
    events, chunks = EventReader(exchange.model, exchange.reading), response.iter_bytes()
    try:
        while not exchange.reading.ended:
            with exchange.reservation.interrupter.blocking():
                chunk = next(chunks, None)
            if chunk is None:
                break
            yield events.feed(chunk)
        rest = events.rest()
        run_sync(exchange.settle())
    except BaseException as error:
        exchange.give_up(error)
        response.close()
        raise
    yield rest
    yield from chunks


async def _arelayed(exchange: Exchange, response: Any) -> AsyncGenerator[bytes, None]:
    events, chunks = EventReader(exchange.model, exchange.reading), response.aiter_bytes()
    try:
        while not exchange.reading.ended:
            with exchange.reservation.interrupter.awaiting():
                chunk = await anext(chunks, None)
            if chunk is None:
                break
            yield events.feed(chunk)
        rest = events.rest()
        await exchange.settle()
    except BaseException as error:
        exchange.give_up(error)
        await response.aclose()
        raise
    yield rest
    async for chunk in chunks:
        yield chunk


class _Stream:
    def __init__(self, exchange: Exchange, response: Any) -> None:
        self._exchange = exchange
        self._response = response
        self._last_read = time.monotonic()
        self._abandon = weakref.finalize(self, exchange.give_up, GeneratorExit())
        self._key = weakref.ref(self, _unread.discard)

    def watch(self) -> None:
        _unread.add(self._key)
        _reader.wake()

    def is_idle(self) -> bool:
        return time.monotonic() - self._last_read > IDLE_SECONDS

    @abstractmethod
    def read_ahead(self) -> None:
        """Called from another thread. Does nothing while the caller itself is waiting for data."""

    def _closing(self) -> None:
        _unread.discard(self._key)
        self._abandon()


class SyncStream(_Stream):
    def __init__(self, exchange: Exchange, response: Any) -> None:
        super().__init__(exchange, response)
        self._source = _relayed(exchange, response)
        self._ahead: SimpleQueue[Item] | None = None
        self._reading_lock = threading.Lock()

    def __iter__(self) -> Iterator[bytes]:
        while True:
            with self._reading_lock:
                item = self._ahead.get() if self._ahead else next(self._source, None)
                self._last_read = time.monotonic()
            if isinstance(item, BaseException):
                raise item
            if item is None:
                return
            yield item

    def read_ahead(self) -> None:
        if self._reading_lock.acquire(blocking=False):
            try:
                _unread.discard(self._key)
                ahead: SimpleQueue[Item] = SimpleQueue()
                threading.Thread(target=self._pump, args=[ahead], name="killcord-stream", daemon=True).start()
                self._ahead = ahead
            finally:
                self._reading_lock.release()

    def _pump(self, ahead: "SimpleQueue[Item]") -> None:
        try:
            with context.entered(self._exchange.scope):
                for chunk in self._source:
                    ahead.put(chunk)
        except BaseException as error:
            ahead.put(error)
        ahead.put(None)

    def close(self) -> None:
        self._closing()
        if self._ahead:
            self._exchange.reservation.interrupter.interrupt()
        self._response.close()


class AsyncStream(_Stream):
    def __init__(self, exchange: Exchange, response: Any) -> None:
        super().__init__(exchange, response)
        self._source = _arelayed(exchange, response)
        self._ahead: asyncio.Queue[Item] | None = None
        self._loop = asyncio._get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._reading = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            self._reading = True
            item = await (self._ahead.get() if self._ahead else anext(self._source, None))
            self._reading, self._last_read = False, time.monotonic()
            if isinstance(item, BaseException):
                raise item
            if item is None:
                return
            yield item

    def read_ahead(self) -> None:
        if self._loop and self._loop.is_running():
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._start_pump, context=contextvars.Context())

    def _start_pump(self) -> None:
        if self._key in _unread and not self._reading:
            _unread.discard(self._key)
            self._ahead = asyncio.Queue()
            self._task = asyncio.create_task(self._pump(self._ahead))

    async def _pump(self, ahead: "asyncio.Queue[Item]") -> None:
        try:
            with context.entered(self._exchange.scope):
                async with aclosing(self._source):
                    async for chunk in self._source:
                        ahead.put_nowait(chunk)
        except BaseException as error:
            ahead.put_nowait(error)
        ahead.put_nowait(None)

    async def aclose(self) -> None:
        self._closing()
        if self._task:
            self._task.cancel()
        await self._response.aclose()


def _read_idle_streams() -> None:
    for key in _unread.copy():
        if (stream := key()) and stream.is_idle():
            stream.read_ahead()


_unread: set[weakref.ref[_Stream]] = set()
_reader = BackgroundThread("streams", _read_idle_streams, lambda: _unread, 0.25)
os.register_at_fork(after_in_child=_unread.clear)


@cache
def _as_stream_of(http: Any, ours: type) -> type:
    return type(ours.__name__, (ours, http.SyncByteStream if ours is SyncStream else http.AsyncByteStream), {})


def relay(exchange: Exchange, response: Any) -> Any:
    """The events are passed on decompressed, so the headers that describe the bytes on the wire are left out."""
    http, headers = exchange.http, response.headers.copy()
    if headers.pop("content-encoding", None) or exchange.model.adds_usage:
        headers.pop("content-length", None)
    stream = _as_stream_of(http, SyncStream if exchange.mode is SYNC else AsyncStream)(exchange, response)
    stream.watch()
    return http.Response(response.status_code, headers=headers, stream=stream, extensions=response.extensions)
