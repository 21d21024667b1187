"""OpenAI's chat, completions, Responses and embeddings APIs, which many other servers also speak."""

from killcord._gate.providers.api import Api
from killcord._gate.reading import Reading
from killcord._gate.values import Json, count, dig, name, objects

_CLIENT_TOOL_CALLS = {
    "function_call",
    "custom_tool_call",
    "computer_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
}


def _read_chat(reading: Reading, reply: Json) -> None:
    reading.identify(reply.get("model"), reply.get("id"), reply.get("service_tier"))
    for choice in objects(reply.get("choices")):
        message = choice.get("delta") or choice.get("message")
        if isinstance(message, dict):
            reading.wrote(*(message.get(key) for key in ("content", "refusal", "reasoning", "reasoning_content")))
            for position, call in enumerate(objects(message.get("tool_calls") or [message.get("function_call")])):
                tool = call.get("function") or call.get("custom") or call
                which = choice.get("index"), call.get("index", call.get("id", position))
                reading.calls(which, dig(tool, "name"), dig(tool, "arguments"), dig(tool, "input"))
        reading.wrote(choice.get("text"))
        reading.finish(choice.get("finish_reason"), "length")
    if isinstance(usage := reply.get("usage"), dict):
        given = count(usage.get("prompt_tokens"))
        # Embeddings give only a total. Some servers leave reasoning out of the completion, and not out of the total.
        rest = (count(usage.get("total_tokens")) or 0) - (given or 0)
        made = count(usage.get("completion_tokens"))
        reading.used(
            given,
            rest if made is None else max(made, rest),
            cache_read_tokens=dig(usage, "prompt_tokens_details", "cached_tokens"),
            cache_write_tokens=dig(usage, "prompt_tokens_details", "cache_write_tokens"),
            reasoning_tokens=dig(usage, "completion_tokens_details", "reasoning_tokens"),
        )


def _read_responses(reading: Reading, event: Json) -> None:
    reply = event.get("response") if "type" in event else event
    if not isinstance(reply, dict):
        reading.wrote(event.get("delta"))
        return
    reading.identify(reply.get("model"), reply.get("id"), reply.get("service_tier"))
    if reply.get("status") in ("queued", "in_progress") or event.get("type") == "response.created":
        return
    reading.finish(dig(reply, "incomplete_details", "reason") or "done", "max_output_tokens")
    reading.ended = True
    streamed = bool(reading.text)
    for position, item in enumerate(objects(reply.get("output"))):
        if name(kind := item.get("type")) in _CLIENT_TOOL_CALLS:
            details = (item.get(key) for key in ("arguments", "input", "action", "actions", "operation"))
            reading.calls(position, item.get("name") or kind, *details)
        if not streamed:
            reading.wrote(*(part.get("text") for part in objects(item.get("content"))))
    usage = reply.get("usage")
    reading.used(
        dig(usage, "input_tokens"),
        dig(usage, "output_tokens"),
        cache_read_tokens=dig(usage, "input_tokens_details", "cached_tokens"),
        cache_write_tokens=dig(usage, "input_tokens_details", "cache_write_tokens"),
        reasoning_tokens=dig(usage, "output_tokens_details", "reasoning_tokens"),
    )


def _room_for_compaction(body: Json) -> int:
    items = body.get("input")
    return 20_000 if isinstance(items, list) and any(dig(i, "type") == "compaction_trigger" for i in items) else 16


APIS = (
    Api(
        r"/chat/completions",
        ["messages"],
        "openai",
        "chat",
        _read_chat,
        caps=[("max_completion_tokens",), ("max_tokens",)],
        choices=[("n",)],
        usage_on_request=True,
    ),
    Api(
        r"/completions",
        ["prompt"],
        "openai",
        "text_completion",
        _read_chat,
        caps=[("max_tokens",)],
        choices=[("best_of",), ("n",)],
        usage_on_request=True,
    ),
    Api(
        r"/responses",
        ["input", "prompt", "previous_response_id", "conversation", "instructions"],
        "openai",
        "chat",
        _read_responses,
        caps=[("max_output_tokens",)],
        least_cap=_room_for_compaction,
    ),
    Api(r"/responses/compact", ["input", "previous_response_id"], "openai", "chat", _read_responses),
    Api(r"/embeddings", ["input"], "openai", "embeddings", _read_chat, makes_output=False),
)
