"""What the rules need from a database. SQL is written once, with `?` placeholders, in the subset both engines share."""

import math
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntEnum
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")
Row = tuple[Any, ...]
Clock = Callable[[], int]
"""Unix nanoseconds."""
Series = tuple[str, tuple[str, ...]]
"""A counter's name and its label values."""

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
_VALUES_PER_QUERY = 1000
_ROWS_PER_INSERT = 128
_ANY_SIZE_BELOW = 16
HEALTH_SECONDS = 1
"""How long an answer of `Database.trouble` stands."""


class Unavailable(Exception):
    """The database cannot take a transaction now. Nothing was written, and the same request may succeed later."""


class Contended(Unavailable):
    """After `Tx.wait_briefly`: another transaction has kept a lock that this one needs."""


class WrongDatabase(Unavailable):
    """At the start only: the ledger cannot be kept here, and waiting will not help. Nothing was changed."""


class Lock(IntEnum):
    """A transaction takes its locks in this order, so that no two wait for each other."""

    SCHEMA = 0
    TRACES = 1
    RUN = 2
    ACCOUNT = 3
    OPERATION = 4
    FREEZES = 5
    """Shared at any point, since whoever takes it whole holds no other and waits only briefly."""


class Tx(ABC):
    """One transaction. It may be run again from the start, so effects outside it belong in `after_commit`."""

    has_locks = True
    """False where `lock` does nothing, so that finding out what to lock can be skipped."""

    silent = False
    """True while it applies what history and the webhook have already been told, so that neither is told again."""

    is_bulk = False
    """True if it is a slice of a long job, and could have been made smaller for the sake of others."""

    def __init__(self, now: int) -> None:
        self.now = now
        self.after_commit: list[Callable[[], None]] = []
        self.counts: dict[Series, int] = defaultdict(int)
        self.notices: list[tuple[str, str]] = []

    @abstractmethod
    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        """Run a statement and return how many rows it changed."""

    def write(self, sql: str, params: Sequence[Any] = ()) -> None:
        """Run a statement before the next one that has an answer, which saves a round trip. It may fail only then.

        The same holds for `many`, `insert` and `lock`. Each parameter's type must follow from its place.
        """
        self.execute(sql, params)

    @abstractmethod
    def many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Row]: ...

    @abstractmethod
    def lock(self, kind: Lock, keys: Collection[str] = ("",)) -> None:
        """Keep other writers from these keys until the end, whether or not their rows exist. Lock before reading."""

    def share(self, kind: Lock) -> None:  # noqa: B027
        """Keep others from `lock(kind)`, the one with no keys, though not from sharing it too."""

    def try_lock(self, kind: Lock, keys: Collection[str]) -> bool:
        """`lock`, in any order since it does not wait. False if some are taken."""
        return True

    def wait_briefly(self) -> None:  # noqa: B027
        """From here on, raise `Contended` rather than wait long for a lock."""

    def start_over(self) -> None:  # noqa: B027
        """Undo all that it has done, and give up every lock. Only where it `has_locks`."""

    def ask(self, sql: str, params: Sequence[Any] = ()) -> Callable[[], list[Row]]:
        """`rows`, read at some time between now and the call of the result, so that queries can share a round trip."""
        return partial(self.rows, sql, params)

    def ask_in(self, sql: str, values: Collection[Any], params: Sequence[Any] = ()) -> Callable[[], list[Row]]:
        return partial(self.rows_in, sql, values, params)

    def row(self, sql: str, params: Sequence[Any] = ()) -> Row | None:
        found = self.rows(sql, params)
        return found[0] if found else None

    def rows_in(self, sql: str, values: Iterable[Any], params: Sequence[Any] = ()) -> list[Row]:
        """Run a query with `IN ({})` over any number of values. `params` fill the placeholders before it."""
        found: list[Row] = []
        every = list(values)
        for start in range(0, len(every), _VALUES_PER_QUERY):
            chunk = every[start : start + _VALUES_PER_QUERY]
            found += self.rows(_in_sql(sql, len(chunk)), [*params, *chunk])
        return found

    def insert(self, table: str, rows: Sequence[Sequence[Any]], on_conflict: str) -> None:
        """Insert rows with distinct keys, in few statements."""
        start = 0
        while left := len(rows) - start:
            # Few sizes, so that few statements have to be prepared.
            size = left if left < _ANY_SIZE_BELOW else min(1 << left.bit_length() - 1, _ROWS_PER_INSERT)
            sql = _insert_sql(table, len(rows[0]), size, on_conflict)
            self.write(sql, rows[start] if size == 1 else [*chain.from_iterable(rows[start : start + size])])
            start += size

    def count(self, name: str, labels: tuple[str, ...], amount: int = 1) -> None:
        """Add to a durable counter, or take back an earlier addition, when this transaction commits."""
        self.counts[name, labels] += amount

    def notify(self, channel: str, message: str) -> None:
        """Tell the channel's listeners, in every sidecar on this ledger, once this transaction commits."""
        self.notices.append((channel, message))


