"""What a host's name says about it."""

import ipaddress
import json
import re
from functools import lru_cache
from pathlib import Path

PROVIDERS: dict[str, str] = json.loads((Path(__file__).parent / "providers/hosts.json").read_bytes())
"""By a pattern for the host's name. The script that Node programs preload reads the same file."""


@lru_cache(1024)
def provider_at(host: str) -> str | None:
    return next((name for pattern, name in PROVIDERS.items() if re.fullmatch(pattern, host)), None)


@lru_cache(1024)
def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
