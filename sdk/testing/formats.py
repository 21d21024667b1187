"""The mock provider's replies in each API's shape, whole and as events."""

import json
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from killcord.testing.script import Reply, Request

Json = dict[str, Any]
Event = Json | str
_CREATED = 1_800_000_000


def _id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def _pieces(text: str, count: int) -> list[str]:
    pieces = (text[len(text) * i // count : len(text) * (i + 1) // count] for i in range(count))
    return [piece for piece in pieces if piece]


def _openai_usage(request: Request, reply: Reply, given: str, made: str) -> Json:
    usage = {
        f"{given}_tokens": request.input_tokens,
        f"{made}_tokens": request.output_tokens,
        "total_tokens": request.input_tokens + request.output_tokens,
        f"{given}_tokens_details": {
            "cached_tokens": reply.cache_read_tokens,
            "cache_write_tokens": reply.cache_write_tokens,
        },
        f"{made}_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
    return {"usage": usage} if reply.usage else {}


def _chat(request: Request, reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": None if reply.tool_calls else reply.text}
    for call in reply.tool_calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        message.setdefault("tool_calls", []).append({"id": _id("call_"), "type": "function", "function": function})
    reason = "length" if request.truncated else "tool_calls" if reply.tool_calls else "stop"
    return {
        "id": _id("chatcmpl-"),
        "object": "chat.completion",
        "created": _CREATED,
        "model": request.model,
        "choices": [{"index": i, "message": message, "finish_reason": reason} for i in range(request.choices)],
    } | _openai_usage(request, reply, "prompt", "completion")


def _chat_events(request: Request, reply: Reply) -> Iterator[Event]:
    whole: Json = _chat(request, reply) | {"object": "chat.completion.chunk"}
    usage = whole.pop("usage", None) if (request.body.get("stream_options") or {}).get("include_usage") else None
    head = {key: value for key, value in whole.items() if key != "usage"} | ({"usage": None} if usage else {})
    for choice in whole["choices"]:
        deltas: list[Json] = [{"role": "assistant", "content": ""}]
        deltas += [{"content": piece} for piece in _pieces(choice["message"]["content"] or "", reply.chunks)]
        for i, call in enumerate(choice["message"].get("tool_calls", ())):
            deltas.append({"tool_calls": [call | {"index": i, "function": call["function"] | {"arguments": ""}}]})
            for piece in _pieces(call["function"]["arguments"], 2):
                deltas.append({"tool_calls": [{"index": i, "function": {"arguments": piece}}]})
        for delta in deltas:
            yield head | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if usage:
        yield head | {"choices": [], "usage": usage}
    yield "[DONE]"


def _response(request: Request, reply: Reply) -> Json:
    output: list[Json] = [
        {"type": "function_call", "call_id": _id("call_"), "name": call.name, "arguments": json.dumps(call.arguments)}
        for call in reply.tool_calls
    ]
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    output = output or [{"type": "message", "role": "assistant", "content": [text]}]
    return {
        "id": _id("resp_"),
        "object": "response",
        "created_at": _CREATED,
        "model": request.model,
        "status": "incomplete" if request.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if request.truncated else None,
        "output": [item | {"id": _id("item_"), "status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    } | _openai_usage(request, reply, "input", "output")


def _response_events(request: Request, reply: Reply) -> Iterator[Event]:
    whole = _response(request, reply)
    begun: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    events: list[tuple[str, Json]] = [("created", {"response": begun})]
    for i, item in enumerate(whole["output"]):
        at = {"output_index": i, "item_id": item["id"]}
        if item["type"] == "message":
            at["content_index"] = 0
            events.append(("output_item.added", at | {"item": item | {"content": []}}))
            events.append(("content_part.added", at | {"part": item["content"][0] | {"text": ""}}))
            for piece in _pieces(reply.text, reply.chunks):
                events.append(("output_text.delta", at | {"delta": piece, "logprobs": []}))
        else:
            events.append(("output_item.added", at | {"item": item | {"arguments": ""}}))
            events.append(("function_call_arguments.delta", at | {"delta": item["arguments"]}))
        events.append(("output_item.done", at | {"item": item}))
    events.append((whole["status"], {"response": whole}))
    for number, (kind, event) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number} | event


def _embeddings(request: Request, reply: Reply) -> Json:
    given = request.body["input"]
    count = len(given) if isinstance(given, list) and not isinstance(given[0], int) else 1
    usage = {"prompt_tokens": request.input_tokens, "total_tokens": request.input_tokens}
    data = [{"object": "embedding", "index": i, "embedding": [0.6, 0.8]} for i in range(count)]
    return {"object": "list", "model": request.model, "data": data} | ({"usage": usage} if reply.usage else {})


def _message(request: Request, reply: Reply) -> Json:
    content: list[Json] = [
        {"type": "tool_use", "id": _id("toolu_"), "name": call.name, "input": call.arguments}
        for call in reply.tool_calls
    ]
    usage = {
        "input_tokens": request.input_tokens - reply.cache_read_tokens - reply.cache_write_tokens,
        "cache_read_input_tokens": reply.cache_read_tokens,
        "cache_creation_input_tokens": reply.cache_write_tokens,
        "output_tokens": request.output_tokens,
    }
    return {
        "id": _id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": content or [{"type": "text", "text": reply.text}],
        "stop_reason": "max_tokens" if request.truncated else "tool_use" if content else "end_turn",
        "stop_sequence": None,
        "usage": usage if reply.usage else {},
    }


def _message_events(request: Request, reply: Reply) -> Iterator[Event]:
    whole = _message(request, reply)
    first, last = ({"output_tokens": count} if reply.usage else {} for count in (1, request.output_tokens))
    begun: Json = whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | first}
    yield {"type": "message_start", "message": begun}
    for i, block in enumerate(whole["content"]):
        empty: Json
        if block["type"] == "text":
            empty, kind, key, text = {"text": ""}, "text_delta", "text", block["text"]
        else:
            empty, kind, key, text = {"input": {}}, "input_json_delta", "partial_json", json.dumps(block["input"])
        yield {"type": "content_block_start", "index": i, "content_block": block | empty}
        for piece in _pieces(text, reply.chunks):
            yield {"type": "content_block_delta", "index": i, "delta": {"type": kind, key: piece}}
        yield {"type": "content_block_stop", "index": i}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": whole["stop_reason"], "stop_sequence": None},
        "usage": last,
    }
    yield {"type": "message_stop"}


def _gemini(request: Request, reply: Reply) -> Json:
    parts: list[Json] = [{"functionCall": {"name": call.name, "args": call.arguments}} for call in reply.tool_calls]
    candidate = {
        "content": {"role": "model", "parts": parts or [{"text": reply.text}]},
        "finishReason": "MAX_TOKENS" if request.truncated else "STOP",
    }
    thoughts = min(reply.reasoning_tokens, request.output_tokens)
    usage = {
        "promptTokenCount": request.input_tokens,
        "cachedContentTokenCount": reply.cache_read_tokens,
        "candidatesTokenCount": request.output_tokens - thoughts,
        "thoughtsTokenCount": thoughts,
        "totalTokenCount": request.input_tokens + request.output_tokens,
    }
    return {
        "responseId": _id(""),
        "modelVersion": request.model,
        "candidates": [candidate | {"index": i} for i in range(request.choices)],
    } | ({"usageMetadata": usage} if reply.usage else {})


def _gemini_events(request: Request, reply: Reply) -> Iterator[Event]:
    whole = _gemini(request, reply)
    head = {key: whole[key] for key in ("responseId", "modelVersion")}
    *pieces, last = ([] if reply.tool_calls else _pieces(reply.text, reply.chunks)) or [""]
    for piece in pieces:
        content = {"role": "model", "parts": [{"text": piece}]}
        yield head | {"candidates": [{"index": i, "content": content} for i in range(request.choices)]}
    if last:
        whole["candidates"][0]["content"]["parts"] = [{"text": last}]
    yield whole


class ApiFormat(NamedTuple):
    whole: Callable[[Request, Reply], Json]
    events: Callable[[Request, Reply], Iterator[Event]]


FORMATS = {
    "chat": ApiFormat(_chat, _chat_events),
    "responses": ApiFormat(_response, _response_events),
    "embeddings": ApiFormat(_embeddings, lambda request, reply: iter([_embeddings(request, reply)])),
    "messages": ApiFormat(_message, _message_events),
    "gemini": ApiFormat(_gemini, _gemini_events),
}
