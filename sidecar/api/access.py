"""Who may do what. Agents spend; only operators can raise a limit or lift a kill; other sites' pages can do neither."""

import asyncio
from dataclasses import dataclass
from functools import partial
from hmac import compare_digest
from urllib.parse import unquote

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from killcord.protocol import run_tokens
from killcord.sidecar.api import confinement
from killcord.sidecar.api.budgets import CONFINED
from killcord.sidecar.api.fast_path import again
from killcord.sidecar.api.problems import ApiError, translate
from killcord.sidecar.listening import is_from_another_site, names_loopback
from killcord.storage.database import Database, Unavailable

MAX_JSON_BYTES = 8 << 20
_PUBLIC = ("/", "/healthz", "/openapi.json")
_OTLP = ("/v1/traces", "/v1/logs", "/v1/metrics")


@dataclass(frozen=True)
class Access:
    operator_token: str
    agent_token: str | None
    """Without one the sidecar listens on loopback only, and any local program is an agent."""

    def admits_agent(self, authorization: str | None) -> bool:
        return self.agent_token is None or _bears(authorization, self.agent_token, self.operator_token)

    def refusal(self, method: str, path: str, headers: dict[str, str], *, admitted: bool = False) -> ApiError | None:
        """For a request that no agent could have sent. `admitted` says that its token has been checked."""
        if self.agent_token is None and not names_loopback(headers):
            return ApiError(403, "foreign_host", "Without KILLCORD_TOKEN the sidecar answers only to loopback names.")
        if path in _PUBLIC or path.startswith("/console/"):
            return None
        if is_from_another_site(headers):
            return ApiError(403, "foreign_origin", "Pages of other sites cannot use this API.")
        if not (admitted or self.admits_agent(headers.get("authorization"))):
            return ApiError(401, "unauthorized", "Send `Authorization: Bearer <token>`, or set KILLCORD_TOKEN.")
        if method == "POST" and path not in _OTLP:
            if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
                return ApiError(415, "unsupported_type", "Content-Type must be application/json.")
            if int(headers.get("content-length", 0)) > MAX_JSON_BYTES:
                return _too_large()
        return None

    def only_run(self, authorization: str | None) -> str | None:
        """The run that a child process's token is for."""
        if not (self.agent_token and authorization and authorization.startswith("Bearer run.")):
            return None
        return run_tokens.run_of(authorization.removeprefix("Bearer "), self.agent_token)

    async def require_operator(self, request: Request) -> None:
        authorization = request.headers.get("authorization")
        if not _bears(authorization, self.operator_token):
            raise ApiError(
                403 if authorization else 401,
                "operators_only",
                "This needs the operator's token. It is in operator.token in the sidecar's data folder: "
                "name the folder with --data, or set KILLCORD_OPERATOR_TOKEN.",
            )


def _bears(authorization: str | None, *tokens: str) -> bool:
    # Claude Code sends OTEL_EXPORTER_OTLP_HEADERS without decoding it.
    header = authorization or ""
    scheme, _, given = (unquote(header) if header.startswith("Bearer%20") else header).partition(" ")
    return scheme.lower() == "bearer" and any(
        compare_digest(given.strip().encode(), token.encode()) for token in tokens
    )


class Gatekeeper:
    """Turns away, before any route sees it, a request that no agent could have sent."""

    def __init__(self, app: ASGIApp, access: Access, db: Database) -> None:
        self._app, self._access, self._db = app, access, db

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
            run_id = self._access.only_run(headers.get("authorization"))
            if refusal := self._access.refusal(scope["method"], scope["path"], headers, admitted=run_id is not None):
                return await refusal.response()(scope, receive, send)
            if run_id is not None:
                return await self._confine(run_id, scope, receive, send)
            if "transfer-encoding" in headers and scope["path"] not in _OTLP:
                receive = _limited(receive)
        return await self._app(scope, receive, send)

    async def _confine(self, run_id: str, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, _limited(receive)).body()
            asked = partial(confinement.admits, own=run_id, method=scope["method"], path=scope["path"], body=body)
            if scope["path"] not in _PUBLIC and not await asyncio.to_thread(self._db.read, asked):
                message = f"This process has a token for run {run_id!r} alone. For more, give it KILLCORD_TOKEN."
                raise ApiError(403, "other_run", message)
        except (ApiError, Unavailable) as error:
            return await translate(error).response()(scope, receive, send)
        scope[CONFINED] = True
        return await self._app(scope, again({"type": "http.request", "body": body}, receive), send)


def _too_large() -> ApiError:
    return ApiError(413, "too_large", f"The body is larger than {MAX_JSON_BYTES >> 20} MiB.")


def _limited(receive: Receive) -> Receive:
    size = 0

    async def limited() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > MAX_JSON_BYTES:
            raise _too_large()
        return message

    return limited
