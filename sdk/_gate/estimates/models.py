"""What the shim must know of a model to work out a call's worst case. Prices are the sidecar's business."""

import re
from functools import lru_cache
from typing import NamedTuple, TypeVar

T = TypeVar("T")

UNKNOWN_MAX_OUTPUT = 131_072


class Tokenizer(NamedTuple):
    ratio: float
    """This model's tokens for a text, as a multiple of the count by OpenAI's tokenizers."""
    digits_per_token: int


_OPENAI = r"(chat)?gpt-(?!oss)|o\d\b|codex-|text-embedding-(3|ada)"

# In each table the first match wins.
_MAX_OUTPUT = {
    r"gpt-4o-2024-05-13|gpt-4-turbo|gpt-4-\d{4}-preview": 4_096,
    r"(chat)?gpt-4o\b|gpt-5(\.[123])?-chat": 16_384,
    r"gpt-4\.1\b|gpt-4-32k": 32_768,
    r"gpt-4(-\d{4})?$": 8_192,
    r"gpt-3\.?5-turbo": 16_385,
    r"gpt-5-pro": 272_000,
    r"gpt-5\b": 128_000,
    r"o[134]\b": 100_000,
    r"gemini-(1\.5|2\.0)-(?!.*thinking)": 8_192,
    r"gemini-(2\.5|3)\b": 65_536,
}
_TOKENIZERS = {_OPENAI: Tokenizer(1, 3), r"claude": Tokenizer(1.5, 1)}
_IMAGE_TOKENS = {r"gpt-4o-mini": 48_169, r"gpt-4o\b|gpt-4\.1(-\d|$)|o[13]\b": 1_445, r"claude|gemini": 5_000}


def _look_up(table: dict[str, T], model: str | None, default: T) -> T:
    """Gateways and fine-tuning put a prefix before the name: `openai/gpt-4o`, `ft:gpt-4o`, `anthropic.claude`."""
    name = (model or "").lower()
    return next((value for pattern, value in table.items() if re.search(rf"(^|[/:.])({pattern})", name)), default)


@lru_cache(256)
def max_output_tokens(model: str | None) -> int:
    return _look_up(_MAX_OUTPUT, model, UNKNOWN_MAX_OUTPUT)


@lru_cache(256)
def tokenizer(model: str | None) -> Tokenizer:
    return _look_up(_TOKENIZERS, model, Tokenizer(1.2, 1))


@lru_cache(256)
def image_tokens(model: str | None) -> int:
    """The most that one image comes to."""
    return _look_up(_IMAGE_TOKENS, model, 12_000)


@lru_cache(256)
def is_openai(model: str | None) -> bool:
    return _look_up({_OPENAI: True}, model, False)
