"""What the ledger remembers of one go at a run. Stored by position: new fields go last."""

import msgspec

from killcord.storage.database import SECOND

BROKEN = ("failed", "lost", "will_retry", "killed")
SOUND = ("completed", "paused")
_LATE = SECOND // 2


class Counted(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a delivery has added to the counters."""

    service: str
    version: str
    ending: str | None
    outcome: str | None
    recovery_ns: int | None = None
    needed_person: bool = False


class SeenDelivery(msgspec.Struct, array_like=True, gc=False):
    """What spans show of a delivery."""

    id: str
    trace_id: bytes
    service: str | None
    version: str | None
    started_ns: int
    ended_ns: int
    """With no ending, the end of its last span."""
    ending: str | None = None
    certain: bool = True
    """False if its topmost span has a parent in another process, whose spans may yet come."""
    part: str = ""
    error: str | None = None
    agent: str | None = None
    resumable: bool = False
    again: bool = False
    """The ledger may have been told of it before."""
    calls: dict[str, int] = {}
    """By unit of work, how many it made, unless it ended well."""
    earlier_calls: dict[str, int] = {}
    """The same for the broken deliveries just before it."""


class StoredDelivery(msgspec.Struct, array_like=True, gc=False):
    id: str
    number: int
    received_ns: int
    started_ns: int
    version: str | None = None
    part: str = ""
    ending: str = "running"
    ended_ns: int | None = None
    error: str | None = None
    agent: str | None = None
    outcome: str | None = None
    recovery_ns: int | None = None
    needed_person: bool = False
    overcome: bool = False
    """It was broken, and a later delivery has got past that."""
    implied: bool = False
    """Nobody reported it. It stands for the whole run, and ends as that does."""
    counted: Counted | None = None
    changed: bool = True
    alive_ns: int = 0
    renew_ns: int = 0
    """How often its worker gives a sign of life. With 0 it has no lease."""
    due_ns: int = 0
    doubted: bool = False
    """The sidecar has seen its lease run out, and is giving it a last chance."""
    calls: dict[str, int] = {}
    """By unit of work, how many it has made. Kept while a later delivery may repeat them."""
    inside: bool = False
    seen: SeenDelivery | None = None
    first_calls: dict[str, str] = {}
    """For each of those units of work, a digest of its first call."""
    decided: bool = True
    """Its ending has been the run's. Not so if another delivery went on, and then it made no dead letter."""

    def is_silent(self, now: int) -> bool:
        """Whether it has missed two signs of life."""
        return self.ended_ns is None and 0 < self.renew_ns < (now - self.alive_ns - _LATE) // 2

    def close(self, at: int, ending: str, error: str | None = None, agent: str | None = None) -> None:
        self.ending, self.ended_ns, self.error, self.agent, self.changed = ending, at, error, agent, True
        if ending in SOUND:
            self.calls, self.first_calls = {}, {}

    def close_as_seen(self) -> None:
        """No more spans of it are expected."""
        if seen := self.seen:
            self.close(seen.ended_ns, seen.ending or "lost", seen.error, seen.agent)
