"""How the proxy reaches its upstreams, by the usual proxy and CA variables, and how it reaches its sidecar."""

import asyncio
import os
import ssl
from functools import cache
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from killcord._client.client import Client
from killcord._client.connections import MAX_REPLY_BYTES, Answer, Connections
from killcord._client.mode import SYNC, Mode
from killcord._gate.hosts import is_loopback
from killcord._gate.target import split
from killcord.sidecar.proxy.http.client import Server

_CA_FILES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


def server_at(origin: str) -> Server:
    (host, port, _), proxies = split(origin), getproxies_environment()
    proxy = proxies.get(origin.partition(":")[0]) or proxies.get("all")
    if not proxy or is_loopback(host) or proxy_bypass_environment(f"{host}:{port}", proxies):
        return Server(origin, trust)
    return Server(origin, trust, proxy if "://" in proxy else f"http://{proxy}")


@cache
def trust() -> ssl.SSLContext:
    """The system's authorities, or those of SSL_CERT_FILE and SSL_CERT_DIR, and those of the other variables."""
    context = ssl.create_default_context()
    for name in filter(os.environ.get, _CA_FILES):
        try:
            context.load_verify_locations(
                **{"capath" if os.path.isdir(os.environ[name]) else "cafile": os.environ[name]}
            )
        except OSError as error:
            raise OSError(f"{name} does not name a file of certificates ({error})") from None
    return context


def for_one_loop(client: Client) -> Client:
    """The shim's connections serve any thread or loop, and take three times as long for that."""
    return Client(client.url, client.token, client.patience, _LoopConnections)


class _LoopConnections(Connections):
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        super().__init__(url, headers)
        self._server = Server(url, trust)

    async def exchange(self, mode: Mode, request: bytes, timeout: float) -> Answer:
        if mode is SYNC:
            return await super().exchange(mode, request, timeout)
        connection = self._server.take() or await asyncio.wait_for(self._server.connect(), timeout)
        try:
            connection.write(request)
            response, body = await connection.next_message(timeout), b""
            while (response.pieces or not response.complete) and len(body) < MAX_REPLY_BYTES:
                body += await response.read(timeout)
        except BaseException:
            connection.abort()
            raise
        self._server.release(response)
        return Answer(response.status, body)
