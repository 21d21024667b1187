"""How instrumentations name things: a table of spellings, and the few emitters that need an exception."""

import re
from functools import lru_cache
from typing import Any

import msgspec

from killcord.budgets.pricing.reported import Usage
from killcord.collector.dialects import details, usage as usages, usage_json
from killcord.collector.dialects.logs import SCOPE as LOG_SCOPE
from killcord.collector.dialects.model import OPEN_ENDED, Kind, Sighting, SpanSource, TraceSpan
from killcord.collector.dialects.values import agent_name, amount, model_name, short
from killcord.storage.tables import span_names
from killcord.storage.tables.span_schema import CELERY_ACTION, TEMPORAL_ID

_USAGE = "gen_ai.usage."
_ASSOCIATION, _LANGSMITH = "traceloop.association.properties.", "langsmith.metadata."

SPELLINGS: dict[str, tuple[str, ...]] = {
    # Of the spellings that one span has, the first stands. They are never added up.
    "operation": span_names.OPERATION,
    "span_kind": span_names.SPAN_KIND,
    "vercel_operation": span_names.VERCEL_OPERATION,
    "run": ("killcord.run.id",),
    "call_id": ("killcord.call.id",),
    "agent": span_names.AGENT,
    "graph_node": span_names.GRAPH_NODE,
    "metadata": span_names.METADATA,
    "queue": (CELERY_ACTION, TEMPORAL_ID),
    "integration": (_ASSOCIATION + "ls_integration", _LANGSMITH + "ls_integration"),
    "graph_task": (_ASSOCIATION + "langgraph_checkpoint_ns", _LANGSMITH + "langgraph_checkpoint_ns"),
    "graph_thread": (_LANGSMITH + "thread_id",),
    "conversation": (
        "pydantic_ai.root_conversation_id",
        "gen_ai.conversation.id",
        "session.id",
        "traceloop.association.properties.thread_id",
    ),
    "tool": span_names.TOOL,
    "model": (
        "gen_ai.response.model",
        "llm.response.model_name",
        "ai.response.model",
        "llm.model_name",
        "langfuse.observation.model.name",
    ),
    "requested_model": ("gen_ai.request.model", "llm.request.model_name", "ai.model.id", "embedding.model_name"),
    "provider": ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system", "ai.model.provider"),
    "response_id": ("gen_ai.response.id", "ai.response.id"),
    "service_tier": (
        "openai.response.service_tier",
        "gen_ai.openai.response.service_tier",
        "gen_ai.response.service_tier",
        "anthropic.response.service_tier",
        # The tier that was asked for, which the provider may not have granted.
        "openai.request.service_tier",
        "gen_ai.openai.request.service_tier",
        "gen_ai.request.service_tier",
    ),
    "finish_reasons": ("gen_ai.response.finish_reasons",),
    "cache_hit": ("litellm.cache_hit",),
    "input": (
        "llm.token_count.prompt",
        "ai.usage.inputTokens",
        _USAGE + "input_tokens",
        _USAGE + "prompt_tokens",
        "llm.usage.prompt_tokens",
        "ai.usage.promptTokens",
        "ai.usage.tokens",
    ),
    "output": (
        "llm.token_count.completion",
        "ai.usage.outputTokens",
        _USAGE + "output_tokens",
        _USAGE + "completion_tokens",
        "llm.usage.completion_tokens",
        "ai.usage.completionTokens",
    ),
    "cache_read": (
        "llm.token_count.prompt_details.cache_read",
        "ai.usage.inputTokenDetails.cacheReadTokens",
        "ai.usage.cachedInputTokens",
        _USAGE + "cache_read.input_tokens",
        _USAGE + "cache_read_input_tokens",
        _USAGE + "cache_read_tokens",
        _USAGE + "input_cached_tokens",
        _USAGE + "details.cache_read_tokens",
        _USAGE + "cached_input_tokens",
        _USAGE + "cached_tokens",
        _USAGE + "input_tokens.cached",
    ),
    "cache_write": (
        "llm.token_count.prompt_details.cache_write",
        "ai.usage.inputTokenDetails.cacheWriteTokens",
        _USAGE + "cache_write.input_tokens",
        _USAGE + "cache_creation.input_tokens",
        _USAGE + "cache_write_input_tokens",
        _USAGE + "cache_creation_input_tokens",
        _USAGE + "cache_write_tokens",
        _USAGE + "details.cache_write_tokens",
        _USAGE + "cache_creation_tokens",
        _USAGE + "input_tokens.cache_write",
    ),
    "cache_write_5m": ("anthropic.usage.cache_creation.ephemeral_5m_input_tokens",),
    "cache_write_1h": (
        "anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
        _USAGE + "cache_creation.ephemeral_1h_input_tokens",
        _USAGE + "details.ephemeral_1h_input_tokens",
    ),
    "reasoning": (
        "llm.token_count.completion_details.reasoning",
        "ai.usage.outputTokenDetails.reasoningTokens",
        "ai.usage.reasoningTokens",
        _USAGE + "reasoning.output_tokens",
        _USAGE + "reasoning_tokens",
        _USAGE + "details.reasoning_tokens",
        _USAGE + "details.thoughts_tokens",
        _USAGE + "output_tokens.reasoning",
        "llm.usage.reasoning_tokens",
    ),
    "total": ("llm.token_count.total", "ai.usage.totalTokens", _USAGE + "total_tokens", "llm.usage.total_tokens"),
    "usage_json": (
        "langfuse.observation.usage_details",
        "langsmith.metadata.usage_metadata",
        "metadata.usage_object",
        "mlflow.chat.tokenUsage",
    ),
    "input_json": (_USAGE + "input_token_details",),
    "output_json": (_USAGE + "output_token_details",),
    "native_json": (_USAGE + "raw",),
    "genkit_json": ("genkit:output",),
    "genkit_name": ("genkit:name",),
    "logfire_type": ("logfire.span_type",),
    "may_hold_secrets": (
        *("error", "error.message", "error.stack", "exception.message", "exception.stacktrace"),
        *("otel.status_description", "celery.retry.reason", "killcord.dead_letter.error"),
        *("url.full", "url.query", "http.url", "http.target", "db.connection_string", "process.command_line"),
    ),
    # Claude Code's names are too plain to trust on any span but its own.
    "plain_input": ("input_tokens",),
    "plain_output": ("output_tokens",),
    "plain_cache_read": ("cache_read_tokens",),
    "plain_cache_write": ("cache_creation_tokens",),
    "plain_cache_write_1h": ("cache_creation_1h_tokens",),
    "plain_service_tier": ("service_tier",),
    "plain_speed": ("speed",),
    "plain_cost": ("cost_usd",),
    "plain_model": ("model",),
    "plain_request_id": ("request_id",),
}
COUNTS = frozenset(
    {"input", "output", "cache_read", "cache_write", "cache_write_5m", "cache_write_1h", "reasoning", "total"}
    | {"plain_input", "plain_output", "plain_cache_read", "plain_cache_write", "plain_cache_write_1h"}
)
"""The fields that are read as whole numbers. The rest are read as text."""
JSON = ("usage_json", "input_json", "output_json", "native_json", "genkit_json")

