"""The things that a budget can limit. Inside the ledger each is an integer: dollars and seconds are in billionths."""

from dataclasses import dataclass
from decimal import Decimal

from killcord.protocol import budget_api
from killcord.protocol.budget_api import Reason

NANO = 10**9
Limits = dict[str, int]
"""By dimension name. An absent dimension is unlimited."""


@dataclass(frozen=True)
class Dimension:
    reason: Reason
    template: str
    scale: int = 1
    decimals: int = 6

    def inward(self, value: float | Decimal) -> int:
        return round(Decimal(str(value)) * self.scale)

    def outward(self, amount: int) -> float:
        return amount / self.scale if self.scale > 1 else amount

    def show(self, amount: int) -> str:
        number = f"{self.outward(amount):,.{self.decimals}f}".rstrip("0").rstrip(".")
        return self.template.format(number, s="" if amount == 1 else "s")


DIMENSIONS = {
    "steps": Dimension(Reason.STEPS, "{} step{s}"),
    "tokens": Dimension(Reason.TOKENS, "{} token{s}"),
    "usd": Dimension(Reason.COST, "${}", NANO),
    "seconds": Dimension(Reason.WALL_CLOCK, "{} s", NANO, 2),
    "tool_calls": Dimension(Reason.TOOL_CALLS, "{} tool call{s}"),
    "retries": Dimension(Reason.RETRIES, "{} retries"),
    "repeats": Dimension(Reason.LOOP, "{} identical call{s} running"),
}
_MOST = {name: 10**18 if dimension.scale > 1 else 10**15 for name, dimension in DIMENSIONS.items()}
SPEND = ("steps", "tokens", "usd")
"""What a model call uses, and all that a budget shared between runs can limit."""


def from_wire(limits: budget_api.Limits) -> Limits:
    return {name: DIMENSIONS[name].inward(value) for name, value in limits if value is not None}


def to_wire(limits: Limits) -> budget_api.Limits:
    """Top-ups can raise a limit above the API's maximum. It is then reported as unlimited."""
    values = {name: DIMENSIONS[name].outward(min(amount, _MOST[name])) for name, amount in limits.items()}
    return budget_api.Limits.model_validate(values)


def describe(limits: Limits) -> str:
    return ", ".join(DIMENSIONS[name].show(amount) for name, amount in limits.items())
