"""Cohere's chat, embed and rerank APIs, in versions 1 and 2."""

import json
from collections.abc import Iterator
from typing import Any

from killcord.testing.formats.common import (
    SSE,
    VECTOR,
    ApiFormat,
    Endpoint,
    Event,
    Framing,
    Json,
    count_inputs,
    json_lines,
    new_id,
    pieces,
)
from killcord.testing.script import Reply, Request

_TEMPLATE_TOKENS = 200
"""Cohere reports the tokens of its own prompt template in `tokens`, and leaves them out of `billed_units`."""


def _usage(request: Request, reply: Reply) -> Json:
    billed = {"input_tokens": request.input_tokens, "output_tokens": request.output_tokens}
    tokens = billed | {"input_tokens": request.input_tokens + _TEMPLATE_TOKENS}
    return {"billed_units": billed, "tokens": tokens, "cached_tokens": reply.cache_read_tokens}


def _meta(request: Request, reply: Reply, usage: Json) -> Json:
    return {"api_version": {"version": "2" if "/v2/" in request.path else "1"}} | (usage if reply.usage else {})


def _chat(request: Request, reply: Reply) -> Json:
    functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in reply.tool_calls]
    calls = [{"id": new_id("call_"), "type": "function", "function": function} for function in functions]
    said: Json = {"tool_calls": calls} if calls else {"content": [{"type": "text", "text": reply.text}]}
    return {
        "id": new_id(),
        "message": {"role": "assistant"} | said,
        "finish_reason": "MAX_TOKENS" if request.truncated else "TOOL_CALL" if calls else "COMPLETE",
    } | ({"usage": _usage(request, reply)} if reply.usage else {})


def _chat_events(request: Request, reply: Reply) -> Iterator[Event]:
    def event(kind: str, index: int, **message: Any) -> Json:
        return {"type": kind, "index": index} | ({"delta": {"message": message}} if message else {})

    whole = _chat(request, reply)
    begun = {"role": "assistant", "content": [], "tool_plan": "", "tool_calls": [], "citations": []}
    yield {"id": whole["id"], "type": "message-start", "delta": {"message": begun}}
    for i, call in enumerate(whole["message"].get("tool_calls", ())):
        yield event("tool-call-start", i, tool_calls=call | {"function": call["function"] | {"arguments": ""}})
        for piece in pieces(call["function"]["arguments"], reply.chunks):
            yield event("tool-call-delta", i, tool_calls={"function": {"arguments": piece}})
        yield event("tool-call-end", i)
    if not reply.tool_calls:
        yield event("content-start", 0, content={"type": "text", "text": ""})
        for piece in pieces(reply.text, reply.chunks):
            yield event("content-delta", 0, content={"text": piece})
        yield event("content-end", 0)
    yield {"type": "message-end", "delta": {key: whole[key] for key in ("finish_reason", "usage") if key in whole}}
    yield "[DONE]"


def _chat_v1(request: Request, reply: Reply) -> Json:
    calls = [{"name": call.name, "parameters": call.arguments} for call in reply.tool_calls]
    whole: Json = {
        "response_id": new_id(),
        "generation_id": new_id(),
        "text": "" if calls else reply.text,
        "finish_reason": "MAX_TOKENS" if request.truncated else "COMPLETE",
        "meta": _meta(request, reply, _usage(request, reply)),
    }
    return whole | ({"tool_calls": calls} if calls else {})


def _chat_v1_events(request: Request, reply: Reply) -> Iterator[Event]:
    def event(kind: str, **fields: Any) -> Json:
        return {"is_finished": kind == "stream-end", "event_type": kind} | fields

    whole = _chat_v1(request, reply)
    yield event("stream-start", generation_id=whole["generation_id"])
    for piece in pieces(whole["text"], reply.chunks):
        yield event("text-generation", text=piece)
    for i, call in enumerate(reply.tool_calls):
        yield event("tool-calls-chunk", tool_call_delta={"index": i, "name": call.name})
        for piece in pieces(json.dumps(call.arguments), reply.chunks):
            yield event("tool-calls-chunk", tool_call_delta={"index": i, "parameters": piece})
    if reply.tool_calls:
        yield event("tool-calls-generation", tool_calls=whole["tool_calls"])
    yield event("stream-end", response=whole, finish_reason=whole["finish_reason"])


def _embeddings(request: Request, reply: Reply) -> Json:
    body = request.body
    vectors = [VECTOR] * count_inputs(body.get("texts") or body.get("inputs") or body.get("images"))
    by_type = "/v2/" in request.path or body.get("embedding_types")
    return {
        "id": new_id(),
        "response_type": "embeddings_by_type" if by_type else "embeddings_floats",
        "embeddings": {"float": vectors} if by_type else vectors,
        "texts": body.get("texts", []),
        "meta": _meta(request, reply, {"billed_units": {"input_tokens": request.input_tokens}}),
    }


def _ranking(request: Request, reply: Reply) -> Json:
    ranked = request.body.get("documents", [])[: request.body.get("top_n")]
    return {
        "id": new_id(),
        "results": [{"index": i, "relevance_score": 1 / (i + 1)} for i in range(len(ranked))],
        "meta": _meta(request, reply, {"billed_units": {"search_units": 1}}),
    }


def _error(reply: Reply) -> Json:
    return {"id": new_id(), "message": reply.text}


_LINES = Framing("application/stream+json", json_lines)

ENDPOINTS = (
    Endpoint("cohere", r"/v2/chat$", ApiFormat(_chat, _chat_events, SSE, ("max_tokens",), error=_error)),
    Endpoint("cohere-v1", r"/v1/chat$", ApiFormat(_chat_v1, _chat_v1_events, _LINES, ("max_tokens",), error=_error)),
    Endpoint("cohere-embeddings", r"/v[12]/embed$", ApiFormat(_embeddings, bills="input", error=_error)),
    Endpoint("cohere-rerank", r"/v[12]/rerank$", ApiFormat(_ranking, bills="nothing", error=_error)),
)
