"""The proxy that `killcord run` has started, as the processes of its command know it."""

import json
import os
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

VARIABLE = "KILLCORD_PROXY"
_RUN_AND_NAME = re.compile(r"(?:/~[\w-]+)?/([\w.-]+)")


@dataclass(frozen=True)
class Proxy:
    address: str
    """With the secret that admits the command."""
    base: str
    """The address and, for a run or agent inside the command's, a segment that names it."""
    upstreams: dict[str, str]
    """By name, each server's origin."""
    bases: list[str]
    """The base URLs that the command would have used."""
    added: dict[str, str]
    """The base URL variables that the user had not set, each with the path that follows `base`."""

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> "Proxy | None":
        return cls(**json.loads(text)) if (text := environment.get(VARIABLE)) else None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def for_run(self, run_id: str, agents: Sequence[str]) -> "Proxy":
        named = urlsafe_b64encode(json.dumps([run_id, *agents]).encode()).decode().rstrip("=")
        return replace(self, base=f"{self.address}/~{named}")

    def moved(self, url: str) -> str:
        """The URL under this `base`, if it is one of the proxy's."""
        found = url.startswith(self.address) and _RUN_AND_NAME.match(url, len(self.address))
        return f"{self.base}/{url[found.start(1) :]}" if found else url


def run_named(segment: str) -> list[str]:
    """The run and the agents in a segment that `for_run` made. Raises ValueError."""
    names = json.loads(urlsafe_b64decode(segment.removeprefix("~") + "=="))
    if not (isinstance(names, list) and names):
        raise ValueError("it names no run")
    return names


inherited = Proxy.of(os.environ)


def upstream_of(url: str) -> str | None:
    """Where the proxy will send a request, if this URL is the proxy's."""
    if not (inherited and url.startswith(inherited.address)):
        return None
    found = _RUN_AND_NAME.match(url, len(inherited.address))
    return inherited.upstreams.get(found[1], "") + url[found.end() :] if found else None


def hide_added_variables() -> None:
    """The gate needs no proxy, and a variable that the user never set would shadow the program's own default or .env.

    They stay in the environment that `os.system` and `os.exec` pass on.
    """
    for name in inherited.added if inherited else ():
        if inherited and (value := os.environ.get(name, "")).startswith(inherited.address):
            del os.environ[name]
            os.putenv(name, value)
