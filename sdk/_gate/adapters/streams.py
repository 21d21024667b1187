"""A stream that its caller has stopped reading is read ahead into memory.

Its hold would otherwise last for ever, and the caller's next call could be waiting for just that hold.
"""

import asyncio
import contextvars
import os
import threading
import time
import weakref
from abc import abstractmethod
from contextlib import suppress
from queue import SimpleQueue

from killcord._client.mode import SYNC, run_sync
from killcord._client.threads import BackgroundThread
from killcord._gate.exchange import Relay
from killcord._runs import context

IDLE_SECONDS = 1.0

Item = bytes | BaseException
"""What reading ahead found."""


class Stream:
    """Reads and closes as its `Relay` does. One that is dropped is charged as one that was closed."""

    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        self._last_read = time.monotonic()
        self._ended = False
        self._abandon = weakref.finalize(self, relay.exchange.give_up, GeneratorExit())
        self._key = weakref.ref(self, _unread.discard)

    @staticmethod
    def of(relay: Relay) -> "Stream":
        stream = (_SyncStream if relay.exchange.mode is SYNC else _AsyncStream)(relay)
        _unread.add(stream._key)
        _reader.wake()
        return stream

    async def read(self) -> bytes:
        item = b"" if self._ended else await self._next()
        self._last_read, self._ended = time.monotonic(), not (item and isinstance(item, bytes))
        if isinstance(item, BaseException):
            raise item
        return item

    async def close(self) -> None:
        _unread.discard(self._key)
        self._abandon()
        self._stop_reading_ahead()
        await self.relay.close()

    async def _pump(self, ahead: "SimpleQueue[Item] | asyncio.Queue[Item]") -> None:
        try:
            with context.entered(self.relay.exchange.scope):
                while piece := await self.relay.read():
                    ahead.put_nowait(piece)
        except BaseException as error:
            ahead.put_nowait(error)
        ahead.put_nowait(b"")

    @abstractmethod
    async def _next(self) -> Item: ...

    @abstractmethod
    def _read_ahead(self) -> None:
        """Called from another thread. Does nothing while the caller itself is waiting for data."""

    @abstractmethod
    def _stop_reading_ahead(self) -> None: ...


class _SyncStream(Stream):
    def __init__(self, relay: Relay) -> None:
        super().__init__(relay)
        self._ahead: SimpleQueue[Item] | None = None
        self._reading = threading.Lock()

    async def _next(self) -> Item:
        with self._reading:
            return self._ahead.get() if self._ahead else await self.relay.read()

    def _read_ahead(self) -> None:
        if self._reading.acquire(blocking=False):
            try:
                _unread.discard(self._key)
                ahead: SimpleQueue[Item] = SimpleQueue()
                threading.Thread(target=run_sync, args=[self._pump(ahead)], name="killcord-stream", daemon=True).start()
                self._ahead = ahead
            finally:
                self._reading.release()

    def _stop_reading_ahead(self) -> None:
        if self._ahead:
            self.relay.exchange.reservation.interrupter.interrupt()


class _AsyncStream(Stream):
    def __init__(self, relay: Relay) -> None:
        super().__init__(relay)
        self._ahead: asyncio.Queue[Item] | None = None
        self._loop = asyncio._get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._reading = False

    async def _next(self) -> Item:
        self._reading = True
        item = await (self._ahead.get() if self._ahead else self.relay.read())
        self._reading = False
        return item

    def _read_ahead(self) -> None:
        if self._loop and self._loop.is_running():
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._start_pump, context=contextvars.Context())

    def _start_pump(self) -> None:
        if self._key in _unread and not self._reading:
            _unread.discard(self._key)
            self._ahead = asyncio.Queue()
            self._task = asyncio.create_task(self._pump(self._ahead))

    def _stop_reading_ahead(self) -> None:
        if self._task:
            self._task.cancel()


def _read_idle_streams() -> None:
    for key in _unread.copy():
        if (stream := key()) and time.monotonic() - stream._last_read > IDLE_SECONDS:
            stream._read_ahead()


_unread: set[weakref.ref[Stream]] = set()
_reader = BackgroundThread("streams", _read_idle_streams, lambda: _unread, 0.25)
os.register_at_fork(after_in_child=_unread.clear)
