"""Requests to a server over kept-alive connections, directly or through a forward proxy."""

import asyncio
import ssl
import time
from base64 import b64encode
from collections import deque
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from functools import partial
from urllib.parse import unquote, urlsplit

import httptools

from killcord._gate.target import split
from killcord.sidecar.proxy.http.connection import Connection, Fields, HttpMessage, chunk, has_length, head

CONNECT_SECONDS = 30
_IDLE_SECONDS = 15
_MAX_IDLE = 256
_ROUND_TRIP_SECONDS = 1
_DISTRUST_SECONDS = 600
"""A server that closes a connection under a request, with no notice, gets new connections for this long."""


class Unreachable(OSError):
    """No byte of the request has left."""


class Server:
    def __init__(self, origin: str, trust: Callable[[], ssl.SSLContext], proxy: str | None = None) -> None:
        self._origin, self._trust, self._proxy = origin, trust, proxy
        self._authority, self._tls = urlsplit(origin).netloc, origin.startswith("https")
        self._idle: deque[tuple[float, Connection]] = deque()
        self._reuses_from = 0.0

    async def request(
        self, method: str, target: str, fields: Fields, body: bytes | AsyncIterable[bytes] = b""
    ) -> HttpMessage:
        """The response, once its head has come. Give it back with `release`. A body of no stated length is chunked."""
        fields = [f"Host: {self._authority}", *fields]
        if self._proxy and not self._tls:
            target, fields = self._origin + target, fields + self._credentials()
        # A body that is not in memory cannot be sent again, so it does not risk a used connection.
        if isinstance(body, bytes) and (used := self.take()):
            began = time.monotonic()
            try:
                return await self._exchange(used, method, target, fields, body)
            except ConnectionError:
                if used.is_answering or time.monotonic() - began > _ROUND_TRIP_SECONDS:
                    raise
                self._reuses_from = time.monotonic() + _DISTRUST_SECONDS
                if not used.unheard:
                    raise
        return await self._exchange(await self.connect(), method, target, fields, body)

    async def _exchange(
        self, connection: Connection, method: str, target: str, fields: Fields, body: bytes | AsyncIterable[bytes]
    ) -> HttpMessage:
        try:
            if isinstance(body, bytes):
                connection.write(head(f"{method} {target} HTTP/1.1", fields) + body)
            else:
                await _upload(connection, f"{method} {target} HTTP/1.1", fields, body)
            while 100 <= (response := await connection.next_message()).status < 200 and response.status != 101:
                pass
        except BaseException:
            connection.abort()
            raise
        if method == "HEAD":
            # The parser cannot be told that no body follows.
            response.complete, response.keep_alive = True, False
        return response

    def release(self, response: HttpMessage) -> None:
        """Only the first call for a response does anything."""
        connection, first, response.released = response.connection, not response.released, True
        if first and response.complete and response.keep_alive and connection.is_idle and not connection.is_full:
            self._idle.append((time.monotonic(), connection))
            if len(self._idle) > _MAX_IDLE:
                self._idle.popleft()[1].abort()
        elif first:
            connection.abort()

    def take(self) -> Connection | None:
        while self._idle:
            since, connection = self._idle.pop()
            if connection.is_idle and self._reuses_from < time.monotonic() < since + _IDLE_SECONDS:
                return connection
            connection.abort()
        return None

    async def connect(self) -> Connection:
        loop, first = asyncio.get_running_loop(), self._proxy or self._origin
        host, port, _ = split(first)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if not first.startswith(("http://", "https://")):
                    raise OSError("only an http:// or https:// proxy can be used")
                tls = self._trust() if first.startswith("https") else None
                new = partial(Connection, httptools.HttpResponseParser)
                _, connection = await loop.create_connection(new, host, port, ssl=tls)
                return await self._tunnel(connection) if self._proxy and self._tls else connection
        except OSError as error:
            through = f" through the proxy at {host}:{port}" if self._proxy else ""
            raise Unreachable(f"Cannot connect to {self._authority}{through}: {str(error) or 'timed out'}.") from None

    async def _tunnel(self, outer: Connection) -> Connection:
        host, port, _ = split(self._origin)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            outer.write(head(f"CONNECT {address} HTTP/1.1", [f"Host: {address}", *self._credentials()]))
            if (status := (await outer.next_message()).status) != 200:
                raise OSError(f"it answered {status}")
            inner, loop = Connection(httptools.HttpResponseParser), asyncio.get_running_loop()
            inner.connection_made(await loop.start_tls(outer.transport, inner, self._trust(), server_hostname=host))
        except BaseException:
            outer.abort()
            raise
        return inner

    def _credentials(self) -> Fields:
        parts = urlsplit(self._proxy or "")
        pair = unquote(f"{parts.username}:{parts.password or ''}").encode()
        return [f"Proxy-Authorization: Basic {b64encode(pair).decode()}"] if parts.username else []


async def _upload(connection: Connection, first_line: str, fields: Fields, body: AsyncIterable[bytes]) -> None:
    sized = has_length(fields)
    connection.write(head(first_line, fields if sized else [*fields, "Transfer-Encoding: chunked"]))
    async for piece in body:
        # A server may refuse the request, and hang up, before it has all of it.
        if connection.error:
            return
        connection.write(piece if sized else chunk(piece))
        await connection.drain()
    with suppress(ConnectionError):
        connection.write(b"" if sized else chunk(b""))
