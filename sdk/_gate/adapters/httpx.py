"""Hooks the gate into the transports of httpx2 and httpx, below every client, retry and fallback."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from killcord._client.mode import ASYNC, SYNC, Mode, run_sync
from killcord._gate.adapters import httpx_baggage, httpx_streams
from killcord._gate.exchange import Exchange
from killcord._gate.providers import table
from killcord._gate.requests import ModelRequest
from killcord._runs import context
from killcord._runs.scope import Scope


def send(http: Any, original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (scope := context.current()):
        return original(*args, **kwargs)
    return run_sync(_guard(SYNC, scope, http, original, *args, **kwargs))


async def asend(http: Any, original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (scope := context.current()):
        return await original(*args, **kwargs)
    return await _guard(ASYNC, scope, http, original, *args, **kwargs)


async def _guard(mode: Mode, scope: Scope, http: Any, original: Callable[[Any], Any], request: Any) -> Any:
    url, covering, model = request.url, context.open_guard(), None
    if request.method == "POST" and not covering and (api := table.api_at(url.path)):
        model = ModelRequest.parse(api, url.host, url.path, request.read() if mode is SYNC else await request.aread())
    if not model:
        if not (covering or table.provider_at(url.host)):
            return await mode.result(original(httpx_baggage.passed_on(http, request)))
        with context.guarded(covering.call_id if covering else None):
            return await mode.result(original(httpx_baggage.stripped(http, request)))
    exchange = Exchange(mode, scope, http, request, model)
    while True:
        outgoing = httpx_baggage.stripped(http, request, await exchange.reserve())
        with exchange.sending():
            response = await mode.result(original(outgoing))
            if httpx_streams.is_stream(response):
                return httpx_streams.relay(exchange, response)
            try:
                raw = b"".join(response.stream if mode is SYNC else [chunk async for chunk in response.stream])
            finally:
                await mode.result(response.stream.close() if mode is SYNC else response.stream.aclose())
        if reply := await exchange.receive(response, raw):
            return reply


def choose_transport(http: Any, original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Wrap a custom transport, such as one over aiohttp, in the gate.

    One that wraps a stock transport, as a retrying one does, is left alone, so that each of its attempts is guarded.
    """
    transport, stock = original(*args, **kwargs), (http.HTTPTransport, http.AsyncHTTPTransport)
    if isinstance(transport, stock) or not context.current() or not table.api_at((args or [kwargs["url"]])[0].path):
        return transport
    if any(isinstance(part, stock) for part in getattr(transport, "__dict__", {}).values()):
        return transport
    return SimpleNamespace(
        handle_request=lambda request: send(http, transport.handle_request, None, (request,), {}),
        handle_async_request=lambda request: asend(http, transport.handle_async_request, None, (request,), {}),
    )
