"""Anthropic's Messages API."""

from killcord._gate.providers.api import Api
from killcord._gate.reading import Reading
from killcord._gate.values import Json, count, dig, objects


def _read_messages(reading: Reading, event: Json) -> None:
    kind = event.get("type")
    message = event.get("message") if kind == "message_start" else event
    if not isinstance(message, dict):
        return
    delta, index = event.get("delta"), event.get("index")
    blocks = [*enumerate(objects(message.get("content"))), (index, event.get("content_block"))]
    for which, block in blocks:
        reading.wrote(dig(block, "text"), dig(block, "thinking"))
        if dig(block, "type") == "tool_use":
            reading.calls(which, dig(block, "name"), dig(block, "input"))
    reading.wrote(dig(delta, "text"), dig(delta, "thinking"))
    if str(index) in reading.tools:
        reading.calls(index, dig(delta, "partial_json"))
    reading.finish(message.get("stop_reason") or dig(delta, "stop_reason"), "max_tokens")
    reading.ended |= kind == "message_stop"
    if isinstance(reported := message.get("usage"), dict):
        # Each event's counts are totals so far, and it may leave out those that have not changed.
        usage = reading.usage_so_far = reading.usage_so_far | {k: v for k, v in reported.items() if v is not None}
        read, written = (count(usage.get(f"cache_{key}_input_tokens")) for key in ("read", "creation"))
        uncached = count(usage.get("input_tokens"))
        reading.used(
            None if uncached is None else uncached + (read or 0) + (written or 0),
            usage.get("output_tokens"),
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=dig(usage, "cache_creation", "ephemeral_1h_input_tokens"),
            reasoning_tokens=dig(usage, "output_tokens_details", "thinking_tokens"),
        )
    reading.identify(message.get("model"), message.get("id"), reading.usage_so_far.get("service_tier"))


def _above_thinking_budget(body: Json) -> int:
    return max(16, (count(dig(body, "thinking", "budget_tokens")) or 0) + 1)


APIS = (
    Api(
        r"/messages|/anthropic/models/[^/]+:(?:rawPredict|streamRawPredict)",
        ["messages"],
        "anthropic",
        "chat",
        _read_messages,
        caps=[("max_tokens",)],
        least_cap=_above_thinking_budget,
        tool_overhead=700,
    ),
)
