"""One request's way through the proxy."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import partial

from killcord._client.client import Ask
from killcord._client.mode import ASYNC
from killcord._gate.estimates import terms
from killcord._gate.exchange import Exchange
from killcord._gate.holding.corrections import Retrieval
from killcord._gate.holding.unsent import raised_in
from killcord._gate.providers import table
from killcord._gate.relay import read_whole
from killcord._gate.requests import CALL_HEADER, Edits, ModelRequest, without_our_baggage
from killcord._gate.target import Headers, RequestHead, split
from killcord._runs.decisions import decide
from killcord.errors import SidecarRefused, SidecarUnavailable
from killcord.protocol.budget_api import Bypass, Decision, PassCall
from killcord.sidecar.proxy import errors
from killcord.sidecar.proxy.callers import Callers, ProxyCaller
from killcord.sidecar.proxy.errors import ProxyError, is_codex
from killcord.sidecar.proxy.forward import Forward
from killcord.sidecar.proxy.http import server
from killcord.sidecar.proxy.http.client import Server, Unreachable
from killcord.sidecar.proxy.http.connection import HttpMessage
from killcord.sidecar.proxy.responses import UpstreamResponse, stream, tunnel
from killcord.sidecar.proxy.upstreams import Upstream

MAX_BODY_BYTES = 64 << 20
MAX_ALL_BODIES_BYTES = 512 << 20
_PARSED_IN_A_THREAD = 256 << 10
_NAME_AND_REST = re.compile(r"/([^/?]*)(.*)", re.S)
_TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout", "x-server-timeout")
_USUAL_TIMEOUT = 60
_UPGRADE = {"connection": "Upgrade", "upgrade": "websocket"}


class Handler:
    def __init__(self, callers: Callers, upstreams: Mapping[str, Upstream]) -> None:
        self._callers, self._upstreams = callers, upstreams
        self._servers: dict[str, Server] = {}
        self._buffered: dict[HttpMessage, int] = {}
        self._all_buffered = 0

    async def __call__(self, request: HttpMessage) -> None:
        try:
            await self._serve(request)
        except Exception as error:
            errors.explain(error).send(request, split(f"http://host{request.target}")[2])
        finally:
            self._all_buffered -= self._buffered.pop(request, 0)

    async def _serve(self, request: HttpMessage) -> None:
        headers = request.headers
        if request.target == "/healthz":
            return server.respond(request, 200, "OK", ["Content-Type: application/json"], b'{"status":"ok"}')
        path, bound = self._callers.admit(request.target, headers)
        target = RequestHead.of(request.method, self._url(path, headers), headers, named=True)
        if request.method == "GET" and headers.get("upgrade", "").lower() == "websocket":
            if is_codex(headers):
                raise ProxyError(426, "use_http", "Budgets are hard only over HTTP, so Codex falls back to that.")
            send = partial(
                self._send,
                Forward(request, target, self._servers),
                Edits(None, without_our_baggage(headers) | _UPGRADE),
                b"",
            )
            return await tunnel(request, self._callers.identify(headers, bound), target, send)
        routes = table.routes(target)
        if routes and int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large()
        if headers.get("expect", "").lower() == "100-continue":
            request.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not routes or (CALL_HEADER in headers and await self._is_held(target)):
            if request.complete:
                return await self._pass(request, target, await request.read())
            return await self._pass(request, target, _pieces(request))
        caller, data = self._callers.identify(headers, bound), await self._read(request)
        if len(data) > _PARSED_IN_A_THREAD or "content-encoding" in headers:
            model = await asyncio.to_thread(ModelRequest.parse, routes, target, data)
        else:
            model = ModelRequest.parse(routes, target, data)
        return await (self._guard(request, caller, model, data) if model else self._pass(request, target, data))

    def _url(self, path: str, headers: Headers) -> str:
        found = _NAME_AND_REST.fullmatch(path)
        if not (found and (upstream := self._upstreams.get(found[1]))):
            names = ", ".join(f"/{name}" for name in self._upstreams)
            raise ProxyError(404, "unknown_upstream", f"The base URL must end in an upstream's name: {names}.")
        if not (url := upstream.url_for(found[2], headers)):
            raise ProxyError(400, "invalid_request", "A path may have no `.` or `..` segment, and no fragment.")
        return url

    async def _is_held(self, target: RequestHead) -> bool:
        """Whether the caller's own gate holds this call."""
        asked = PassCall(id=target.headers[CALL_HEADER], **terms.of_server(target))
        with suppress(SidecarRefused, *([SidecarUnavailable] if self._callers.fail_open else [])):
            return bool(await self._callers.client.ask(ASYNC, Ask("/v1/calls/pass", asked, Decision)))
        return False

    async def _read(self, request: HttpMessage) -> bytes:
        """Its bytes count, for as long as it is in flight, against the memory that all requests may use."""
        pieces: list[bytes] = []
        while request.pieces or not request.complete:
            pieces.append(piece := await request.read(server.IDLE_SECONDS))
            self._all_buffered += len(piece)
            size = self._buffered[request] = self._buffered.get(request, 0) + len(piece)
            if size > MAX_BODY_BYTES:
                raise _too_large()
            if self._all_buffered > MAX_ALL_BODIES_BYTES:
                raise ProxyError(503, "busy", "Too many large requests are in flight. Try again in a moment.")
        return b"".join(pieces)

    async def _guard(self, request: HttpMessage, caller: ProxyCaller, model: ModelRequest, data: bytes) -> None:
        forward = Forward(request, model.target, self._servers)
        # This runs while the sidecar decides.
        asyncio.get_running_loop().call_soon(forward.prepare)
        response, body = await Exchange(ASYNC, caller, model, partial(_timeout, request.headers)).run(
            lambda edits: self._send(forward, edits, edits.body or data), _was_never_sent
        )
        if isinstance(body, bytes):
            if response.leads_away:
                where = f"{response.leads_away[:200]}, by a redirect"
                await decide(ASYNC, caller.scope, "/v1/bypasses", Bypass(run_id=caller.scope.run_id, where=where))
            return response.send(request, body)
        return await stream(request, response, body)

    async def _pass(self, request: HttpMessage, target: RequestHead, body: bytes | AsyncIterator[bytes]) -> None:
        headers = without_our_baggage(target.headers)
        if any(table.may_be_proxied(route, target) for route in table.routes(target)):
            headers[CALL_HEADER] = target.headers.get(CALL_HEADER)
        response = await self._send(Forward(request, target, self._servers), Edits(None, headers), body)
        retrieval = Retrieval.of(target, self._callers.client)
        if not (retrieval and retrieval.is_whole(response.status, response.headers)):
            return await stream(request, response, None)
        retrieval.read(raw := await read_whole(response), response.headers)
        return response.send(request, raw)

    async def _send(self, forward: Forward, edits: Edits, body: bytes | AsyncIterator[bytes]) -> UpstreamResponse:
        request, target, response = forward.request, forward.target, await forward.send(edits, body)
        if 300 <= response.status < 400 and "location" in response.headers:
            path, _ = self._callers.admit(request.target, request.headers)
            name = re.split("[/?]", path)[1]
            response.redirect_within(
                target.url, self._upstreams[name].url, f"{request.target.removesuffix(path)}/{name}"
            )
        return response


async def _pieces(request: HttpMessage) -> AsyncIterator[bytes]:
    while piece := await request.read(server.IDLE_SECONDS):
        yield piece


def _was_never_sent(error: BaseException) -> bool:
    return isinstance(error, Unreachable) or raised_in(error, [Server.connect.__qualname__])


def _timeout(headers: Headers) -> float:
    """Half of the client's own, since that must cover the reply too."""
    for name in _TIMEOUT_HEADERS:
        with suppress(ValueError):
            if name in headers and 0 < (seconds := float(headers[name])) < math.inf:
                return seconds / 2
    return _USUAL_TIMEOUT / 2


def _too_large() -> ProxyError:
    return ProxyError(413, "too_large", f"A model request may have at most {MAX_BODY_BYTES >> 20} MiB.")
