"""Takes prompt and reply text out of an OTLP request, before any of it is stored.

Libraries spell their keys in many ways, so a key is judged by its words rather than looked up in a list.
"""

import re
from functools import lru_cache
from typing import Any

from killcord.collector.dialects.usage_json import genkit_without_content
from killcord.collector.otlp.decoding import LenientRequest

DROPPED = b"(dropped)"
LONGEST_KEPT = 1024
"""A value of more bytes than this is taken for content, whatever its key."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CONTENT = _words(
    "agents answer args argument arguments backstory body capabilities choice choices command completion completions "
    "content contents data definitions description document documents embedding embeddings error events goal history "
    "input inputs instruction instructions message messages msg output outputs parameters params payload prompt "
    "prompts query question reasoning reply request response result results schema stack stacktrace task tasks "
    "text thinking tools transcript value values variables"
)
_FACTS = _words(
    "code count fingerprint id length method mode model name reason reasons role status tier timestamp tokens type "
    "version"
)
"""A key that ends in one of these words is metadata, such as `prompt.id`, and is kept."""

_KEPT_PREFIXES = ("killcord.tag.", "gen_ai.usage.", "ai.usage.", "llm.usage.", "llm.token_count.")
_CONTENT_SUFFIXES = ("task_name",)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CACHED_KEY_BYTES = 256
_TASK_SPANS = (b".execute", b"._execute_core")
"""CrewAI's spans are named AGENT.TASK.execute, and a task with no name of its own goes by its prompt."""


def drop_content(request: bytes) -> bytes:
    """A checked request with the same spans in the same order, and `DROPPED` in place of each piece of content."""
    parsed: Any = LenientRequest.FromString(request)
    for resource in parsed.resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                _drop_from_span(span)
    dropped: bytes = parsed.SerializeToString()
    return dropped


def _drop_from_span(span: Any) -> None:
    _drop(span.attributes)
    if span.events or span.links:
        for part in (*span.events, *span.links):
            _drop(part.attributes)
    # An error often quotes the reply that could not be parsed.
    if span.status.message:
        span.status.message = DROPPED
    if span.name.endswith(_TASK_SPANS):
        agent, _, rest = span.name.partition(b".")
        task, _, action = rest.rpartition(b".")
        if b" " in task or not task.isascii():
            span.name = b".".join((agent, DROPPED, action))


def _drop(pairs: Any) -> None:
    for pair in pairs:
        # An import drops content before the sidecar counts, and Genkit's usage is only in its reply.
        if pair.key == b"genkit:output" and (usage := genkit_without_content(pair.value.string_value)):
            pair.value.string_value = usage
        else:
            _drop_value(pair.value, _holds_content(pair.key[-_CACHED_KEY_BYTES:]))


def _drop_value(value: Any, content: bool) -> None:
    kind = value.WhichOneof("value")
    if kind in ("string_value", "bytes_value"):
        if content or len(getattr(value, kind)) > LONGEST_KEPT:
            value.string_value = DROPPED
    elif kind in ("array_value", "kvlist_value"):
        if content:
            value.string_value = DROPPED
        elif kind == "kvlist_value":
            _drop(value.kvlist_value.values)
        else:
            for item in value.array_value.values:
                _drop_value(item, False)


@lru_cache(maxsize=4096)
def _holds_content(raw: bytes) -> bool:
    key = raw.decode(errors="replace")
    if key.startswith(_KEPT_PREFIXES):
        return False
    words = [word.lower() for word in _WORD.findall(key)]
    return key.endswith(_CONTENT_SUFFIXES) or (not _CONTENT.isdisjoint(words) and words[-1] not in _FACTS)
