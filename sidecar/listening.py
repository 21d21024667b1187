"""What the sidecar and the proxy share as servers: opening a port, and keeping pages of other sites out."""

import socket
from collections.abc import Mapping

from killcord._gate.hosts import is_loopback
from killcord._gate.target import split
from killcord.sidecar.terminal import CommandError

_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def reachable(host: str) -> str:
    """The host as this machine's programs write it in an address."""
    return _EVERYWHERE.get(bracketed(host), bracketed(host))


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """The socket, and its URL."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise CommandError(f"Cannot listen on {bracketed(host)}:{port}: {error}. Choose another --port.") from error
    return listener, f"http://{reachable(host)}:{listener.getsockname()[1]}"


def require_token_beyond_loopback(host: str, token: str | None) -> None:
    if token is None and not is_loopback(host):
        raise CommandError(
            f"Listening on {host} would let the network in, so it needs a token. "
            "Set KILLCORD_TOKEN to a long random string, here and in your agents."
        )


def names_loopback(headers: Mapping[str, str]) -> bool:
    """A page can point its own name at 127.0.0.1, and is then of the same origin: only the Host header shows it."""
    return is_loopback(split(f"http://{headers.get('host', '')}")[0])


def is_from_another_site(headers: Mapping[str, str]) -> bool:
    host = headers.get("host", "")
    same_origin = headers.get("origin", f"//{host}").partition("//")[2] == host
    return not same_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
