"""Passes the text in an OTLP request that may hold a key through the redactor, before any of it is stored."""

from collections.abc import Collection, Iterable
from typing import Any

from killcord.collector.dialects.batch import NO_MESSAGE
from killcord.collector.dialects.model import TraceSpan
from killcord.collector.dialects.spellings import SPELLINGS
from killcord.collector.otlp.decoding import LenientRequest
from killcord.protocol.redaction import redact, stored_error

_KEYS = frozenset(key.encode() for key in SPELLINGS["may_hold_secrets"])
_DEAD_LETTER_ERROR = "killcord.dead_letter.error"
_ARGUMENTS = b"process.command_args"


def redact_request(request: bytes, positions: Collection[int]) -> bytes:
    """The request with secrets removed from its resources, and from the spans at these positions."""
    parsed: Any = LenientRequest.FromString(request)
    start, waiting = 0, sorted(positions, reverse=True)
    for resource in parsed.resource_spans:
        _redact_pairs(resource.resource.attributes)
        for scope in resource.scope_spans:
            while waiting and waiting[-1] < start + len(scope.spans):
                span = scope.spans[waiting.pop() - start]
                if span.status.message:
                    span.status.message = _redact(span.status.message)
                for part in (span, *span.events):
                    _redact_pairs(part.attributes)
            start += len(scope.spans)
    redacted: bytes = parsed.SerializeToString()
    return redacted


def redact_errors(spans: Iterable[TraceSpan], drop_content: bool) -> None:
    """The same for the errors that the ledger takes from spans."""
    for span in spans:
        if span.error and span.error != NO_MESSAGE:
            span.error = stored_error(span.error, drop_content)
        if span.report and (error := span.report.get(_DEAD_LETTER_ERROR)):
            span.report[_DEAD_LETTER_ERROR] = stored_error(error, drop_content)


def _redact_pairs(pairs: Any) -> None:
    for pair in pairs:
        if pair.key in _KEYS and pair.value.string_value:
            pair.value.string_value = _redact(pair.value.string_value)
        elif pair.key == _ARGUMENTS:
            previous = b""
            for argument in pair.value.array_value.values:
                # An option's name says whether the argument after it is a secret.
                option = previous + b" " if previous.startswith(b"-") and b"=" not in previous else b""
                if previous := argument.string_value:
                    argument.string_value = _redact(option + previous).removeprefix(option)


def _redact(raw: bytes) -> bytes:
    text = raw.decode(errors="replace")
    redacted = redact(text)
    return raw if redacted == text.replace("\0", "") else redacted.encode()
