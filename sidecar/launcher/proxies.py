"""Starting a proxy: in the foreground for `killcord proxy`, or beside the command of `killcord run`."""

import asyncio
import contextvars
import gc
import resource
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import uvloop

from killcord._client import client, sender
from killcord._runs import context
from killcord._runs.scope import Scope
from killcord.sidecar.launcher.on_demand import sidecar_for
from killcord.sidecar.listening import listen, require_token_beyond_loopback
from killcord.sidecar.proxy import upstreams
from killcord.sidecar.proxy.callers import Callers
from killcord.sidecar.proxy.handler import Handler
from killcord.sidecar.proxy.http import server
from killcord.sidecar.proxy.network import for_one_loop
from killcord.sidecar.proxy.upstreams import Upstream
from killcord.sidecar.terminal import printable

_GRACE_SECONDS = 25


def run_proxy(pairs: list[str], host: str, port: int, data: Path, url: str | None, policy: Path | None) -> None:
    named = upstreams.parse(pairs)
    require_token_beyond_loopback(host, client.current().token)
    listener, address = listen(host, port)
    # Each call in flight has two sockets.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def serve(sidecar: str) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        lines = [f"killcord's proxy is ready, with the sidecar at {sidecar}. Its base URLs:"]
        lines += [f"  {address}/{name}  for {upstream.url}" for name, upstream in named.items()]
        print(printable("\n".join(lines)), flush=True)
        gc.freeze()
        gc.set_threshold(20_000)
        await _serve(listener, Callers(for_one_loop(client.current(sidecar))), named, stop, _GRACE_SECONDS)

    with sidecar_for(data, url, policy) as sidecar:
        uvloop.run(serve(sidecar))
        sender.flush_all(exiting=True)


@contextmanager
def beside_command(listener: socket.socket, secret: str, scope: Scope, named: Mapping[str, Upstream]) -> Iterator[None]:
    """When the block ends, each of the command's calls has been settled."""
    loop, stop = uvloop.new_event_loop(), asyncio.Event()
    callers = Callers(for_one_loop(scope.client), (secret, scope.run_id), scope.fail_open)

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(_serve(listener, callers, named, stop, grace=0.05))

    thread = threading.Thread(target=serve, name="killcord-proxy", daemon=True)
    contextvars.Context().run(thread.start)
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        sender.to(callers.client).leave(exiting=True)


async def _serve(
    listener: socket.socket, callers: Callers, named: Mapping[str, Upstream], stop: asyncio.Event, grace: float
) -> None:
    # This process may be inside a run itself, which must not take these calls for its own.
    with context.guarded(None):
        await server.serve(listener, Handler(callers, named), stop, grace)