_FIELDS = (*SPELLINGS, "cache_is_apart", "details")
Fields: Any = msgspec.defstruct("Fields", [(name, Any, None) for name in _FIELDS], gc=False)
"""One span's value, or None, for each row of `SPELLINGS`, and whether its JSON left the cache out of the input."""

_KINDS, _SPAN_KINDS, _CLAUDE_CODE_KINDS = (
    {spelling: Kind[kind.upper()] for spelling, kind in kinds.items()}
    for kinds in (span_names.KINDS, span_names.SPAN_KINDS, span_names.CLAUDE_CODE_KINDS)
)
_NOT_MODELS = ("prompt", "retriever")
"""LangSmith gives these kinds of span the operations `chat` and `embeddings`."""
_OTHER_OPERATIONS = re.compile(
    r"agent|chain|task|step|cycle|workflow|tool|memory|retriev|plan|framework|speech|guardrail|eval|vector|unknown"
)
"""Operations that may name a model without calling it."""
_LANGCHAIN_AGENT = re.compile(span_names.AGENT_IN_METADATA)

PROVIDER_SDKS = frozenset({"com.anthropic.sdk.python"})
"""Scopes whose counts are the provider's own, and so beat any other span of the same call."""
_GEMINI_CLI = "gemini-cli"
_LOG_JITTER = 5 * 10**6
"""Its log records are timed by another clock than its spans, in whole milliseconds."""
_COUNTED_FROM_LOGS = frozenset(
    {"codex_cli_rs", "codex_exec", "codex_tui", "codex-tui", "codex-app-server", "codex_vscode", _GEMINI_CLI}
)
"""Services that report each call in a log record, and repeat some of its counts on their own spans."""

