"""What a call costs. genai-prices is too slow to ask for each call, so a model's rates are resolved once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from math import ceil
from typing import TYPE_CHECKING

import msgspec

from killcord.storage.database import MINUTE, SECOND

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_SLOT = 15 * MINUTE
"""Prices depend on the date and the time of day, but never change within one period of this length."""


class Usage(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Input includes cache reads and writes, and output includes reasoning. None is a count that nobody reported."""

    input: int | None = None
    output: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    cache_write_1h: int | None = None
    reasoning: int | None = None


@dataclass(frozen=True, slots=True)
class Tier:
    """Picodollars per token. A call whose input is above `start` pays these rates for all its tokens."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    reasoning: int
    request: int = 0
    start: int = -1

    @classmethod
    def of(cls, per_million: Mapping[str, Decimal], start: int = -1) -> Tier:
        """From dollars per million tokens. Cached input with no price of its own costs as much as plain input."""
        rate = {name: ceil(price * 10**6) for name, price in per_million.items()}
        plain, output = rate["input"], rate.get("output", 0)
        write = rate.get("cache_write", plain)
        return cls(
            input=plain,
            output=output,
            cache_read=rate.get("cache_read", plain),
            cache_write=write,
            cache_write_1h=rate.get("cache_write_1h", write),
            reasoning=rate.get("output_reasoning", output),
            request=rate.get("request", 0),
            start=start,
        )


@dataclass(frozen=True, slots=True)
class Rates:
    tiers: tuple[Tier, ...]
    """Highest first."""
    unpriced: bool = False

    def tier(self, input_tokens: int) -> Tier:
        for tier in self.tiers:
            if input_tokens > tier.start:
                break
        return tier

    def cost(self, usage: Usage) -> int:
        """Nanodollars, rounded up."""
        total, read, write = usage.input or 0, usage.cache_read or 0, usage.cache_write or 0
        tier = self.tier(total)
        pico = max(total - read - write, 0) * tier.input + read * tier.cache_read + (usage.output or 0) * tier.output
        if write:
            hour = min(usage.cache_write_1h or 0, write)
            pico += (write - hour) * tier.cache_write + hour * tier.cache_write_1h
        if usage.reasoning:
            pico += min(usage.reasoning, usage.output or 0) * (tier.reasoning - tier.output)
        return -(-(pico + tier.request) // 1000)


FALLBACK = {"input": Decimal(15), "output": Decimal(75), "cache_write": Decimal("18.75"), "cache_write_1h": Decimal(30)}
"""Dollars per million tokens for a model with no known price: an expensive model's, with no cache discount."""
_FREE = Rates((Tier.of({"input": Decimal(0)}),))


class Prices:
    def __init__(self, overrides: Mapping[str, Tier] | None = None, fallback: Tier | None = None) -> None:
        """`overrides` is by model name, in which `*` matches anything. An exact name beats the first such pattern."""
        self.overrides = {name.lower(): Rates((tier,)) for name, tier in (overrides or {}).items()}
        self.fallback = Rates((fallback or Tier.of(FALLBACK),), unpriced=True)
        self._resolve_cached = lru_cache(maxsize=4096)(self._resolve)

    def rates(
        self, provider: str | None, model: str | None, requested: str | None, at: int, service_tier: str | None = None
    ) -> Rates:
        """The rates of the model that answered or, failing that, of the one that was `requested`."""
        return self._resolve_cached(provider, model, requested, at // _SLOT, service_tier)

    def _resolve(
        self, provider: str | None, model: str | None, requested: str | None, slot: int, service_tier: str | None
    ) -> Rates:
        names = [name.lower() for name in (model, requested) if name]
        exact = (self.overrides[name] for name in names if name in self.overrides)
        like = (rates for key, rates in self.overrides.items() if any(fnmatchcase(name, key) for name in names))
        if override := next(exact, None) or next(like, None):
            return override
        if provider == "ollama" and not any(name.endswith("cloud") for name in names):
            return _FREE
        for name in names:
            if listing := _listing(provider, name):
                moment = datetime.fromtimestamp(slot * _SLOT // SECOND, UTC)
                context = {"service_tier": service_tier} if service_tier else None
                if rates := _from_listing(listing.get_prices(moment, context)):
                    return rates
        return self.fallback


def load_listings() -> None:
    """Read the price list now, which takes most of a second, so that the first call does not wait for it."""
    _listing("openai", "gpt-4o")


@lru_cache(maxsize=4096)
def _listing(provider: str | None, model: str) -> ModelInfo | None:
    from genai_prices.data_snapshot import get_snapshot

    # Instrumentations give frameworks as providers, and routers write the provider in front of the model.
    prefix, _, rest = model.partition("/")
    guesses = [(provider, model), (None, model)]
    if rest:
        guesses[1:1] = [(prefix, rest), (None, model.rpartition("/")[2])]
    for provider_id, name in guesses:
        try:
            return get_snapshot().find_provider_model(name, None, provider_id, None)[1]
        except LookupError:
            continue
    return None


def _from_listing(listed: ModelPrice) -> Rates | None:
    """None for a model that is priced by something other than tokens."""
    from genai_prices.types import TieredPrices

    prices = {key: price for key, price in vars(listed).items() if price is not None}
    if not prices:
        return _FREE
    if "input_mtok" not in prices:
        return None

    def above(start: int, price: Decimal | TieredPrices) -> Decimal:
        if not isinstance(price, TieredPrices):
            return price
        return next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)

    starts = {tier.start for price in prices.values() if isinstance(price, TieredPrices) for tier in price.tiers}
    tiers = []
    for start in sorted({-1, *starts}, reverse=True):
        per_million = {key.removesuffix("_mtok"): above(start, price) for key, price in prices.items()}
        per_million["request"] = per_million.get("requests_kcount", Decimal(0)) * 1000
        tiers.append(Tier.of(per_million, start))
    return Rates(tuple(tiers))
