"""A model request: its worst case, and the two edits that the gate may make to it."""

import json
import re
from typing import Any

from killcord._gate.estimates import models
from killcord._gate.estimates.inputs import Input
from killcord._gate.providers import api, table
from killcord._gate.providers.api import Api
from killcord._gate.values import Json, count, dig, name, parse
from killcord.protocol.budget_api import MAX_CALL_TOKENS
from killcord.protocol.ids import fingerprint

_MAX_CHOICES = 1024
_ABOUT_THE_CAP = re.compile(r"max_?(completion_?|output_?|new_?)?tokens|context (length|window|limit)", re.I)
_ABOUT_USAGE = re.compile(r"stream_options|include_usage")
_CAP_TOO_LOW = re.compile(r"minimum|at least|too (small|low)|must be greater|thinking", re.I)
_CAP_TOO_HIGH = re.compile(r"too (large|high|big)|at most|maximum|exceed|less than|<=|range", re.I)

_refuse_usage_option: set[str] = set()


class ModelRequest:
    def __init__(self, api: Api, host: str, path: str, data: bytes, body: Json, model: str | None) -> None:
        self.api = api
        self.model = model
        self.provider = table.provider_at(host) or api.provider
        self.fingerprint = fingerprint(path.encode() + data)
        self._server = f"{host}{path} {model}"
        self._body = body
        found = Input.of(api, body, model)
        self.input_tokens = min(found.tokens, MAX_CALL_TOKENS)
        self._cache_write = found.cache_write

        prompts = body.get("prompt")
        batch = len(prompts) if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int) else 1
        asked = max((count(dig(body, *field)) or 1 for field in api.choices), default=1)
        self.choices = min(asked * batch, _MAX_CHOICES)

        own = {field: cap for field in api.caps if (cap := count(dig(body, *field))) is not None}
        self._own_cap = max(own.values(), default=None)
        self._spellings = [list(own)] if own else [[field] for field in self._cap_fields(path)]
        self._capless = False
        self.adds_usage = (
            api.usage_on_request
            and body.get("stream") is True
            and not dig(body, "stream_options", "include_usage")
            and self._server not in _refuse_usage_option
        )

    @classmethod
    def parse(cls, api: Api, host: str, path: str, data: bytes) -> "ModelRequest | None":
        """None if the body shows that this is some other service's request."""
        body = parse(data)
        if not isinstance(body, dict) or not any(key in body for key in api.needs):
            return None
        model = name(body.get("model")) or name(table.model_in(path))
        # A stored prompt names its own model, and a server with one model needs no name.
        if model or dig(body, "prompt", "id") or table.provider_at(host) or "/chat/completions" in path:
            return cls(api, host, path, data, body, model)
        return None

    def _cap_fields(self, path: str) -> list[api.Path]:
        fields = list(self.api.caps)
        # OpenAI's newer models refuse `max_tokens`, and some compatible servers silently ignore anything else.
        if ("max_tokens",) in fields and not (
            models.is_openai(self.model) or "openai" in path or "azure" in self.provider
        ):
            fields.reverse()
        return sorted(fields, key=lambda field: len(field) > 1 and field[0] not in self._body)

    def freeze(self) -> None:
        """Make no edit, as for a request whose body is signed."""
        self._spellings, self.adds_usage = [], False

    @property
    def can_cap(self) -> bool:
        return bool(self._spellings)

    def worst_case(self) -> dict[str, Any]:
        """Fields of `Reserve`."""
        most = models.max_output_tokens(self.model) if self._own_cap is None else self._own_cap
        return {
            "model": self.model,
            "provider": self.provider,
            "service_tier": name(self._body.get("service_tier")),
            "input_tokens": self.input_tokens,
            "cache_write": self._cache_write,
            "max_output_tokens": most if self.api.makes_output else 0,
            "min_output_tokens": min(most, self.api.least_cap(self._body)) if self.can_cap else None,
            "choices": self.choices,
        }

    def carries(self, cap: int | None) -> bool:
        return cap is not None and self.can_cap and not self._capless

    def edited(self, cap: int | None) -> bytes | None:
        """The body to send, or None to send the caller's own."""
        edits: dict[api.Path, object] = dict.fromkeys(self._spellings[0], cap) if self.carries(cap) else {}
        if self.adds_usage:
            edits["stream_options", "include_usage"] = True
        if not edits:
            return None
        body = dict(self._body)
        for (*outer, key), value in edits.items():
            holder = body
            for step in outer:
                inner = dict(holder[step]) if isinstance(holder.get(step), dict) else {}
                holder[step], holder = inner, inner
            holder[key] = value
        return json.dumps(body, separators=(",", ":")).encode()

    def retreat(self, complaint: str, cap: int | None) -> bool:
        """Undo the edit that the provider's error names. Returns False if it names none."""
        if self.adds_usage and _ABOUT_USAGE.search(complaint):
            self.adds_usage = False
            _refuse_usage_option.add(self._server)
        elif not (self.carries(cap) and _ABOUT_THE_CAP.search(complaint)):
            return False
        elif _CAP_TOO_LOW.search(complaint) and "context" not in complaint:
            self._spellings = []
        elif _CAP_TOO_HIGH.search(complaint):
            # The model cannot write as much as was held, so the hold covers it with no cap at all.
            self._capless = True
        else:
            del self._spellings[0]
        return True