_MODEL, _TOOL, _AGENT, _OTHER = Kind.MODEL, Kind.TOOL, Kind.AGENT, Kind.OTHER


def read(span: TraceSpan, fields: Any, source: SpanSource) -> None:
    """Fill in a span, which comes with its ids, times, name and error, from its attributes."""
    name, operation = span.name or "", fields.operation
    kind = _KINDS.get(operation) or _SPAN_KINDS.get(fields.span_kind) or _OTHER
    if kind is _OTHER and fields.vercel_operation:
        kind = _KINDS.get(fields.vercel_operation.rpartition(".")[2], _OTHER)
    if name.startswith("claude_code."):
        kind = _claude_code(name, fields, source)
    elif operation == "llm_call" and source.service == _GEMINI_CLI and fields.input is not None:
        kind = _gemini_cli(span, fields, source)
    if operation != "create_agent":
        span.agent = _agent(fields, kind, name, source.scope)
    if fields.usage_json or fields.input_json or fields.output_json:
        usages.unpack(fields)
    if kind is _MODEL and fields.genkit_name:
        fields.model = fields.model or fields.genkit_name
        usage_json.read_genkit(fields, fields.genkit_json or "{}")
    if operation == "fetch_response":
        # The usage is that of the earlier call whose reply this is.
        kind = _OTHER
    elif fields.cache_hit in ("true", "True"):
        # So is the id. The sighting is kept so that the spans of other instrumentations around it are not counted.
        kind, span.cache_hit, fields.response_id = _MODEL, True, None
        span.sighting = _sighting(fields, usages.read(fields, source.scope))
    elif fields.input is not None or fields.output is not None:
        if kind is _MODEL or source.service not in _COUNTED_FROM_LOGS:
            span.sighting = _sighting(fields, usages.read(fields, source.scope))
            if source.scope == usages.SPRING_AI and kind is _MODEL and span.parent:
                span.reported, span.wants_tools = span.sighting.usage, "tool" in (fields.finish_reasons or "").lower()
    elif kind is _MODEL:
        if _only_prepares(fields, name, source.scope):
            kind = _OTHER
        elif span.error is None:
            span.sighting = _sighting(fields, None)
    elif kind is _OTHER and (fields.model or fields.requested_model) and _looks_like_a_call(span, fields, source):
        span.sighting = _sighting(fields, None)
    if span.sighting is not None and (fields.details or fields.usage_json or fields.native_json):
        details.read(span, span.sighting, fields, source.scope)
    if fields.plain_input is not None and source.scope == LOG_SCOPE:
        span.matched_by = fields.plain_input, None
    span.kind = kind
    # A model span makes a run only by the call that it is counted as, since another trace may have that call too.
    span.marked = kind is not _OTHER if span.sighting is None else kind > _MODEL
    span.run = fields.run or source.run
    span.call_id = fields.call_id
    span.name = (fields.tool or name) if kind is _TOOL else name if not span.parent or fields.run else None
    if fields.conversation:
        span.tags = {"conversation": fields.conversation}


