"""Keeping a run's id from model providers, and passing it to the services that are named for it."""

import os
from typing import Any

from killcord._runs import context


def _members(request: Any) -> list[str]:
    return [member for member in request.headers.get_list("baggage", split_commas=True) if member]


def _copy(http: Any, request: Any, members: list[str], body: bytes | None = None) -> Any:
    """The caller keeps its own request, which a layer above may send again."""
    headers = request.headers.copy()
    headers.pop("baggage", None)
    if members:
        headers["baggage"] = ",".join(members)
    content: dict[str, Any] = {"stream": request.stream}
    if body is not None:
        headers.pop("transfer-encoding", None)
        headers["content-length"] = str(len(body))
        content = {"content": body}
    return http.Request(request.method, request.url, headers=headers, extensions=request.extensions, **content)


def stripped(http: Any, request: Any, body: bytes | None = None) -> Any:
    """The request without killcord's baggage, and with `body` if one is given."""
    members = _members(request)
    kept = [member for member in members if not member.startswith("killcord.")]
    return request if body is None and kept == members else _copy(http, request, kept, body)


def passed_on(http: Any, request: Any) -> Any:
    """The request with the run in its baggage, if KILLCORD_PROPAGATE_TO names its host, and otherwise as it is."""
    named = {host.strip().lower() for host in os.environ.get("KILLCORD_PROPAGATE_TO", "").split(",")}
    if not named & {request.url.host, f"{request.url.host}:{request.url.port}"} or not request.url.host:
        return request
    others = _members(stripped(http, request))
    ours = [member for member in context.headers().get("baggage", "").split(",") if member.startswith("killcord.")]
    return _copy(http, request, others + ours)
