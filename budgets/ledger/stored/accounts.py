"""What the ledger remembers of runs, agents and shared budgets. Stored by position: new fields go last."""

from collections.abc import Iterator

import msgspec

from killcord.budgets.ledger.stored.stored_delivery import StoredDelivery
from killcord.budgets.policy.dimensions import SPEND, Limits
from killcord.budgets.records import RunRecord
from killcord.protocol import budget_api
from killcord.storage.cleanup.expiry import RESEND_WINDOW
from killcord.storage.database import HOUR, SECOND

_MOST = 2**62
Outer = dict[str, list[str]]
"""The enclosing runs by id, each with the agents that were open in it."""
Parent = tuple[str, list[str]]
"""The nearest of them."""

_MOST_STOPS_KEPT = 100


class Spend(msgspec.Struct, array_like=True, gc=False):
    steps: int = 0
    tokens: int = 0
    usd: int = 0

    def add(self, other: "Spend", sign: int = 1) -> None:
        self.steps += sign * other.steps
        self.tokens += sign * other.tokens
        self.usd += sign * other.usd

    def clamp(self) -> None:
        """Clamp to the range that the database can store, and never refund more than was charged."""
        if not (self.steps >= 0 and self.tokens >= 0 and 0 <= self.usd <= _MOST):
            self.steps, self.tokens, self.usd = max(self.steps, 0), max(self.tokens, 0), min(max(self.usd, 0), _MOST)


class StoredKill(msgspec.Struct, array_like=True, gc=False):
    reason: budget_api.Reason
    message: str
    budget: str
    at_ns: int
    agent: str | None = None
    by: str | None = None
    limit: float | None = None
    used: float | None = None
    account: str | None = None
    """The shared account that ran out, to which a top-up then goes."""
    freeze: str | None = None
    """The freeze that made it. It lasts only as long as that does."""
    repeated: bool = False
    """The run is only turned away: by a freeze, or by an account whose first dead letter stands for this one too."""
    too_large: str | None = None
    """Set if the shared account is not spent: the call was too large for its whole "limit", or for the "rest"."""

    def to_wire(self) -> budget_api.Kill:
        fields = {name: getattr(self, name) for name in ("reason", "message", "budget", "agent", "by", "limit", "used")}
        return budget_api.Kill(at=self.at_ns / SECOND, **fields)


