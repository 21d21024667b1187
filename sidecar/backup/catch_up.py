"""Notices that history knows more than the ledger, and brings that back.

Every step can be done twice, and only the last one moves the ledger's count of batches. So a catch-up that was
interrupted is simply begun again.
"""

import logging
import time
from contextlib import closing
from importlib.util import find_spec

from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.rules import Ledger
from killcord.exporters.history.files.store import FOLDER, HistoryError, LocalStore
from killcord.exporters.history.files.tables import TABLES
from killcord.exporters.history.writing import progress
from killcord.exporters.history.writing.outbox import Outbox
from killcord.exporters.history.writing.progress import BatchNote, LedgerBehind
from killcord.exporters.history.writing.writer import HistoryWriter
from killcord.recovery.records import OPERATIONS
from killcord.storage.database import Database, Tx, Unavailable
from killcord.storage.folder import RESTORED, STREAM, DataFolder, read_stream
from killcord.storage.queues import batches
from killcord.storage.queues.batches import Batch
from killcord.storage.queues.spool import Spool

log = logging.getLogger(__name__)

RECORD_TABLES = [name for name, table in TABLES.items() if table.record]
_BEGUN = 1
"""The count of a ledger that has looked at history, and written nothing yet."""


class _NotLeading(HistoryError):
    pass


class CatchUp:
    def __init__(self, db: Database, ledger: Ledger, spool: Spool, history: HistoryWriter, folder: DataFolder) -> None:
        self._db, self._ledger, self._spool, self._folder = db, ledger, spool, folder
        self._history, self._store = history, history.store
        self._doubts, self._cleared = 1, 0
        self._behind = (folder.path / RESTORED).exists()
        db.listen(KILLS, self._heard)

    def _heard(self, message: str | None) -> None:
        """A server that was away may come back restored, or as a standby that had not got everything."""
        if message is None:
            self._doubts += 1

    def before_serving(self) -> None:
        """Storage that is down does not keep a sidecar from starting, unless the ledger is known to be behind."""
        waiting = False
        while True:
            try:
                return self._check()
            except _NotLeading as error:
                if not waiting:
                    log.info("%s", error)
                waiting = True
                time.sleep(0.2)
            except HistoryError as error:
                if self._behind:
                    raise HistoryError(f"The ledger has to catch up with history, and cannot. {error}") from error
                return log.warning("No operation is granted until history can be read. %s", error)

    def require_checked(self) -> None:
        if self._cleared != self._doubts:
            raise Unavailable("No operation is granted until the ledger has been checked against history.")

    def flush(self) -> None:
        """Write what waits to history, once it is known that this loses and doubles nothing."""
        try:
            self._check()
            self._history.flush()
        except LedgerBehind:
            self._doubts += 1
            self._check()
            self._history.flush()

    def _check(self) -> None:
        if self._cleared != (doubts := self._doubts):
            self._check_spans()
            self._check_records()
            (self._folder.path / RESTORED).unlink(missing_ok=True)
            self._cleared, self._behind = doubts, False

    def _last(self, queue: str) -> Batch | None:
        return self._db.read(lambda tx: batches.last_batch(tx, queue))

    def _ahead(self, queue: str, stream: str, tables: list[str]) -> tuple[Batch, BatchNote | None]:
        """History is read first: another sidecar counts a batch in the ledger before it writes it."""
        reached = progress.find(self._store, stream, tables)
        if (last := self._last(queue)) is None:
            raise Unavailable("The ledger is being replaced.")
        return last, reached if reached and reached.number > last.number else None

    def _check_spans(self) -> None:
        name = self._spool.name
        if not (known := self._last(name)):
            return self._db.transact(lambda tx: batches.begin_stream(tx, name, batches.new_stream()))
        last, reached = self._ahead(name, known.stream, ["spans"])
        if reached:
            from killcord.sidecar.backup.queues import skip_written_spans

            self._behind = True
            skip_written_spans(self._db, self._spool, self._store, last, reached)
        return None

    def _check_records(self) -> None:
        if not (known := self._last(Outbox.name)):
            inherited = read_stream(self._folder.path) or self._own_stream() or batches.new_stream()
            self._db.transact(lambda tx: batches.begin_stream(tx, Outbox.name, inherited))
            return self._check_records()
        if read_stream(self._folder.path) != known.stream:
            self._folder.write(STREAM, f"{known.stream}\n")
        last, reached = self._ahead(Outbox.name, known.stream, RECORD_TABLES)
        others = not last.number and self._has_others(last.stream)
        if not (reached or others):
            return None if last.number else self._db.transact(self._begin)
        self._behind |= bool(reached)
        if not self._db.leads():
            raise _NotLeading("History knows more than the ledger. Waiting for the leading sidecar to catch up.")
        self._store.check_format()
        # DuckDB is loaded only now, so that a usual start does not wait for it.
        from killcord.sidecar.backup.steps import Steps

        with closing(Steps(self._db, self._ledger, self._store, self._folder.path)) as steps:
            return steps.run(last, reached, others=others)

    def _begin(self, tx: Tx) -> None:
        batches.skip_to(tx, Outbox.name, _BEGUN, 0)

    def _own_stream(self) -> str | None:
        """History inside the data folder is that of the folder's earlier ledger."""
        if self._store.location != LocalStore(self._folder.path / FOLDER).location:
            return None
        latest = max(progress.parts_of(self._store, RECORD_TABLES), key=lambda part: part.last, default=None)
        return latest.stream if latest else None

    def _has_others(self, stream: str) -> bool:
        """Whether history has operations of other ledgers, and they can be read."""
        if all(part.stream == stream for part in progress.parts_of(self._store, [OPERATIONS])):
            return False
        if isinstance(self._store, LocalStore) or find_spec("fsspec"):
            return True
        log.warning("This new ledger does not know the receipts in its history. To read them needs the fleet extra.")
        return False
