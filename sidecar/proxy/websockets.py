"""A live session over a WebSocket. It is one step, a kill ends it, and its tokens are not seen."""

import asyncio
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web

from killcord._client.mode import ASYNC
from killcord._gate.providers import table
from killcord._gate.reservation import Reservation
from killcord._gate.target import Target
from killcord._gate.values import name
from killcord._runs.decisions import decide
from killcord.errors import BudgetExceeded
from killcord.protocol.budget_api import Bypass
from killcord.sidecar.proxy.callers import Caller
from killcord.sidecar.proxy.errors import ProxyError

_MAX_MESSAGE_BYTES = 64 << 20
Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay(
    request: web.BaseRequest, caller: Caller, target: Target, connect: Callable[..., Any], options: dict[str, Any]
) -> web.StreamResponse:
    options["headers"] = [pair for pair in options["headers"] if not pair[0].lower().startswith("sec-websocket-")]
    offered = target.headers.get("sec-websocket-protocol", "").replace(",", " ").split()
    model, scope = name(request.query.get("model")), caller.scope
    step = Reservation(ASYNC, caller, "realtime", model=model, provider=table.server_of(target))
    await step.reserve()
    try:
        upstream = await connect(protocols=offered, max_msg_size=_MAX_MESSAGE_BYTES, **options)
    except BaseException as error:
        step.abandon(answered=False)
        if isinstance(error, aiohttp.WSServerHandshakeError):
            raise ProxyError(
                max(error.status, 400), "upstream_refused", "The provider refused the WebSocket."
            ) from None
        raise
    client = web.WebSocketResponse(protocols=[upstream.protocol or ""], max_msg_size=_MAX_MESSAGE_BYTES)
    try:
        where = f"{target.host} over a WebSocket"
        await decide(ASYNC, scope, "/v1/bypasses", Bypass(run_id=scope.run_id, where=where[-256:]))
        await client.prepare(request)
        with step.interruptible():
            await asyncio.gather(_copy(client, upstream), _copy(upstream, client))
    except BudgetExceeded as kill:
        await client.close(code=aiohttp.WSCloseCode.POLICY_VIOLATION, message=f"killcord: {kill.reason}".encode())
    finally:
        step.abandon()
        await upstream.close()
    return client


async def _copy(source: Socket, sink: Socket) -> None:
    while (message := await source.receive()).type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
        await (sink.send_str if message.type is aiohttp.WSMsgType.TEXT else sink.send_bytes)(message.data)
    if message.type is aiohttp.WSMsgType.CLOSE:
        await sink.close(code=message.data or aiohttp.WSCloseCode.OK, message=(message.extra or "").encode())
    elif message.type is not aiohttp.WSMsgType.CLOSING:
        await sink.close(code=aiohttp.WSCloseCode.GOING_AWAY)