class Ending(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How a run's topmost span ended."""

    at_ns: int
    error: str | None
    agent: str | None
    certain: bool = True
    """False if that span has a parent in another process, whose spans may yet come."""
    state: str | None = None
    """Set if the error alone does not tell."""

    def beats(self, other: "Ending | None") -> bool:
        return other is None or (self.certain, self.at_ns) >= (other.certain, other.at_ns)


class Waiter(msgspec.Struct, array_like=True, gc=False):
    """A call in an account's line."""

    id: str
    since_ns: int
    until_ns: int
    needs: Spend


class Account(msgspec.Struct, array_like=True, gc=False):
    used: Spend = msgspec.field(default_factory=Spend)
    held: Spend = msgspec.field(default_factory=Spend)
    extra: Limits = {}
    """What operators have added to every limit on this account."""

    def reading(self, dimension: str, now: int) -> int:
        amount: int = getattr(self.used, dimension)
        return amount


class SharedAccount(Account):
    budget: str = ""
    scope: str = ""
    starts_ns: int = 0
    ends_ns: int = 0
    line: list[Waiter] = []
    crowded_ns: int = 0
    """When a call that could take a part last found others here."""
    warned: bool = False
    """It has sent its event for passing a share of a limit."""
    refused: int = 0
    """How many runs it has stopped."""
    capped_at: Limits = {}
    """Its limits when it last made a dead letter."""
    revision: int = 0
    topped_up_for: str | None = None
    """The run whose top-up was the last decision about it."""
    recorded_ns: int = 0
    """When history first heard of it, if it has no window."""
    too_large_at: dict[str, Limits] = {}
    """As `capped_at`, for each way in which a call was too large."""


class RunAccount(Account):
    """The account of a run, or of an agent in one."""

    limits: Limits = {}
    """The limits that were set in code."""
    guarded: bool = False
    """True if a shim opened it. Its time is then measured by the sidecar's clock."""
    kill: StoredKill | None = None
    elapsed_ns: int = 0
    running_since_ns: int | None = None
    entries: list[str] = []
    tools_asked: int = 0
    tools_seen: int = 0
    """Tool calls are seen in replies, in spans, or in both. The larger of the two totals is used."""
    retries: int = 0
    streaks: dict[str, tuple[str, int]] = {}
    """By kind of call: the last fingerprint, and how many times in a row it has come."""
    inner: Limits = {}
    """What the runs opened inside it have used. It counts against the limits here, and is in history as theirs."""
    from_earlier: bool = False
    """Its limits were set in an earlier delivery of the run, so the next code to open it replaces them."""
    line: list[Waiter] = []
    periods: list[tuple[int, int]] = []
    """The start and end of an agent's latest spans, so that time in which several ran counts once."""

    @property
    def is_used(self) -> bool:
        """False for an agent whose spans have all proved to be another run's."""
        return bool(self.guarded or self.elapsed_ns or self.used.steps or self.tools_seen or self.periods)

    def reading(self, dimension: str, now: int) -> int:
        if dimension in SPEND:
            spent: int = getattr(self.used, dimension)
            return spent + self.inner.get(dimension, 0) if self.inner else spent
        if dimension == "seconds":
            return self.elapsed_ns + (0 if self.running_since_ns is None else max(now - self.running_since_ns, 0))
        if dimension == "repeats":
            return max((length for _, length in self.streaks.values()), default=0)
        own = max(self.tools_asked, self.tools_seen) if dimension == "tool_calls" else self.retries
        return own + self.inner.get(dimension, 0)

    def start_clock(self, at: int) -> None:
        if self.running_since_ns is None:
            self.running_since_ns = at

    def stop_clock(self, at: int) -> None:
        if self.running_since_ns is not None:
            self.elapsed_ns, self.running_since_ns = self.reading("seconds", at), None

    def streak(self, kind: str, fingerprint: str) -> int:
        """How long the streak would be with this call."""
        last, length = self.streaks.get(kind, ("", 0))
        return length + 1 if last == fingerprint else 1

    def repeat(self, kind: str, fingerprint: str | None) -> None:
        if fingerprint:
            self.streaks[kind] = (fingerprint, self.streak(kind, fingerprint))


class StoredRun(msgspec.Struct, array_like=True, gc=False):
    id: str
    received_ns: int
    active_ns: int
    started_ns: int
    name: str | None = None
    service: str | None = None
    version: str | None = None
    tags: dict[str, str] = {}
    trace_id: str | None = None
    resumable: bool = False
    account: RunAccount = msgspec.field(default_factory=RunAccount)
    agents: dict[str, RunAccount] = {}
    hours: dict[str, dict[int, Spend]] = {}
    """Spend by agents (joined by NUL) and hour, so that a tag that arrives late can bring it to a shared account."""
    unreported_calls: int = 0
    estimated_calls: int = 0
    unpriced_calls: int = 0
    evidence: int = 0
    """How many spans show that this is a run. If late spans move them all to another run, it is deleted."""
    last_span_ns: int = 0
    running: bool = True
    ended_ns: int | None = None
    outcome: str | None = None
    """How it last ended, not counting kills. Resuming the run does not clear it."""
    straggling: bool = False
    """A call after its end reopened it, so it may never be ended again."""
    error: str | None = None
    error_agent: str | None = None
    shadow_kills: list[StoredKill] = []
    released: bool = False
    """A person has dealt with its kill, so it may be forgotten."""
    counted: tuple[str, str, str] | None = None
    """The labels under which it is counted as finished, if that was before it had `deliveries`."""
    outer: Outer = {}
    likely_ending: Ending | None = None
    """The ending that applies if no more spans come."""
    enclosing: list[dict[str, str]] = []
    """The labels of the runs whose spans are around this run's."""
    resumed: bool = False
    """It came back from the archive with a fresh budget."""
    rooted: bool = False
    """Its topmost span has arrived, or the shim named its trace. So it is not a late part of an earlier run."""
    ends: str | None = None
    """`Opening.ends`, for a run that a call opened."""
    unguarded_calls: int = 0
    """How many of its steps are known only from spans."""
    bypassed: list[str] = []
    """What its processes have reached around the gate."""
    counted_as_bypassed: str | None = None
    """The service under which it is."""
    warned: bool = False
    is_command: bool = False
    """It was last opened around a whole program, by `killcord run`, or by an integration."""
    at_entry: Limits = {}
    """What it had used when its block was last entered. The built-in limits count from there."""
    pauses: list[tuple[int, int]] = []
    """The long gaps between its spans, the earliest first."""
    paused_ns: int = 0
    """The length of those that are too old to list."""
    deliveries: list[StoredDelivery] = []
    """The live ones, and the latest of those that have ended."""
    listed: bool = False
    """History has a row for each of its deliveries."""
    noted: tuple[str, int] | None = None
    """The state, and the number of the delivery, that the counters and the observers last heard of."""
    needs_person: bool = False
    """A person has topped it up or re-driven it, and no delivery has succeeded since."""
    senders: list[str] = []
    """The enclosing runs that only sent it as a job. Their built-in limits leave it out."""
    has_input: bool = False
    """Its job's input is kept elsewhere, until it completes."""
    revision: int = 0
    refused_inside: StoredKill | None = None
    """A shared account's kill of a run inside this one, which may end this one too."""
    parent: Parent | None = None
    """The first run that it was opened inside. Unlike `outer`, it outlasts the delivery, and spans can give it."""
    stopped_by: tuple[str, ...] = ()
    """The shared accounts that have stopped it. Lifting a kill leaves them."""
    has_idle_agents: bool = False
    """Its row has only part of `agents` and `hours`."""
    record_due_ns: int | None = None
    """Set while history is behind, because a decision has read only that part."""

    @property
    def live(self) -> list[StoredDelivery]:
        return [delivery for delivery in self.deliveries if delivery.ended_ns is None]

    @property
    def is_lifted(self) -> bool:
        """Its kill was lifted, and it has not been delivered since."""
        if not (self.state == "paused" and self.noted and self.noted[0] == "killed"):
            return False
        killed_ns = next((d.ended_ns or 0 for d in self.deliveries if d.number == self.noted[1]), 0)
        later = (d for d in self.deliveries if d.number > self.noted[1] and d.ending != "killed")
        return all(d.ended_ns and d.ended_ns < killed_ns and not d.seen for d in later)

    @property
    def is_block(self) -> bool:
        """Whether the built-in limits stop it. For any other run, they only raise an alert."""
        return self.account.guarded and not (self.ends or self.is_command)

    @property
    def state(self) -> str:
        if self.account.kill:
            return "killed"
        return "running" if self.running or not self.outcome else self.outcome

    def labels(self) -> dict[str, str]:
        """What a policy's `match` and `per` can name."""
        labels = dict(self.tags)
        for key, value in (("run", self.name), ("service", self.service), ("version", self.version)):
            if value:
                labels[key] = value
        return labels

    def spent(self) -> Iterator[tuple[list[str], int, Spend]]:
        """What it has spent, with the agents and the start of the hour."""
        for path, hours in self.hours.items():
            for hour, spend in hours.items():
                yield path.split("\0") if path else [], hour * HOUR, spend

    def agent(self, name: str) -> RunAccount:
        if name in self.agents or self.has_idle_agents:
            try:
                return self.agents[name]
            except KeyError:
                pass  # It is not among the idle ones either.
        account = self.agents[name] = RunAccount()
        return account

    def accounts(self, agents: list[str]) -> list[RunAccount]:
        """The run's account and each named agent's. An agent that calls itself appears once."""
        return [self.account, *map(self.agent, dict.fromkeys(agents))] if agents else [self.account]

    def kill_for(self, agents: list[str]) -> StoredKill | None:
        for account in self.accounts(agents):
            if account.kill:
                return account.kill
        return None

    def note_stopped_by(self, *account_ids: str) -> None:
        self.stopped_by = tuple(dict.fromkeys((*self.stopped_by, *account_ids)))[-_MOST_STOPS_KEPT:]

    def lift(self) -> None:
        """Undo its kill, by a person's decision. It waits to be resumed, and stays counted as killed until it ends."""
        self.account.kill, self.account.streaks, self.resumable, self.needs_person = None, {}, True, True
        self.outcome, self.ended_ns = "paused", self.ended_ns or self.active_ns

    def finish(self, at: int, outcome: str) -> None:
        self.running, self.straggling, self.ended_ns, self.outcome = False, False, at, outcome
        for account in (self.account, *self.agents.values()):
            account.stop_clock(at)
            account.entries = []

    def record(self, limits: Limits | None = None, terms: str | None = None, *, deleted: bool = False) -> RunRecord:
        account, kill, parent, limit = self.account, self.account.kill, self.parent, (limits or {}).get
        agent_ns = {}
        for name, agent in self.agents.items():
            if agent.is_used:
                since = agent.running_since_ns
                agent_ns[name] = agent.elapsed_ns if since is None else agent.reading("seconds", self.active_ns)
        tenants = [labels["tenant"] for labels in self.enclosing if "tenant" in labels] if self.enclosing else None
        timely = self.received_ns < self.last_span_ns + RESEND_WINDOW
        return RunRecord(
            id=self.id,
            received_ns=self.received_ns,
            deleted=deleted,
            name=self.name,
            service=self.service,
            version=self.version,
            tags=self.tags,
            trace_id=self.trace_id,
            guarded=account.guarded,
            state=self.state,
            started_ns=self.started_ns,
            ended_ns=None if self.running else self.ended_ns,
            elapsed_ns=account.reading("seconds", self.active_ns),
            steps=account.used.steps,
            tokens=account.used.tokens,
            nano_usd=account.used.usd,
            tool_calls=max(account.tools_asked, account.tools_seen),
            retries=account.retries,
            unreported_calls=self.unreported_calls,
            estimated_calls=self.estimated_calls,
            unpriced_calls=self.unpriced_calls,
            kill_reason=kill.reason.value if kill else None,
            kill_budget=kill.budget if kill else None,
            kill_message=kill.message if kill else None,
            kill_account=kill.account if kill else None,
            shadow_kill_reason=self.shadow_kills[0].reason.value if self.shadow_kills else None,
            error=self.error,
            may_repeat=self.resumed or not (account.guarded or self.resumable or (self.rooted and timely)),
            parent_run_id=parent[0] if parent else None,
            parent_agents=parent[1] if parent else None,
            outer_tenant=tenants[0] if tenants else None,
            agent_ns=agent_ns,
            limit_steps=limit("steps"),
            limit_tokens=limit("tokens"),
            limit_nano_usd=limit("usd"),
            limit_ns=limit("seconds"),
            limit_tool_calls=limit("tool_calls"),
            limit_retries=limit("retries"),
            stopped_by=list(self.stopped_by) if self.stopped_by else None,
            terms=terms,
        )


decode_run = msgspec.msgpack.Decoder(StoredRun).decode
