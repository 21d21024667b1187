"""The servers that the proxy may reach. A request picks one by name, and never gives a host."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from killcord._gate.providers.api import VERSION
from killcord._gate.target import Headers, split
from killcord.sidecar.terminal import CommandError

_NAME = re.compile(rf"(?!{VERSION[1:]}$|healthz$)[a-zA-Z][\w.-]*", re.A)
_HAS_VERSION = re.compile(rf"{VERSION}(?:/|$)|/(?:api|upload)/")
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\.\.?(?:[/\\;]|$)")
_CHATGPT = "https://chatgpt.com/backend-api/codex"


@dataclass(frozen=True)
class Upstream:
    url: str
    version: str = ""
    """Added to a path that has none, since clients differ in whether their base URL includes it."""
    serves_codex: bool = False
    """With a ChatGPT log-in, Codex's requests belong to ChatGPT's backend instead."""

    def url_for(self, rest: str, headers: Headers) -> str | None:
        """`rest` is the client's own path and query. None if it would climb out of this upstream's path."""
        path = rest.partition("?")[0]
        if _DOT_SEGMENT.search(unquote(path)) or "#" in rest:
            return None
        if self.serves_codex and "chatgpt-account-id" in headers:
            return _CHATGPT + rest.removeprefix("/v1")
        return self.url + (self.version if self.version and not _HAS_VERSION.match(path) else "") + rest


BUILT_IN = {
    "openai": Upstream("https://api.openai.com", "/v1", serves_codex=True),
    "anthropic": Upstream("https://api.anthropic.com", "/v1"),
    "gemini": Upstream("https://generativelanguage.googleapis.com", "/v1beta"),
}


def parse(pairs: Iterable[str]) -> dict[str, Upstream]:
    """The built-in upstreams, and those given as NAME=URL."""
    named: dict[str, Upstream] = {}
    for pair in pairs:
        name, _, url = (part.strip() for part in pair.partition("="))
        if not url or not _NAME.fullmatch(name):
            raise CommandError(
                "Write each --upstream as NAME=URL, with a word for NAME, such as groq=https://api.groq.com."
            )
        if not is_plain(url):
            raise CommandError(
                f"--upstream {name} needs an http:// or https:// address with no user, password or query. "
                "Keys go in the clients' own requests."
            )
        if named.setdefault(name, upstream := Upstream(url.rstrip("/"))) != upstream:
            raise CommandError(f"--upstream {name} is given twice, with different addresses.")
    return BUILT_IN | named


def is_plain(url: str) -> bool:
    has_host = url.startswith(("http://", "https://")) and split(url)[0]
    return bool(has_host) and "@" not in urlsplit(url).netloc and not re.search(r"[?#\s]", url)
