"""The model APIs that the gate knows, as a table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from killcord._gate import reading
from killcord._gate.reading import Reading
from killcord._gate.values import Json, count, dig

Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Api:
    path: str
    """A pattern for the end of the URL's path."""
    needs: Sequence[str]
    """A request has one of these fields. Other services have paths such as /messages too."""
    provider: str
    operation: str
    read: Callable[[Reading, Json], None]
    """Takes in a whole reply, or one event of a stream."""
    caps: Sequence[Path] = ()
    """Where the output cap goes, in each spelling. Empty if the API takes none."""
    least_cap: Callable[[Json], int] = lambda body: 16
    choices: Sequence[Path] = ()
    makes_output: bool = True
    usage_on_request: bool = False
    """A stream reports usage only with `stream_options.include_usage`."""
    tool_overhead: int = 30
    """The tokens of the instructions that the provider adds when a request has tools."""


def _above_thinking_budget(body: Json) -> int:
    return max(16, (count(dig(body, "thinking", "budget_tokens")) or 0) + 1)


def _room_for_compaction(body: Json) -> int:
    items = body.get("input")
    return 20_000 if isinstance(items, list) and any(dig(i, "type") == "compaction_trigger" for i in items) else 16


APIS = (
    Api(
        r"/chat/completions",
        ["messages"],
        "openai",
        "chat",
        reading.chat,
        caps=[("max_completion_tokens",), ("max_tokens",)],
        choices=[("n",)],
        usage_on_request=True,
    ),
    Api(
        r"/completions",
        ["prompt"],
        "openai",
        "text_completion",
        reading.chat,
        caps=[("max_tokens",)],
        choices=[("best_of",), ("n",)],
        usage_on_request=True,
    ),
    Api(
        r"/responses",
        ["input", "prompt", "previous_response_id", "conversation", "instructions"],
        "openai",
        "chat",
        reading.responses,
        caps=[("max_output_tokens",)],
        least_cap=_room_for_compaction,
    ),
    Api(r"/responses/compact", ["input", "previous_response_id"], "openai", "chat", reading.responses),
    Api(r"/embeddings", ["input"], "openai", "embeddings", reading.chat, makes_output=False),
    Api(
        r"/messages|/anthropic/models/[^/]+:(?:rawPredict|streamRawPredict)",
        ["messages"],
        "anthropic",
        "chat",
        reading.messages,
        caps=[("max_tokens",)],
        least_cap=_above_thinking_budget,
        tool_overhead=700,
    ),
    Api(
        r"/[^/]+:(?:generateContent|streamGenerateContent)",
        ["contents"],
        "gcp.gemini",
        "generate_content",
        reading.gemini,
        caps=[
            ("generationConfig", "maxOutputTokens"),
            ("generationConfig", "max_output_tokens"),
            ("generation_config", "max_output_tokens"),
            ("generation_config", "maxOutputTokens"),
        ],
        choices=[
            ("generationConfig", "candidateCount"),
            ("generationConfig", "candidate_count"),
            ("generation_config", "candidate_count"),
        ],
    ),
)

PROVIDERS = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "services.ai.azure.com": "azure.ai.inference",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.x.ai": "x_ai",
    "api.perplexity.ai": "perplexity",
    "api.together.xyz": "together",
    "api.fireworks.ai": "fireworks",
    "api.cerebras.ai": "cerebras",
    "openrouter.ai": "openrouter",
}
"""By the end of the host's name. Prices differ between providers of one model."""

_PATHS = re.compile("(?:{})/?$".format("|".join(f"({api.path})" for api in APIS)))
_MODEL_IN_PATH = re.compile(r"/(?:deployments|models|tunedModels|endpoints)/([^/:]+)[/:]")


def api_at(path: str) -> Api | None:
    match = _PATHS.search(path)
    return APIS[match.lastindex - 1] if match and match.lastindex else None


def provider_at(host: str) -> str | None:
    return next((name for suffix, name in PROVIDERS.items() if host.endswith(suffix)), None)


def model_in(path: str) -> str | None:
    match = _MODEL_IN_PATH.search(path)
    return match[1] if match else None
