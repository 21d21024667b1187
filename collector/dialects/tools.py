"""What the span of a tool with a side effect says: which arguments it was given, and whether it took effect."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from killcord.collector.dialects import attributes
from killcord.collector.dialects.model import TraceSpan
from killcord.collector.dialects.values import short
from killcord.recovery.ids import digest
from killcord.recovery.operations.model import ToolUse
from killcord.storage.tables.span_names import (
    TOOL_ARGUMENTS,
    TOOL_CALL_ID,
    TOOL_FAILURES,
    TOOL_PREFIX,
    TOOL_STATUS,
    TOOL_SUFFIX,
)

_WRAPPING = {"args", "kwargs", "sanitize_inputs_outputs"}
_LONGEST_PLAIN = 127
"""Longer text that is not JSON may have been cut at an SDK's limit, with nothing to show it."""
_LONGEST_PYTHON = 65_536
_HIDDEN = re.compile(
    r"(?:[\[(<]|__)(?i:(?:\d+ \w{1,12} |key |value |content )?"
    r"(?:redacted|scrubbed|dropped|removed|masked|omitted|truncated|filtered|hidden))(?:[\])>:_]| due to | \d)"
    r"""|REDACTED|(?:^|['"])\*{3,}(?:['"]|$)"""
)
"""What stands in place of a value, as against text that only has such a word, or stars, in it."""
_FRAMES = re.compile(r'^(?:[ |]+File ".*(?:\n[ |]{4}.*)*|[ \t]+at \S.*)', re.MULTILINE)
"""A stack trace's paths and lines of code, whose words say nothing of the error."""
_STATUS = r"(?:status|code|http|error)\W{0,3}"
_OUTCOMES = {
    # The first that matches stands. An error that matches none may have come after the effect.
    "unknown": rf"time.?out|timed.?out|deadline|cancel+ed|abort|reset|response|{_STATUS}(?:408|5\d\d)\b",
    "retryable": rf"rate.?limit|too many requests|connection.?refused|econnrefused|connect call failed|"
    rf"all connection attempts failed|{_STATUS}429\b",
    "rejected": r"validation|invalid.?(?:arg|param|input|request|tool)|bad.?request|unauthori[sz]ed|forbidden|denied|"
    rf"declined|rejected|not.?found|ModelRetry|ToolRetry|{_STATUS}4\d\d\b",
}
_PATTERNS = {outcome: re.compile(pattern, re.IGNORECASE) for outcome, pattern in _OUTCOMES.items()}
_STATUS_OK = 1
_PAUSE = re.compile(r"(?:[\w.]+\.)?(?:GraphInterrupt|NodeInterrupt|ApprovalRequired|CallDeferred)\b|[(\[]Interrupt\(")
"""How an exception's type or text begins if it stops a tool to wait for someone."""
_DEFERRAL = "pydantic_ai.tool.deferral.name"
_OPENAI_AGENTS = "openinference.instrumentation.openai_agents"


def read(span: TraceSpan, sent: Any, side_effects: frozenset[str], scope: str) -> None:
    """Give a tool's span its `effect`, if the tool is one of these. `sent` is the OTLP span."""
    name = span.name or ""
    if name in side_effects or (name := name.removeprefix(TOOL_PREFIX).removesuffix(TOOL_SUFFIX)) in side_effects:
        span.name, span.effect = name, _use(sent, span.error, scope)


def _use(sent: Any, error: str | None, scope: str) -> ToolUse:
    found = attributes.scalars(sent.attributes)
    digested = next(filter(None, (arguments_digest(found[key]) for key in TOOL_ARGUMENTS if key in found)), None)
    call_id = next((short(found[key]) for key in TOOL_CALL_ID if key in found), None)
    signs = [error, found.get("error.type")]
    events = [attributes.scalars(event.attributes) for event in sent.events]
    # A pause may have the status OK, and its text is a question that may have any words.
    last_raised = next(filter(None, (raised.get("exception.type") for raised in reversed(events))), None)
    if _DEFERRAL in found or any(_PAUSE.match(sign) for sign in (*signs, last_raised) if sign):
        return ToolUse(digested, call_id, "rejected")
    signs += [found[key] for key in TOOL_STATUS if found.get(key) in TOOL_FAILURES]
    if sent.status.code != _STATUS_OK:
        for raised in events:
            signs += [raised.get("exception.type"), raised.get("exception.message")]
    failure = " ".join(_FRAMES.sub("", sign)[: attributes.MAX_TEXT] for sign in signs if sign)
    outcome = next((outcome for outcome, pattern in _PATTERNS.items() if pattern.search(failure)), "unknown")
    if scope == _OPENAI_AGENTS and not failure:
        returned = "output.value" in found
        return ToolUse(digested, call_id, "confirmed", may_wait=not returned, ends_wait=returned)
    return ToolUse(digested, call_id, outcome if failure else "confirmed")


def arguments(found: Mapping[str, Any]) -> Any:
    """A call's arguments, from its span's attributes. None unless they are surely whole."""
    texts = (found[key] for key in TOOL_ARGUMENTS if isinstance(found.get(key), str))
    return next((_unwrapped(_parsed(text.strip())) for text in texts if arguments_digest(text)), None)


def arguments_digest(text: str) -> str | None:
    """The same for any spacing and order of keys. None unless the text surely has all of the arguments."""
    if _HIDDEN.search(text):
        return None
    try:
        value = _unwrapped(_parsed(text.strip()))
        # Some instrumentations write `{}` when content capture is off.
        return None if value in (None, "", {}, []) else digest(value)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        if not text.startswith(("{", "[", "(", '"')):
            return text if len(text) <= _LONGEST_PLAIN and not text.endswith(("...", "\u2026")) else None
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text) if len(text) <= _LONGEST_PYTHON else None


def _unwrapped(value: Any) -> Any:
    """Without what an instrumentation puts around the arguments, some of which differs from call to call."""
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("input_str"), str) and "metadata" in value:
        return value.get("inputs") or _parsed(value["input_str"])
    if "kwargs" in value and value.keys() <= _WRAPPING and not value.get("args"):
        return value["kwargs"]
    return value
