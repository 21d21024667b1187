"""What a reply says it used and asks for, from each API's whole replies and stream events."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from killcord._gate.values import Json, count, dig, name, objects, parse
from killcord.protocol.budget_api import TokenUsage
from killcord.protocol.fingerprints import fingerprint

_CLIENT_TOOL_CALLS = {
    "function_call",
    "custom_tool_call",
    "computer_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
}


@dataclass
class Reading:
    model: str | None = None
    response_id: str | None = None
    service_tier: str | None = None
    usage: TokenUsage | None = None
    usage_so_far: Json = field(default_factory=dict)
    truncated: bool = False
    finished: int = 0
    """How many choices have come to their end."""
    ended: bool = False
    """The stream's last event has come."""
    text: list[str] = field(default_factory=list)
    tools: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each tool call, its name and then the pieces of its arguments."""

    def identify(self, model: Any, response_id: Any, service_tier: Any = None) -> None:
        self.model = self.model or name(model)
        self.response_id = self.response_id or name(response_id)
        self.service_tier = name(service_tier) or self.service_tier

    def finish(self, reason: Any, truncation: str) -> None:
        if reason:
            self.finished += 1
            self.truncated |= reason == truncation

    def used(self, input_tokens: Any, output_tokens: Any, **details: Any) -> None:
        given, made = count(input_tokens), count(output_tokens)
        # Some servers that do not count fill in zeros, and no real call has no tokens.
        if given is not None and made is not None and given + made:
            counts = {key: count(value) for key, value in details.items()}
            self.usage = TokenUsage(input_tokens=given, output_tokens=made, **counts)

    def wrote(self, *pieces: Any) -> None:
        self.text += (piece for piece in pieces if piece and isinstance(piece, str))

    def calls(self, which: object, *pieces: Any) -> None:
        self.tools[str(which)] += (piece if isinstance(piece, str) else fingerprint(piece) for piece in pieces if piece)

    def tool_fingerprints(self) -> list[str]:
        """The same for the same name and arguments, however they are spaced or ordered."""
        calls = ((pieces[:1], "".join(pieces[1:])) for pieces in list(self.tools.values())[:4096])
        return [
            fingerprint([tool, parse(arguments.encode(errors="replace")) or arguments]) for tool, arguments in calls
        ]


def chat(reading: Reading, reply: Json) -> None:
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


def responses(reading: Reading, event: Json) -> None:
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


def messages(reading: Reading, event: Json) -> None:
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


def gemini(reading: Reading, reply: Json) -> None:
    reading.identify(reply.get("modelVersion"), reply.get("responseId"))
    for candidate in objects(reply.get("candidates")):
        for part in objects(dig(candidate, "content", "parts")):
            reading.wrote(part.get("text"))
            if tool := dig(part, "functionCall", "name"):
                reading.calls(len(reading.tools), tool, dig(part, "functionCall", "args"))
        reading.finish(candidate.get("finishReason"), "MAX_TOKENS")
    reading.finish(dig(reply, "promptFeedback", "blockReason"), "")
    if isinstance(usage := reply.get("usageMetadata"), dict):
        prompt, tools, answer, thoughts = (
            count(usage.get(f"{key}TokenCount")) or 0 for key in ("prompt", "toolUsePrompt", "candidates", "thoughts")
        )
        cached = usage.get("cachedContentTokenCount")
        reading.used(prompt + tools, answer + thoughts, cache_read_tokens=cached, reasoning_tokens=thoughts)