class Database(ABC):
    column_types: ClassVar[dict[str, str]]
    """How this engine spells the `{serial}` and `{blob}` of a migration, and the `{clustered}` after a table."""

    def __init__(self, clock: Clock = time.time_ns) -> None:
        self.clock = clock
        self._listeners: dict[str, list[Callable[[str | None], None]]] = defaultdict(list)
        self._probing = threading.Lock()
        self._health: tuple[float, str | None] = -math.inf, None

    @abstractmethod
    def transact(self, work: Callable[[Tx], T]) -> T:
        """Run `work` and commit, or roll back if it raises. Safe from any thread."""

    @abstractmethod
    def read(self, work: Callable[[Tx], T]) -> T:
        """Run `work` on a snapshot, keeping no writer waiting."""

    @abstractmethod
    async def run(self, work: Callable[[Tx], T], *, alone: bool = False) -> T:
        """`transact` for the event loop. Brief work may share a commit with other work; longer work goes `alone`."""

    @abstractmethod
    async def sync(self) -> None:
        """Return once all that has committed would survive a power cut."""

    @abstractmethod
    def leads(self) -> bool:
        """Whether this sidecar is the one that does the ledger's background work and publishes its metrics."""

    @abstractmethod
    def maintain(self) -> None:
        """The engine's own housekeeping. Called a few times a second, off the event loop."""

    @abstractmethod
    def close(self) -> None: ...

    def trouble(self) -> str | None:
        """Why the ledger cannot be written, or None if it can. However often it is asked, it seldom tries a write."""
        with self._probing:
            if time.monotonic() - self._health[0] >= HEALTH_SECONDS:
                try:
                    self.transact(_probe)
                except Unavailable as error:
                    self._note_health(str(error))
                except Exception as error:
                    self._note_health(f"The ledger cannot be written: {error}".partition("\n")[0])
                else:
                    self._note_health(None)
            return self._health[1]

    def _note_health(self, trouble: str | None) -> None:
        self._health = time.monotonic(), trouble

    @property
    def is_idle(self) -> bool:
        """Whether `transact` on the event loop is as good as `run` just now."""
        return False

    @property
    def is_shared(self) -> bool:
        """Whether the event loop has lately had brief transactions, which would have to wait for one that `is_bulk`."""
        return False

    def listen(self, channel: str, listener: Callable[[str | None], None]) -> None:
        """Call `listener`, on any thread, with each message; or with None when some may have been missed."""
        self._listeners[channel].append(listener)

    def _deliver(self, channel: str, message: str | None) -> None:
        for listener in self._listeners.get(channel, ()):
            listener(message)


def _probe(tx: Tx) -> None:
    """A test write that reaches the disk, leaves no row, and waits for no other sidecar."""
    name = secrets.token_hex(8)
    tx.execute("INSERT INTO schemas VALUES (?, 0)", (name,))
    tx.execute("DELETE FROM schemas WHERE name = ?", (name,))


@lru_cache(1024)
def _in_sql(sql: str, values: int) -> str:
    return sql.format(",".join("?" * values))


@cache
def _insert_sql(table: str, width: int, size: int, on_conflict: str) -> str:
    row = f"({','.join('?' * width)})"
    return f"INSERT INTO {table} VALUES {','.join([row] * size)} ON CONFLICT {on_conflict}"


@cache
def replacing(*columns: str) -> str:
    """For `Tx.insert`: where the id is taken, replace these columns."""
    return "(id) DO UPDATE SET " + ", ".join(f"{column} = excluded.{column}" for column in columns)
