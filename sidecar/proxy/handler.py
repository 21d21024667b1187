"""One request's way through the proxy."""

import asyncio
import logging
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp
from aiohttp import web
from pydantic import ValidationError
from yarl import URL

from killcord._client.client import Ask
from killcord._client.mode import ASYNC
from killcord._gate import bodies
from killcord._gate.exchange import Exchange, Relay
from killcord._gate.providers import table
from killcord._gate.requests import CALL_HEADER, Edits, ModelRequest, without_our_baggage
from killcord._gate.target import Headers, Target, headers_of, split
from killcord.errors import KillcordError, SidecarRefused, SidecarUnavailable
from killcord.protocol.budget_api import Decision, PassCall
from killcord.protocol.redaction import error_text
from killcord.sidecar.proxy import websockets
from killcord.sidecar.proxy.callers import Callers
from killcord.sidecar.proxy.errors import ProxyError, is_codex
from killcord.sidecar.proxy.upstreams import Network, Upstream

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 << 20
MAX_ALL_BODIES_BYTES = 512 << 20
BODY_SECONDS = 60
_PARSED_IN_A_THREAD = 256 << 10
_NAME_AND_REST = re.compile(r"/([^/?]*)(.*)", re.S)
_OF_ONE_HOP = {"connection", "expect", "host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_OF_ONE_HOP |= {"proxy-authenticate", "proxy-authorization", "proxy-connection"}
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class Handler:
    def __init__(self, callers: Callers, upstreams: Mapping[str, Upstream], session: aiohttp.ClientSession) -> None:
        self._callers, self._upstreams, self._session = callers, upstreams, session
        self._network = Network()
        self._buffered = 0

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = headers_of(request.headers.items())
        try:
            return await self._serve(request, headers)
        except Exception as error:
            return _explain(error).response(split(f"http://host{request.raw_path}")[2], headers)

    async def _serve(self, request: web.BaseRequest, headers: Headers) -> web.StreamResponse:
        if request.raw_path == "/healthz":
            return web.json_response({"status": "ok"})
        path, bound = self._callers.admit(request.raw_path, headers)
        target = Target.of(request.method, self._url(path, headers), headers, named=True)
        if headers.get("upgrade", "").lower() == "websocket":
            if is_codex(headers):
                raise ProxyError(426, "use_http", "Budgets are hard only over HTTP, so Codex falls back to that.")
            connect = self._session.ws_connect
            options = self._options(request, target, Edits(None, without_our_baggage(headers)))
            return await websockets.relay(request, self._callers.identify(headers, bound), target, connect, options)
        routes = table.routes(target)
        if routes and int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large()
        if headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not routes or await self._is_held(target):
            return await self._pass(request, target, request.content if request.body_exists else None)
        caller = self._callers.identify(headers, bound)
        with self._room() as take:
            data = await _read(request, take)
            if len(data) > _PARSED_IN_A_THREAD or "content-encoding" in headers:
                model = await asyncio.to_thread(ModelRequest.parse, routes, target, data)
            else:
                model = ModelRequest.parse(routes, target, data)
            if not model:
                return await self._pass(request, target, data)

            async def send(edits: Edits) -> _Response:
                return _Response(await self._send(request, target, edits, edits.body or data))

            response, body = await Exchange(ASYNC, caller, model).run(
                send, lambda error: isinstance(error, _NEVER_SENT)
            )
            real = response.real
            if isinstance(body, bytes):
                return web.Response(
                    status=real.status, reason=real.reason, headers=_end_to_end(real.headers), body=body
                )
            response.room = None
            try:
                return await _stream(request, real, body.read, body)
            finally:
                await body.close()

    def _url(self, path: str, headers: Headers) -> str:
        found = _NAME_AND_REST.fullmatch(path)
        if not (found and (upstream := self._upstreams.get(found[1]))):
            names = ", ".join(f"/{name}" for name in self._upstreams)
            raise ProxyError(404, "unknown_upstream", f"The base URL must end in an upstream's name: {names}.")
        if not (url := upstream.url_for(found[2], headers)):
            raise ProxyError(400, "invalid_request", "A path may have no `.` or `..` segment, and no fragment.")
        return url

    async def _is_held(self, target: Target) -> bool:
        """Whether the caller's own gate holds this call."""
        if call_id := target.headers.get(CALL_HEADER):
            ask = Ask("/v1/calls/pass", PassCall(id=call_id, provider=table.server_of(target)), Decision)
            with suppress(SidecarRefused, *([SidecarUnavailable] if self._callers.fail_open else [])):
                return bool(await self._callers.client.ask(ASYNC, ask))
        return False

    @contextmanager
    def _room(self) -> Iterator[Callable[[int], None]]:
        """Counts a request's bytes, for as long as it is in flight, against the memory that all may use."""
        taken = 0

        def take(size: int) -> None:
            nonlocal taken
            taken, self._buffered = taken + size, self._buffered + size
            if taken > MAX_BODY_BYTES:
                raise _too_large()
            if self._buffered > MAX_ALL_BODIES_BYTES:
                raise ProxyError(503, "busy", "Too many large requests are in flight. Try again in a moment.")

        try:
            yield take
        finally:
            self._buffered -= taken

    async def _pass(
        self, request: web.BaseRequest, target: Target, body: bytes | AsyncIterable[bytes] | None
    ) -> web.StreamResponse:
        headers = without_our_baggage(target.headers)
        if any(table.may_be_proxied(route, target) for route in table.routes(target)):
            headers[CALL_HEADER] = target.headers.get(CALL_HEADER)
        async with await self._send(request, target, Edits(None, headers), body) as real:
            return await _stream(request, real, real.content.readany)

    def _send(
        self, request: web.BaseRequest, target: Target, edits: Edits, body: object
    ) -> Awaitable[aiohttp.ClientResponse]:
        options = self._options(request, target, edits)
        return self._session.request(target.method, data=body, allow_redirects=False, **options)

    def _options(self, request: web.BaseRequest, target: Target, edits: Edits) -> dict[str, Any]:
        headers = [
            (name, value)
            for name, value in _end_to_end(request.headers)
            if (lowered := name.lower()) not in edits.headers and not lowered.startswith("killcord-")
        ]
        return {
            "url": URL(target.url, encoded=True),
            "headers": headers + [(name, value) for name, value in edits.headers.items() if value is not None],
            "proxy": self._network.proxy_for(target.url, target.host, target.port),
            "ssl": self._network.trust if target.url.startswith("https") else True,
        }


class _Response:
    def __init__(self, real: aiohttp.ClientResponse) -> None:
        self.real, self.status = real, real.status
        self.headers: Headers = headers_of(real.headers.items())
        self.room: int | None = bodies.MAX_DECOMPRESSED
        """None for a stream, of which only a piece is in memory."""

    async def read(self) -> bytes:
        piece = await self.real.content.readany()
        if self.room is not None and (room := self.room - len(piece)) < 0:
            raise ProxyError(
                502, "too_large", f"The provider's reply is larger than {bodies.MAX_DECOMPRESSED >> 20} MiB."
            )
        self.room = None if self.room is None else room
        return piece

    async def close(self) -> None:
        self.real.close()


async def _read(request: web.BaseRequest, take: Callable[[int], None]) -> bytes:
    pieces = [request.content.read_nowait()]
    take(len(pieces[0]))
    while not request.content.at_eof():
        try:
            pieces.append(await asyncio.wait_for(request.content.readany(), BODY_SECONDS))
        except TimeoutError:
            raise ProxyError(408, "timeout", f"The request's body paused for {BODY_SECONDS} s.") from None
        take(len(pieces[-1]))
    return b"".join(pieces)


async def _stream(
    request: web.BaseRequest,
    real: aiohttp.ClientResponse,
    read: Callable[[], Awaitable[bytes]],
    relay: Relay | None = None,
) -> web.StreamResponse:
    """The next piece is read only when the client has taken the last, so a slow client slows its provider."""
    outdated = ("content-length", *relay.outdated) if relay else ()
    response = web.StreamResponse(status=real.status, reason=real.reason, headers=_end_to_end(real.headers, outdated))
    await response.prepare(request)
    try:
        while piece := await read():
            if relay and request.transport and request.transport.get_write_buffer_size():
                with relay.exchange.reservation.interruptible():
                    await response.write(piece)
            else:
                await response.write(piece)
    except Exception as error:
        last = ProxyError.of(error).event(relay) if relay and isinstance(error, KillcordError) else None
        if last and request.transport and not request.transport.get_write_buffer_size():
            await response.write(last)
        elif request.transport:
            # A stream that ended in good order would be taken for a whole reply.
            request.transport.abort() if request.transport.get_write_buffer_size() else request.transport.close()
    return response


def _end_to_end(headers: Mapping[str, str], outdated: Iterable[str] = ()) -> list[tuple[str, str]]:
    named = headers.get("Connection", "").lower().replace(",", " ").split()
    dropped = _OF_ONE_HOP.union(named, outdated) if named or outdated else _OF_ONE_HOP
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def _too_large() -> ProxyError:
    return ProxyError(413, "too_large", f"A model request may have at most {MAX_BODY_BYTES >> 20} MiB.")


def _explain(error: Exception) -> ProxyError:
    if isinstance(error, ProxyError):
        return error
    if isinstance(error, KillcordError):
        return ProxyError.of(error)
    if isinstance(error, ValidationError):
        mistake = error.errors()[0]
        place = ".".join(map(str, mistake["loc"][:1]))
        return ProxyError(400, "invalid_request", f"Check the request's Killcord- headers. {place}: {mistake['msg']}.")
    if isinstance(error, aiohttp.ClientConnectorError):
        return ProxyError(502, "upstream_unreachable", error_text(error))
    # Other errors may quote the request's address, which can hold a key.
    if isinstance(error, aiohttp.ClientError | OSError):
        return ProxyError(502, "upstream_failed", f"The request to the provider failed with {type(error).__name__}.")
    log.error("The proxy failed: %s", error_text(error))
    return ProxyError(500, "unexpected", f"The proxy failed with {type(error).__name__}. Its log has the cause.")
