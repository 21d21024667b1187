"""The default ledger: one SQLite file in WAL mode, with one writer at a time."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO, ClassVar

from killcord.storage import counters, disk
from killcord.storage.database import Clock, Database, Lock, Row, T, Tx, Unavailable, WrongDatabase
from killcord.storage.migrations import LEDGER_MARK, is_ledger
from killcord.storage.sqlite import wal

_PASSING = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_READONLY,
}
_DAMAGED = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
_WAL_PAGES = 48_000
_CATCH_UP_ROUNDS = 3
"""Each syncs only what was written during the one before, so less and less is left for when writers wait."""
_GROUP = 64
_PAUSE = 0.0002
_STAMP_SECONDS = 1
_SHARED_SECONDS = 2
_Part = tuple[Callable[[Tx], Any], asyncio.Future[Any]]


class SqliteTx(Tx):
    has_locks = False

    def __init__(self, connection: sqlite3.Connection, now: int) -> None:
        super().__init__(now)
        self._connection = connection

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        return self._connection.execute(sql, params).rowcount

    def many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, rows)

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Row]:
        return self._connection.execute(sql, params).fetchall()

    def lock(self, kind: Lock, keys: Collection[str] = ("",)) -> None:
        """A writer already has the whole file."""


class Sqlite(Database):
    column_types: ClassVar = {
        "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "blob": "BLOB",
        "clustered": "WITHOUT ROWID",
    }

    def __init__(self, path: Path, clock: Clock = time.time_ns) -> None:
        super().__init__(clock)
        self._path = path
        self._writing = threading.Lock()
        wal.set_aside_if_foreign(path)
        try:
            _refuse_foreign(path)
            self._writer = self._connect()
            # Checkpoints wait for the disk, so `maintain` does them. The automatic one is only a backstop.
            self._writer.executescript(f"PRAGMA cache_size=-32768; PRAGMA wal_autocheckpoint={_WAL_PAGES * 2}")
            self._checkpointer = self._connect()
            self._stamp: int = self._checkpointer.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.Error as error:
            self._explain(error, f"opened at {path}")
            raise
        self._group: list[_Part] = []
        self._last_commit = self._stamped_at = self._shared_until = 0.0
        self._loop_thread: int | None = None
        self._noted = self._stamp
        self._file: BinaryIO | None = None
        self._readers: SimpleQueue[sqlite3.Connection] = SimpleQueue()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False, cached_statements=512)
        connection.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA journal_size_limit={_WAL_PAGES * 8192};"
            "PRAGMA secure_delete=FAST; PRAGMA temp_store=MEMORY;"
            # Without these, a sync on macOS stops at the drive's cache. Elsewhere they do nothing.
            "PRAGMA fullfsync=ON; PRAGMA checkpoint_fullfsync=ON"
        )
        return connection

    def transact(self, work: Callable[[Tx], T]) -> T:
        def work_and_count(tx: Tx) -> tuple[Tx, T]:
            result = work(tx)
            counters.flush(tx, writer="")
            return tx, result

        with self._writing:
            tx, result = self._attempt(self._writer, "BEGIN IMMEDIATE", work_and_count)
            for effect in tx.after_commit:
                effect()
        self._last_commit = time.monotonic()
        if not tx.is_bulk and threading.get_ident() == self._loop_thread:
            self._shared_until = self._last_commit + _SHARED_SECONDS
        for channel, message in tx.notices:
            self._deliver(channel, message)
        return result

    def read(self, work: Callable[[Tx], T]) -> T:
        try:
            connection = self._readers.get_nowait()
        except Empty:
            connection = self._new_reader()
        try:
            return self._attempt(connection, "BEGIN", work)
        finally:
            self._readers.put(connection)

    def _new_reader(self) -> sqlite3.Connection:
        try:
            connection = self._connect()
        except sqlite3.Error as error:
            self._explain(error, "read")
            raise
        # Otherwise one value that is not UTF-8 would fail every query that meets its row.
        connection.text_factory = partial(str, encoding="utf-8", errors="replace")
        return connection

    @property
    def is_idle(self) -> bool:
        """After a pause, nothing is likely to join new work, and waiting for the loop's next pass only delays it."""
        return not self._group and time.monotonic() - self._last_commit > _PAUSE

    @property
    def is_shared(self) -> bool:
        return time.monotonic() < self._shared_until

    async def run(self, work: Callable[[Tx], T], *, alone: bool = False) -> T:
        """Runs on the event loop itself, as a commit takes less time than a hand-off to a thread and back."""
        self._loop_thread = threading.get_ident()
        if alone or self.is_idle:
            return self.transact(work)
        loop = asyncio.get_running_loop()
        if not self._group:
            loop.call_soon(self._commit_group)
        done: asyncio.Future[T] = loop.create_future()
        self._group.append((work, done))
        return await done

    def _commit_group(self) -> None:
        """Work from one pass of the event loop shares a transaction. If that fails, each part is run alone."""
        group, self._group = self._group, []
        for start in range(0, len(group), _GROUP):
            parts = group[start : start + _GROUP]
            if not self._commit(parts):
                for part in parts:
                    self._commit([part])

    def _commit(self, parts: list[_Part]) -> bool:
        parts = [(work, done) for work, done in parts if not done.cancelled()]
        try:
            results = self.transact(lambda tx: [work(tx) for work, _ in parts])
        except Exception as error:
            if len(parts) != 1:
                return False
            parts[0][1].set_exception(error)
        else:
            for (_, done), result in zip(parts, results, strict=True):
                done.set_result(result)
        return True

    def _attempt(self, connection: sqlite3.Connection, begin: str, work: Callable[[Tx], T]) -> T:
        try:
            connection.execute(begin)
            result = work(SqliteTx(connection, self.clock()))
            connection.execute("COMMIT")
        except BaseException as error:
            connection.rollback()
            self._explain(error, "written" if connection is self._writer else "read")
            raise
        return result

    def _explain(self, error: BaseException, action: str) -> None:
        """Raise `Unavailable` if the fault is with the file or its disk, and not with a statement."""
        if _code(error) in _DAMAGED:
            raise self._failure(
                action,
                f"{error}. {self._path.name} is damaged, or is another kind of file. With no sidecar running, restore "
                "it from a backup, or move it and its -wal file away to rebuild it from history",
            ) from error
        if _code(error) == sqlite3.SQLITE_IOERR:
            raise self._failure(action, f"{error}. Its disk may be full, over a quota or failing") from error
        if _code(error) in _PASSING:
            raise self._failure(action, error) from error

    def _failure(self, action: str, cause: object) -> Unavailable:
        """Mark the ledger unhealthy too, since a disk can have room for the probe but not for a decision."""
        self._note_health(message := f"The ledger cannot be {action}: {cause}.")
        return Unavailable(message)

    async def sync(self) -> None:
        def sync_log() -> None:
            with open(f"{self._path}-wal", "rb") as log:
                disk.sync(log.fileno())

        try:
            await asyncio.to_thread(sync_log)
        except OSError as error:
            raise self._failure("written", error.strerror) from error

    def leads(self) -> bool:
        return True

    def maintain(self) -> None:
        checkpoint = "PRAGMA wal_checkpoint(PASSIVE)"
        if self._last_commit > self._stamped_at and time.monotonic() > self._stamped_at + _STAMP_SECONDS:
            stamp = wal.stamp(self._stamp)
            with suppress(Unavailable):  # On a full disk, the checkpoint may be what makes room.
                self.transact(lambda tx: tx.execute(f"PRAGMA user_version = {stamp}"))
                self._stamp = stamp
            self._stamped_at = time.monotonic()
        busy, pages, copied = self._checkpointer.execute(checkpoint).fetchone()
        if self._noted != self._stamp and not busy and copied == pages:
            wal.note_checkpoint(self._path, self._stamp)
            self._noted = self._stamp
        if pages > _WAL_PAGES:
            # The log starts over only after a checkpoint that no write overtook. Catch up, then hold writers briefly.
            for _ in range(_CATCH_UP_ROUNDS):
                self._sync_file()
                self._checkpointer.execute(checkpoint).fetchone()
            with self._writing:
                self._checkpointer.execute(checkpoint).fetchone()

    def _sync_file(self) -> None:
        """SQLite syncs the file only in a checkpoint that no write overtook, so writers would wait for all of it."""
        with suppress(OSError):
            # It stays open, since to close any descriptor of the file would drop SQLite's locks on it.
            self._file = self._file or self._path.open("rb", buffering=0)
            disk.sync(self._file.fileno())

    def close(self) -> None:
        while not self._readers.empty():
            self._readers.get().close()
        self._checkpointer.close()
        with self._writing:
            self._writer.close()
        if self._file:
            self._file.close()


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _refuse_foreign(path: Path) -> None:
    """Look before any pragma, since `journal_mode` changes the file."""
    with closing(sqlite3.connect(path)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
            return
        try:
            if is_ledger(connection.execute(LEDGER_MARK).fetchall()):
                return
        except sqlite3.Error as error:
            if _code(error) != sqlite3.SQLITE_ERROR:
                raise
    raise WrongDatabase(f"{path} is another program's database, not a ledger. Move it away, or choose another --data.")
