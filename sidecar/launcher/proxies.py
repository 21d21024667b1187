"""Starting a proxy: in the foreground for `killcord proxy`, or beside the command of `killcord run`."""

import asyncio
import contextvars
import gc
import os
import select
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import uvloop

from killcord._client import client, sender
from killcord._runs.scope import Scope
from killcord.sidecar.launcher.on_demand import sidecar_for
from killcord.sidecar.listening import listen, require_token_beyond_loopback
from killcord.sidecar.proxy import upstreams
from killcord.sidecar.proxy.upstreams import Upstream
from killcord.sidecar.terminal import printable

_GRACE_SECONDS = 25


def run_proxy(pairs: list[str], host: str, port: int, data: Path, url: str | None, policy: Path | None) -> None:
    from killcord.sidecar.proxy import callers, server

    named = upstreams.parse(pairs)
    require_token_beyond_loopback(host, client.current().token)
    listener, address = listen(host, port)

    async def serve(sidecar: str) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        lines = [f"killcord's proxy is ready, with the sidecar at {sidecar}. Its base URLs:"]
        lines += [f"  {address}/{name}  for {upstream.url}" for name, upstream in named.items()]
        print(printable("\n".join(lines)), flush=True)
        gc.freeze()
        await server.serve(listener, callers.Callers(client.current(sidecar)), named, stop, _GRACE_SECONDS)

    with sidecar_for(data, url, policy) as sidecar:
        try:
            uvloop.run(serve(sidecar))
        finally:
            sender.flush_all(exiting=True)


@contextmanager
def beside_command(listener: socket.socket, secret: str, scope: Scope, named: Mapping[str, Upstream]) -> Iterator[None]:
    """The proxy is loaded when the command first connects, so that one that never does pays nothing for it."""
    ended, end = os.pipe()

    async def serve() -> None:
        from killcord.sidecar.proxy import callers, server

        stop = asyncio.Event()
        asyncio.get_running_loop().add_reader(ended, stop.set)
        own = callers.Callers(scope.client, (secret, scope.run_id), scope.fail_open)
        await server.serve(listener, own, named, stop, grace=0.05)

    def wait_and_serve() -> None:
        with listener:
            if ended not in select.select([listener.fileno(), ended], [], [])[0]:
                uvloop.run(serve())

    thread = threading.Thread(target=wait_and_serve, name="killcord-proxy", daemon=True)
    contextvars.Context().run(thread.start)
    try:
        yield
    finally:
        os.close(end)
        thread.join()
        os.close(ended)
