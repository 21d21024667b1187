"""The mock provider's replies in each API's shape, whole and as events. Each provider has a file."""

import re
from urllib.parse import unquote

from killcord.testing.formats import anthropic, bedrock, cohere, google, ollama, openai
from killcord.testing.formats.common import ApiFormat, Endpoint, Event, Json

__all__ = ["FORMATS", "OTHER", "ApiFormat", "Endpoint", "Event", "Json", "route"]

_ENDPOINTS = [each for provider in (openai, anthropic, google, bedrock, cohere, ollama) for each in provider.ENDPOINTS]

OTHER = Endpoint("other", "", ApiFormat(lambda request, reply: {"text": reply.text}, bills="nothing"))

FORMATS = {endpoint.api: endpoint.format for endpoint in reversed(_ENDPOINTS) if endpoint.api != "other"}
"""By `Request.api`. Of an API with several endpoints, the format of the first."""


def route(target: str, body: Json) -> tuple[Endpoint, str]:
    """The endpoint for a path with its query, and the model if the path names it."""
    path, _, query = target.partition("?")
    for endpoint in _ENDPOINTS:
        if (match := re.search(endpoint.path, path)) and endpoint.when(query, body):
            return endpoint, unquote(match.groupdict().get("model", ""))
    return OTHER, ""
