"""Serves each connection's requests in turn. A client that hangs up cancels the one being served."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import httptools

from killcord.sidecar.proxy.http.connection import (
    Connection,
    Fields,
    HttpMessage,
    MalformedHttp,
    chunk,
    has_length,
    head,
)

IDLE_SECONDS = 300
"""For a request to begin or go on, and for a client to take more of a response."""
_LINGER_SECONDS = 5

Handle = Callable[[HttpMessage], Awaitable[None]]


def respond(request: HttpMessage, status: int, reason: str, fields: Fields, body: bytes) -> None:
    """`fields` must not state a length."""
    first = head(f"HTTP/1.1 {status} {reason}", [*fields, f"Content-Length: {len(body)}", *_closing(request)])
    request.connection.write(first if request.method == "HEAD" else first + body)


def begin(request: HttpMessage, response: HttpMessage, fields: Fields) -> Callable[[bytes], None]:
    """Send this head now. Returns what writes a piece of the body, and ends it when given an empty one."""
    connection = request.connection
    bodiless = request.method == "HEAD" or response.status in (101, 204, 304)
    unsized = not (bodiless or has_length(fields))
    if chunked := unsized and request.version == "1.1":
        fields = [*fields, "Transfer-Encoding: chunked"]
    elif unsized:
        request.keep_alive = False
    closing = [] if response.status == 101 else _closing(request)
    connection.write(head(f"HTTP/1.1 {response.status} {response.reason}", [*fields, *closing]))
    return (lambda piece: connection.write(chunk(piece))) if chunked else connection.write


def _closing(request: HttpMessage) -> Fields:
    request.keep_alive &= request.complete
    if request.keep_alive:
        return [] if request.version == "1.1" else ["Connection: keep-alive"]
    return ["Connection: close"]


class _Client(Connection):
    def __init__(self, handle: Handle, clients: "set[_Client]") -> None:
        super().__init__(httptools.HttpRequestParser)
        self._handle, self._clients = handle, clients
        self.busy = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._clients.add(self)
        self.task = asyncio.create_task(self._serve())
        self.task.add_done_callback(lambda _: self._clients.discard(self))

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.task.cancel()

    async def _serve(self) -> None:
        try:
            while not self.transport.is_closing():
                request = await self.next_message(IDLE_SECONDS)
                self.busy = True
                await self._handle(request)
                await self.drain()
                self.busy = False
                # Closing on unread data would reset the connection, and lose the response.
                until = time.monotonic() + _LINGER_SECONDS
                while (request.pieces or not request.complete) and time.monotonic() < until:
                    await request.read(_LINGER_SECONDS)
                if not request.keep_alive:
                    break
        except MalformedHttp as error:
            with suppress(OSError):
                respond(
                    HttpMessage(self), 400, "Bad Request", [], f"killcord cannot read this request: {error}.".encode()
                )
        except OSError:
            pass
        finally:
            self.transport.close()


async def serve(listener: socket.socket, handle: Handle, stop: asyncio.Event, grace: float) -> None:
    """Once `stop` is set, requests in flight get `grace` seconds to end."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, IDLE_SECONDS * 1000)
    clients: set[_Client] = set()
    server = await asyncio.get_running_loop().create_server(
        lambda: _Client(handle, clients), sock=listener, backlog=2048
    )
    await stop.wait()
    server.close()
    until = time.monotonic() + grace
    while any(client.busy for client in clients) and time.monotonic() < until:
        await asyncio.sleep(0.01)
    tasks = [client.task for client in clients]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
