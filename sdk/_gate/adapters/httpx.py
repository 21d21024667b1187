"""Where the gate stands: in the transports of httpx2 and httpx, below every client, retry and fallback."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

from killcord._gate import interruption
from killcord._gate.adapters import httpx_baggage, httpx_streams
from killcord._gate.exchange import Exchange
from killcord._gate.providers import table
from killcord._gate.providers.table import Api
from killcord._gate.requests import ModelRequest
from killcord._runs import context
from killcord._runs.scope import Scope
from killcord.patching import when_imported, wrap


def _api(request: Any) -> Api | None:
    return table.api_at(request.url.path) if request.method == "POST" and not context.open_guard() else None


def _exchange(scope: Scope, http: Any, request: Any, api: Api, data: bytes) -> Exchange | None:
    model = ModelRequest.parse(api, request.url.host, request.url.path, data)
    return Exchange(scope, http, request, model) if model else None


def _goes_to_a_provider(request: Any) -> bool:
    return bool(context.open_guard() or table.provider_at(request.url.host))


def _privately() -> AbstractContextManager[None]:
    guard = context.open_guard()
    return context.guarded(guard.call_id if guard else None)


def _send(http: Any, original: Callable[[Any, Any], Any], transport: Any, request: Any) -> Any:
    if not (scope := context.current()):
        return original(transport, request)
    if not (api := _api(request)) or not (exchange := _exchange(scope, http, request, api, request.read())):
        if not _goes_to_a_provider(request):
            return original(transport, httpx_baggage.passed_on(http, request))
        with _privately():
            return original(transport, httpx_baggage.stripped(http, request))
    while True:
        outgoing = scope.client.drive(exchange.reserve())
        with exchange.sending(exchange.reservation.interrupter.blocking()):
            response = original(transport, outgoing)
            if httpx_streams.is_stream(response):
                return httpx_streams.relay(exchange, response, httpx_streams.SyncStream)
            try:
                raw = b"".join(response.stream)
            finally:
                response.stream.close()
        if reply := scope.client.drive(exchange.receive(response, raw)):
            return reply


async def _asend(http: Any, original: Callable[[Any, Any], Awaitable[Any]], transport: Any, request: Any) -> Any:
    if not (scope := context.current()):
        return await original(transport, request)
    if not (api := _api(request)) or not (exchange := _exchange(scope, http, request, api, await request.aread())):
        if not _goes_to_a_provider(request):
            return await original(transport, httpx_baggage.passed_on(http, request))
        with _privately():
            return await original(transport, httpx_baggage.stripped(http, request))
    while True:
        outgoing = await scope.client.adrive(exchange.reserve())
        with exchange.sending(exchange.reservation.interrupter.awaiting()):
            response = await original(transport, outgoing)
            if httpx_streams.is_stream(response):
                return httpx_streams.relay(exchange, response, httpx_streams.AsyncStream)
            try:
                raw = b"".join([chunk async for chunk in response.stream])
            finally:
                await response.stream.aclose()
        if reply := await scope.client.adrive(exchange.receive(response, raw)):
            return reply


def _choose_transport(http: Any, original: Callable[[Any, Any], Any], client: Any, url: Any) -> Any:
    """A transport of someone else's, such as one over aiohttp, is guarded from outside.

    One that wraps a stock transport, as a retrying one does, is left alone, so that each of its attempts is guarded.
    """
    transport, stock = original(client, url), (http.HTTPTransport, http.AsyncHTTPTransport)
    if isinstance(transport, stock) or not context.current() or not table.api_at(url.path):
        return transport
    if any(isinstance(part, stock) for part in getattr(transport, "__dict__", {}).values()):
        return transport
    return SimpleNamespace(
        handle_request=partial(_send, http, lambda own, request: own.handle_request(request), transport),
        handle_async_request=partial(_asend, http, lambda own, request: own.handle_async_request(request), transport),
    )


def _patch_transports(http: Any) -> None:
    wrap(http.HTTPTransport, "handle_request", partial(_send, http))
    wrap(http.AsyncHTTPTransport, "handle_async_request", partial(_asend, http))
    for client in (http.Client, http.AsyncClient):
        if hasattr(client, "_transport_for_url"):
            wrap(client, "_transport_for_url", partial(_choose_transport, http))


def _patch_sockets(backend: Any) -> None:
    for stream in (backend.SyncStream, backend.TLSinTLSStream):
        interruption.make_interruptible(stream, "read", "_sock")
        interruption.make_interruptible(stream, "write", "_sock")


def install() -> None:
    for http, core in (("httpx2", "httpcore2"), ("httpx", "httpcore")):
        when_imported(http, _patch_transports)
        when_imported(f"{core}._backends.sync", _patch_sockets)
