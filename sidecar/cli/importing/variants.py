"""JSON that is OTLP but for its names or its ids, as other programs export it, rewritten as OTLP's own."""

import base64
import re
from typing import Any

_ENVELOPES = ("trace", "result")
"""Tempo's and Jaeger's APIs put the request under one of these."""
_RENAMED = {
    "batches": "resourceSpans",
    "instrumentationLibrarySpans": "scopeSpans",
    "instrumentationLibraryLogs": "scopeLogs",
    "instrumentationLibraryMetrics": "scopeMetrics",
    "instrumentationLibrary": "scope",
    "instrumentation_library_spans": "scopeSpans",
    "instrumentation_library_logs": "scopeLogs",
    "instrumentation_library_metrics": "scopeMetrics",
    "instrumentation_library": "scope",
}
_IDS = frozenset({"traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"})
_BASE64_ID = re.compile(r"[\w+/-]{22}==|[\w+/-]{11}=", re.ASCII)
"""16 or 8 bytes. The padding tells them from hex."""
_CONTENT = frozenset({"attributes", "body", "resource", "events"})
_DEEPEST = 12
"""Enough to reach a metric's exemplars."""


def standardise(document: dict[str, Any]) -> dict[str, Any]:
    """Changes the document in place. What it does not recognise is left for the decoder to explain."""
    request = next((document[key] for key in _ENVELOPES if isinstance(document.get(key), dict)), None) or document
    _rewrite(request, _DEEPEST)
    return request


def _rewrite(value: Any, depth: int) -> None:
    if not depth:
        return
    if type(value) is list:
        for item in value:
            _rewrite(item, depth - 1)
    elif type(value) is dict:
        for old in _RENAMED.keys() & value.keys():
            moved = value.pop(old)
            value[_RENAMED[old]] = value.get(_RENAMED[old]) or moved
        for key, item in value.items():
            if type(item) is str:
                if key in _IDS and item.endswith("=") and _BASE64_ID.fullmatch(item):
                    value[key] = base64.urlsafe_b64decode(item).hex()
            elif key not in _CONTENT:
                _rewrite(item, depth - 1)
