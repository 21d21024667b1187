"""Serves the proxy on a socket until it is told to stop."""

import asyncio
import logging
import socket
from collections.abc import Mapping
from typing import Any

import aiohttp
from aiohttp import web

from killcord._runs import context
from killcord.sidecar.proxy.callers import Callers
from killcord.sidecar.proxy.handler import Handler
from killcord.sidecar.proxy.upstreams import Upstream

STALLED_SECONDS = 300
_CONNECT_SECONDS = 30
_HEADER_BYTES = 64 << 10

# aiohttp logs a malformed request with its bytes, which may be a key's.
_silent = logging.getLogger(f"{__name__}.aiohttp")
_silent.disabled = True


async def serve(
    listener: socket.socket, callers: Callers, upstreams: Mapping[str, Upstream], stop: asyncio.Event, grace: float
) -> None:
    """Calls in flight get `grace` seconds to end, and are then charged as interrupted."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_SECONDS * 1000)
    sizes: dict[str, Any] = {"max_line_size": _HEADER_BYTES, "max_field_size": _HEADER_BYTES}
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        **sizes,
    )
    # This process may be inside a run itself, whose gate must not hold the same calls again.
    with context.guarded(None):
        async with session:
            handler = Handler(callers, upstreams, session)
            server = web.Server(
                handler, handler_cancellation=True, auto_decompress=False, access_log=None, logger=_silent, **sizes
            )
            runner = web.ServerRunner(server, shutdown_timeout=grace)
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=2048).start()
                await stop.wait()
            finally:
                await runner.cleanup()
