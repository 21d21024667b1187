"""Who may do what. Agents spend; only operators can raise a limit or lift a kill; other sites' pages can do neither."""

import ipaddress
from dataclasses import dataclass
from hmac import compare_digest
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from killcord.sidecar.api.problems import ApiError

MAX_JSON_BYTES = 8 << 20
_PUBLIC = ("/", "/healthz", "/openapi.json")
_OTLP = ("/v1/traces", "/v1/logs", "/v1/metrics")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    operator_token: str
    agent_token: str | None
    """Without one the sidecar listens on loopback only, and any local program is an agent."""

    def admits_agent(self, authorization: str | None) -> bool:
        return self.agent_token is None or _bears(authorization, self.agent_token, self.operator_token)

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
    scheme, _, given = (authorization or "").partition(" ")
    return scheme.lower() == "bearer" and any(
        compare_digest(given.strip().encode(), token.encode()) for token in tokens
    )


class Gatekeeper:
    """Turns away, before any route sees it, a request that no agent could have sent."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
            if refusal := self._judge(scope["method"], scope["path"], headers):
                return await refusal.response()(scope, receive, send)
            if "transfer-encoding" in headers and scope["path"] not in _OTLP:
                receive = _limited(receive)
        return await self._app(scope, receive, send)

    def _judge(self, method: str, path: str, headers: dict[str, str]) -> ApiError | None:
        host = headers.get("host", "")
        # A page can point its own name at 127.0.0.1, and is then of the same origin: only the Host header shows it.
        if self._access.agent_token is None and not host.startswith("127.0.0.1:") and not _names_loopback(host):
            return ApiError(403, "foreign_host", "Without KILLCORD_TOKEN the sidecar answers only to loopback names.")
        if path in _PUBLIC or path.startswith("/console/"):
            return None
        same_origin = headers.get("origin", f"//{host}").partition("//")[2] == host
        if not same_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return ApiError(403, "foreign_origin", "Pages of other sites cannot use this API.")
        if not self._access.admits_agent(headers.get("authorization")):
            return ApiError(401, "unauthorized", "Send `Authorization: Bearer <token>`, or set KILLCORD_TOKEN.")
        if method == "POST" and path not in _OTLP:
            if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
                return ApiError(415, "unsupported_type", "Content-Type must be application/json.")
            if int(headers.get("content-length", 0)) > MAX_JSON_BYTES:
                return _too_large()
        return None


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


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
