"""Ollama's own chat, generate and embed APIs."""

from collections.abc import Iterator
from typing import Any

from killcord.testing.formats.common import (
    CREATED_AT,
    VECTOR,
    ApiFormat,
    Endpoint,
    Event,
    Framing,
    Json,
    count_inputs,
    json_lines,
    pieces,
)
from killcord.testing.script import Reply, Request

_NANOSECONDS = 100_000_000


def _line(request: Request, **fields: Any) -> Json:
    return {"model": request.model, "created_at": CREATED_AT} | fields | {"done": False}


def _end(request: Request, reply: Reply) -> Json:
    end: Json = {"done": True, "done_reason": "length" if request.truncated else "stop"}
    end |= {f"{part}_duration": _NANOSECONDS for part in ("total", "load", "prompt_eval", "eval")}
    counts = {"prompt_eval_count": request.input_tokens, "eval_count": request.output_tokens}
    return end | (counts if reply.usage else {})


def _message(reply: Reply) -> Json:
    calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in reply.tool_calls]
    said: Json = {"content": "", "tool_calls": calls} if calls else {"content": reply.text}
    return {"role": "assistant"} | said


def _chat(request: Request, reply: Reply) -> Json:
    return _line(request, message=_message(reply)) | _end(request, reply)


def _chat_events(request: Request, reply: Reply) -> Iterator[Event]:
    message = _message(reply)
    for piece in pieces(message["content"], reply.chunks):
        yield _line(request, message=message | {"content": piece})
    if reply.tool_calls:
        yield _line(request, message=message)
    yield _line(request, message={"role": "assistant", "content": ""}) | _end(request, reply)


def _generation(request: Request, reply: Reply) -> Json:
    return _line(request, response=reply.text, context=[1, 2, 3]) | _end(request, reply)


def _generation_events(request: Request, reply: Reply) -> Iterator[Event]:
    for piece in pieces(reply.text, reply.chunks):
        yield _line(request, response=piece)
    yield _generation(request, reply) | {"response": ""}


def _embeddings(request: Request, reply: Reply) -> Json:
    return {
        "model": request.model,
        "embeddings": [VECTOR] * count_inputs(request.body.get("input")),
        "total_duration": _NANOSECONDS,
        "load_duration": _NANOSECONDS,
    } | ({"prompt_eval_count": request.input_tokens} if reply.usage else {})


def _error(reply: Reply) -> Json:
    return {"error": reply.text}


def _unless_refused(body: Json) -> bool:
    return body.get("stream") is not False


_CHAT = ApiFormat(
    _chat, _chat_events, Framing("application/x-ndjson", json_lines), ("options.num_predict",), error=_error
)
_GENERATE = _CHAT._replace(whole=_generation, events=_generation_events)

ENDPOINTS = (
    Endpoint("ollama", r"/api/chat$", _CHAT, _unless_refused),
    Endpoint("ollama", r"/api/generate$", _GENERATE, _unless_refused),
    Endpoint("ollama-embeddings", r"/api/embed$", ApiFormat(_embeddings, bills="input", error=_error)),
)
