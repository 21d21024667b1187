"""Every change that the shim makes to the host process. Outside a run, each wrapper only passes its call along."""

import threading
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Patch(NamedTuple):
    module: str
    """It is patched when the program imports it, and is never imported for this."""
    methods: str
    wrapper: str
    """A wrapt wrapper, by name: it is loaded only when the shim is switched on."""
    takes_module: bool = False


_THREADS, _HTTPX = "_runs.propagation:", "_gate.adapters.httpx:"
_INTERRUPTIBLE = "_gate.interruption:on_socket"

PATCHES = (
    Patch("opentelemetry.sdk.trace", "Span.start", "_runs.tracing:start_span"),
    Patch("opentelemetry.sdk.trace", "Span.end", "_runs.tracing:end_span"),
    Patch("threading", "Thread.start", _THREADS + "start_thread"),
    Patch("concurrent.futures.thread", "ThreadPoolExecutor.submit", _THREADS + "submit"),
    Patch("concurrent.futures.process", "ProcessPoolExecutor.submit", _THREADS + "submit"),
    Patch("multiprocessing.process", "BaseProcess.start", _THREADS + "start_process"),
    Patch("multiprocessing.pool", "Pool.__init__", _THREADS + "outside_runs"),
    Patch(
        "multiprocessing.pool", "Pool.apply_async Pool._map_async Pool.imap Pool.imap_unordered", _THREADS + "submit"
    ),
    Patch("subprocess", "Popen.__init__", _THREADS + "popen"),
    *(
        patch
        for httpx, httpcore in (("httpx2", "httpcore2._backends.sync"), ("httpx", "httpcore._backends.sync"))
        for patch in (
            Patch(httpx, "HTTPTransport.handle_request", _HTTPX + "send", True),
            Patch(httpx, "AsyncHTTPTransport.handle_async_request", _HTTPX + "asend", True),
            Patch(httpx, "Client._transport_for_url AsyncClient._transport_for_url", _HTTPX + "choose_transport", True),
            Patch(
                httpcore, "SyncStream.read SyncStream.write TLSinTLSStream.read TLSinTLSStream.write", _INTERRUPTIBLE
            ),
        )
    ),
)
FOR_EXPLICIT_CALLS = (
    Patch("http.client", "HTTPConnection.send", _INTERRUPTIBLE),
    Patch("socket", "SocketIO.readinto", _INTERRUPTIBLE),
)
"""Made at the first `killcord.call`. urllib, requests and boto3 are built on these."""

_lock = threading.RLock()
_installed: set[int] = set()


def install(patches: tuple[Patch, ...] = PATCHES) -> None:
    """Guard the calls of runs that reach this process from outside. Entering a run does this by itself."""
    if id(patches) in _installed:
        return
    import wrapt

    wrappers = [resolve_name(f"killcord.{patch.wrapper}") for patch in patches]
    with _lock:
        if id(patches) not in _installed:
            for patch, wrapper in zip(patches, wrappers, strict=True):
                wrapt.register_post_import_hook(partial(_apply, patch, wrapper), patch.module)
            _installed.add(id(patches))


def _apply(patch: Patch, wrapper: Any, _: object) -> None:
    import wrapt

    # Another thread may still be importing it, and this waits for that.
    module = import_module(patch.module)
    for method in patch.methods.split():
        owner, _, name = method.partition(".")
        # A private method may be gone from a later release.
        if hasattr(getattr(module, owner), name):
            wrapt.wrap_function_wrapper(module, method, partial(wrapper, module) if patch.takes_module else wrapper)
