"""How much of a call's output the budget can afford, and how much of that to hold now."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from killcord.budgets.ledger import killing
from killcord.budgets.ledger.admission.waiting import Place
from killcord.budgets.ledger.bounds import Bound
from killcord.budgets.ledger.stored.accounts import SharedAccount, Spend, StoredRun, Waiter
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.pricing.calls import Quote
from killcord.protocol import budget_api
from killcord.storage.database import MINUTE

_PLENTY = {"last_resort": 2, "share": 3, "slice": 16}
"""A call is held whole if there is room for this many like it."""
_AMPLE = max(_PLENTY.values())
_FAN_OUT = 32
_CROWDED_FOR = 10 * MINUTE


@dataclass(slots=True)
class WorstCase:
    """The most that a request can use, by the cap on each of its choices."""

    request: budget_api.Reserve
    quote: Quote

    @property
    def pico_per_output(self) -> int:
        return self.quote.pico_per_output * self.request.choices

    @property
    def input_tokens(self) -> int:
        return self.request.input_tokens + self.quote.extra_tokens

    def at(self, cap: int) -> Spend:
        pico = self.quote.fixed_pico + cap * self.pico_per_output
        return Spend(1, self.input_tokens + cap * self.request.choices, min(-(-pico // 1000), 2**62))

    def grows_in(self, dimension: str) -> bool:
        """Whether a longer reply uses more of it."""
        return dimension == "tokens" or (dimension == "usd" and self.pico_per_output > 0)

    def largest_cap(self, dimension: str, left: int) -> int:
        """Negative when the call does not fit at any cap."""
        if dimension == "tokens":
            return (left - self.input_tokens) // self.request.choices
        if dimension == "usd" and self.pico_per_output:
            return (left * 1000 - self.quote.fixed_pico) // self.pico_per_output
        return self.request.max_output_tokens if getattr(self.at(0), dimension) <= left else -1


class Size(NamedTuple):
    spend: Spend
    cap: int
    """The most output that the budget affords."""
    held: int
    capped_by: Bound | None = None


def size(unit: UnitOfWork, run: StoredRun, spending: list[Bound], worst: WorstCase, place: Place) -> Size:
    cap, capped_by = _fit(unit, run, spending, worst)
    held = _to_hold(worst, cap, [bound for bound in spending if not bound.shadow], place, unit.now)
    return Size(worst.at(held), cap, held, capped_by)


def is_ample(bound: Bound, whole: Spend, now: int) -> bool:
    """Whether half of what is left would hold the call whole, with plenty of room and nobody waiting."""
    account, dimension = bound.account, bound.dimension
    needed: int = _AMPLE * getattr(whole, dimension) + getattr(account.held, dimension)
    return 2 * needed < bound.left(now) and not account.line


def _fit(unit: UnitOfWork, run: StoredRun, spending: list[Bound], worst: WorstCase) -> tuple[int, Bound | None]:
    """The output cap that fits what is unspent, and the bound that lowered it. Kills if no usable cap fits."""
    request = worst.request
    by = request.agents[-1] if request.agents else None
    cap, capped_by = request.max_output_tokens, None
    least = cap if request.min_output_tokens is None else min(request.min_output_tokens, cap)
    for bound in spending:
        # A limit of 0 refuses even a call that is said to need nothing.
        fits = worst.largest_cap(bound.dimension, bound.left(unit.now)) if bound.limit else -1
        if fits < least:
            if killing.breach(unit, run, bound, by, getattr(worst.at(least), bound.dimension)):
                break
        elif fits < cap and not bound.shadow:
            cap, capped_by = fits, bound
    return cap, capped_by


def free(bound: Bound, now: int, ahead: Sequence[Waiter] = ()) -> int:
    """What is not spent, held, or needed by those ahead in line."""
    taken: int = getattr(bound.account.held, bound.dimension)
    for waiter in ahead:
        taken += getattr(waiter.needs, bound.dimension)
    return bound.left(now) - taken


def room(bound: Bound, now: int, ahead: Sequence[Waiter], part: budget_api.PartialHold | None) -> int:
    """A call that can take a part leaves an eighth of the budget, so that streams in flight can grow."""
    leaves_some = part and bound.dimension != "steps" and (ahead or bound.account.held.steps)
    return free(bound, now, ahead) - (bound.left(now) // 8 if leaves_some else 0)


def _to_hold(worst: WorstCase, cap: int, enforced: list[Bound], place: Place, now: int) -> int:
    """How much output to hold: all of it while there is plenty of room, and less the more calls there are.

    A share that proves too small is money lost, so a call that is alone gets none.
    """
    if not (part := worst.request.part) or cap <= part.least:
        return cap
    held = cap
    for bound in enforced:
        if bound.dimension == "steps":
            if bound.left(now) <= 1 and part.kind != "slice":
                return cap  # A share that proved too small would need a second step.
        elif (_has_company(bound, part, now) or part.kind == "slice") and worst.grows_in(bound.dimension):
            ahead = place.ahead(bound)
            fraction = worst.largest_cap(bound.dimension, room(bound, now, ahead, part)) // _PLENTY[part.kind]
            if fraction < cap:
                held = min(held, max(fraction // (bound.account.held.steps + len(ahead) + 1), part.least))
    return held


def _has_company(bound: Bound, part: budget_api.PartialHold, now: int) -> bool:
    """Calls that overlap on a shared account are likely to do so again, and it remembers that."""
    account = bound.account
    crowded = bool(account.held.steps or account.line)
    if not isinstance(account, SharedAccount):
        return crowded
    account.crowded_ns = now if crowded else account.crowded_ns
    return crowded or (part.kind == "share" and now < account.crowded_ns + _CROWDED_FOR)


def shut_out(worst: WorstCase, size: Size, enforced: list[Bound], now: int) -> list[Bound]:
    """The bounds on which a call that is alone would leave too little for a fan-out that is just beginning."""
    part, cap = worst.request.part, size.cap
    if not part or part.kind == "slice" or size.held < cap or cap <= 2 * part.least:
        return []
    return [
        bound
        for bound in enforced
        if worst.grows_in(bound.dimension)
        and not (bound.account.held.steps or bound.account.line)
        and worst.largest_cap(bound.dimension, bound.left(now) * 7 // 8) - cap < _FAN_OUT * part.least
    ]
