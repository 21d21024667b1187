"""Every change that the shim makes to the host process. Outside a run, each wrapper only passes its call along."""

import threading
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NamedTuple

import wrapt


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
_wrapped: dict[tuple[type, str], tuple[Any, object]] = {}
"""By class and method: our wrapper, and what the class held when it was last checked."""


def install(patches: tuple[Patch, ...] = PATCHES) -> None:
    """Guard the calls of runs that reach this process from outside. Entering a run does this by itself."""
    # Another library that undoes its own patch, as `mock.patch` does, can take ours with it.
    for (owner, name), (wrapper, seen) in _wrapped.copy().items():
        if vars(owner).get(name) is not seen:
            _wrap(owner, name, wrapper)
    if id(patches) in _installed:
        return
    wrappers = [resolve_name(f"killcord.{patch.wrapper}") for patch in patches]
    with _lock:
        if id(patches) not in _installed:
            for patch, wrapper in zip(patches, wrappers, strict=True):
                wrapt.register_post_import_hook(partial(_apply, patch, wrapper), patch.module)
            _installed.add(id(patches))


def _apply(patch: Patch, wrapper: Any, _: object) -> None:
    # Another thread may still be importing it, and this waits for that.
    module = import_module(patch.module)
    for owner, name in (method.split(".") for method in patch.methods.split()):
        # A private method may be gone from a later release.
        if hasattr(getattr(module, owner), name):
            _wrap(getattr(module, owner), name, partial(wrapper, module) if patch.takes_module else wrapper)


def _wrap(owner: type, name: str, wrapper: Any) -> None:
    """Two threads may both wrap it, which is harmless: each wrapper can run inside itself."""
    layer = vars(owner).get(name)
    while layer is not None and getattr(layer, "_self_wrapper", None) is not wrapper:
        layer = getattr(layer, "__wrapped__", None)
    if layer is None:
        wrapt.wrap_function_wrapper(owner, name, wrapper)
    _wrapped[owner, name] = wrapper, vars(owner).get(name)
