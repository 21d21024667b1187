"""Serves the console's own files, which hold no data and so need no token."""

from hashlib import sha256
from pathlib import Path, PurePath

from fastapi import APIRouter, Response

from killcord.sidecar.api.problems import ApiError

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    # With no Trusted Types policy allowed, the browser refuses every way of turning a string into markup.
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    folder = Path(__file__).with_name("static")
    found = (file for file in folder.rglob("*") if file.suffix in _TYPES)
    contents = {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}
    # The files' addresses change with their contents, so a browser asks for each once and never mixes two releases.
    release = sha256(repr(sorted(contents.items())).encode()).hexdigest()[:12]
    page = contents.pop("index.html").replace(b'"console/', f'"console/{release}/'.encode())

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return Response(page, headers=_HEADERS | {"Cache-Control": "no-cache"}, media_type="text/html")

    @router.get(f"/console/{release}/{{name:path}}")
    async def file(name: str) -> Response:
        if name not in contents:
            raise ApiError(404, "not_found", "The console has no such file.")
        headers = _HEADERS | {"Cache-Control": "max-age=31536000, immutable"}
        return Response(contents[name], headers=headers, media_type=_TYPES[PurePath(name).suffix])

    return router
