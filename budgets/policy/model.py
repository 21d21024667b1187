"""A policy's budgets, and which of them apply to a run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache

from killcord.budgets.policy.dimensions import NANO, Limits
from killcord.budgets.pricing.prices import Prices
from killcord.storage.database import DAY, HOUR, SECOND

BUILT_IN: Limits = {
    "steps": 1000,
    "tokens": 100_000_000,
    "usd": 100 * NANO,
    "seconds": DAY,
    "tool_calls": 5000,
    "retries": 500,
}
"""The default limits of a run, used where neither the policy nor the code sets one."""

WINDOWS = ("hour", "day", "month")
FOREVER = 2**63 - 1
WARN_AT = 0.8


@dataclass(frozen=True)
class NamedPlan:
    """Other limits for some of a shared budget's accounts. A limit that it leaves out is the budget's own."""

    name: str
    values: frozenset[str]
    limits: Limits


@dataclass(frozen=True, eq=False)
class Budget:
    name: str
    per: str
    limits: Limits
    window: str | None = None
    match: Mapping[str, frozenset[str]] = field(default_factory=dict)
    shadow: bool = False
    warn_at: float | None = WARN_AT
    """The share of a limit at which a shared account sends an event."""
    plans: tuple[NamedPlan, ...] = ()
    plan: str | None = None
    """Set in the copies that `named` holds."""

    @cached_property
    def named(self) -> dict[str, "Budget"]:
        """For each value of `per` that is on a plan, this budget with that plan's limits."""
        found: dict[str, Budget] = {}
        for plan in self.plans:
            found |= dict.fromkeys(
                plan.values, replace(self, limits=self.limits | plan.limits, plans=(), plan=plan.name)
            )
        return found

    def of(self, value: str) -> "Budget":
        """The budget as it applies to one account."""
        return self.named.get(value, self)

    @property
    def shared(self) -> bool:
        """Whether its accounts span runs."""
        return self.window is not None or self.per not in ("run", "agent")

    def covers(self, agent: str) -> bool:
        return "agent" not in self.match or agent in self.match["agent"]

    def scopes(self, label: str | None, agents: Sequence[str]) -> Iterable[str]:
        """The values of `per` whose accounts a call inside these agents draws on. `label` is its run's."""
        if self.per == "agent":
            return filter(self.covers, dict.fromkeys(agents))
        return (label,) if label is not None and ("agent" not in self.match or any(map(self.covers, agents))) else ()

    def period(self, at: int) -> tuple[int, int]:
        """The start and end of the UTC window that holds this moment."""
        if self.window is None:
            return 0, FOREVER
        if self.window == "month":
            first = datetime.fromtimestamp(at // DAY * DAY // SECOND, UTC).replace(day=1)
            following = (first + timedelta(days=32)).replace(day=1)
            return int(first.timestamp()) * SECOND, min(int(following.timestamp()) * SECOND, FOREVER)
        length = HOUR if self.window == "hour" else DAY
        return at - at % length, min(at - at % length + length, FOREVER)


@dataclass(frozen=True)
class Plan:
    """The budgets whose `match` a run meets, apart from any condition on the agent."""

    run: tuple[Budget, ...]
    agent: tuple[Budget, ...]
    shared: tuple[Budget, ...]
    unset: Limits
    """The built-in limits that no enforced budget here replaces."""


class Policy:
    def __init__(
        self, budgets: Sequence[Budget] = (), prices: Prices | None = None, side_effects: Iterable[str] = ()
    ) -> None:
        self.budgets = tuple(budgets)
        self.shared = {budget.name: budget for budget in budgets if budget.shared}
        self.prices = prices or Prices()
        self.side_effects = frozenset(side_effects)
        """The names of the tools whose spans are attempts at operations."""
        self._keys = sorted({key for budget in budgets for key in budget.match} - {"agent"})
        # Each budget is filed under one of its conditions, so that a run meets only those that might apply.
        self._filed: dict[tuple[str, str] | None, list[int]] = defaultdict(list)
        for position, budget in enumerate(budgets):
            key = next((key for key in budget.match if key != "agent"), None)
            for condition in [(key, value) for value in budget.match[key]] if key else [None]:
                self._filed[condition].append(position)
        self._plan_cached = lru_cache(maxsize=4096)(self._plan)

    def plan(self, labels: Mapping[str, str]) -> Plan:
        return self._plan_cached(tuple([(key, labels[key]) for key in self._keys if key in labels]))

    def shares(self, runs: Iterable[Mapping[str, str]]) -> list[tuple[Budget, str | None]]:
        """The shared budgets that match any of these runs' labels, each once for each value of its `per`."""
        found: dict[tuple[Budget, str | None], None] = {}
        for labels in runs:
            for budget in self.plan(labels).shared:
                if budget.per == "agent" or budget.per in labels:
                    found[budget, None if budget.per == "agent" else labels[budget.per]] = None
        return list(found)

    def _plan(self, labels: tuple[tuple[str, str], ...]) -> Plan:
        values = dict(labels)
        candidates = sorted(position for condition in (None, *labels) for position in self._filed.get(condition, ()))
        met = [
            budget
            for budget in map(self.budgets.__getitem__, candidates)
            if all(key == "agent" or values.get(key) in allowed for key, allowed in budget.match.items())
        ]
        run = tuple(budget for budget in met if budget.per == "run")
        enforced = {name for budget in run if not budget.shadow for name in budget.limits}
        return Plan(
            run=run,
            agent=tuple(budget for budget in met if budget.per == "agent" and not budget.shared),
            shared=tuple(budget for budget in met if budget.shared),
            unset={name: limit for name, limit in BUILT_IN.items() if name not in enforced},
        )