def _agent(fields: Any, kind: Kind, name: str, scope: str) -> str | None:
    """`span_agent`, in history's SQL, makes the same choice."""
    if fields.metadata and (found := _LANGCHAIN_AGENT.search(fields.metadata)):
        try:
            return agent_name(short(msgspec.json.decode(found[1], type=str).replace("\0", "\ufffd")))
        except msgspec.DecodeError:
            pass
    agent: str | None = fields.agent
    if kind is _AGENT:
        if scope == span_names.NODES_AS_AGENTS:
            return None
        if not agent and scope.endswith(span_names.AGENTS_BY_SPAN_NAME):
            return name.removesuffix(".run")
        agent = agent or fields.graph_node
    return agent_name(agent) if agent and agent != span_names.PLACEHOLDER_AGENT else None


def _only_prepares(fields: Any, name: str, scope: str) -> bool:
    """Whether a model span with no usage is not the call: a preparation for it, or logfire's opening of a stream.

    logfire reports that call when the stream ends, in a log span beside this one.
    """
    opens_stream = scope.startswith("logfire.") and fields.logfire_type != "log" and not fields.response_id
    return opens_stream or "._prepare_" in name or fields.span_kind in _NOT_MODELS


def _looks_like_a_call(span: TraceSpan, fields: Any, source: SpanSource) -> bool:
    """For a span that names a model, but has no usage and no kind that we know."""
    name = span.name or ""
    return bool(
        (fields.provider or fields.response_id or fields.model)
        and not (span.error or fields.span_kind or fields.vercel_operation)
        and not _OTHER_OPERATIONS.search(fields.operation or "")
        and source.service not in _COUNTED_FROM_LOGS
        and not name.startswith("claude_code.")
        and not _only_prepares(fields, name, source.scope)
    )


def _claude_code(name: str, fields: Any, source: SpanSource) -> Kind:
    fields.run = fields.run or source.run or fields.conversation
    if name != "claude_code.llm_request":
        return _CLAUDE_CODE_KINDS.get(name, _OTHER)
    if fields.plain_input is not None:
        fields.cache_read, fields.cache_write = fields.plain_cache_read, fields.plain_cache_write
        fields.input = fields.plain_input + (fields.cache_read or 0) + (fields.cache_write or 0)
        fields.output, fields.cache_write_1h = fields.plain_output, fields.plain_cache_write_1h
    fields.service_tier = fields.service_tier or fields.plain_service_tier
    if fields.plain_speed or fields.plain_cost:
        fields.details = {"speed": fields.plain_speed, "stated_usd": amount(fields.plain_cost)} | (fields.details or {})
    fields.model = fields.model or fields.plain_model
    fields.response_id = fields.plain_request_id or fields.response_id
    return _MODEL


def _gemini_cli(span: TraceSpan, fields: Any, source: SpanSource) -> Kind:
    """Its log record has all the counts, but may never come. The two share no id, only their time and their prompt."""
    fields.run, fields.provider = fields.run or source.run or fields.conversation, fields.provider or "google"
    span.parent, span.entry, span.partial, span.matched_by = OPEN_ENDED, False, True, (fields.input, None)
    span.start, span.end = span.start - _LOG_JITTER, span.end + _LOG_JITTER
    return _MODEL


def _sighting(fields: Any, usage: Usage | None) -> Sighting:
    model, requested = _model_names(fields.model, fields.requested_model)
    return Sighting(usage, model, requested, fields.provider, fields.response_id, fields.service_tier)


@lru_cache(maxsize=1024)
def _model_names(answered: str | None, requested: str | None) -> tuple[str | None, str | None]:
    model, requested = model_name(answered or requested), model_name(requested)
    return model, None if requested == model else requested
