"""Moves acknowledged spans and ledger records on to Parquet."""

import logging
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import CollectorRegistry, Counter, Gauge

from killcord.exporters.history import views
from killcord.exporters.history.files.store import FOLDER, POINTER, HistoryError, LocalStore, find_location, open_store
from killcord.exporters.history.writing import apart, progress, retention
from killcord.exporters.history.writing.compaction import GRACE_SECONDS, Compactor
from killcord.exporters.history.writing.converted import Converted, SpanTable
from killcord.exporters.history.writing.outbox import Outbox
from killcord.exporters.history.writing.retention import Retention
from killcord.recovery.records import CONTENT
from killcord.storage.cleanup import archive
from killcord.storage.database import SECOND, Database
from killcord.storage.folder import FORMAT
from killcord.storage.migrations import migrate
from killcord.storage.queues.batches import SCHEMA, Batch, Batches, last_batch
from killcord.storage.queues.spool import Spool, Spooled
from killcord.storage.worker import WorkerProcess

log = logging.getLogger(__name__)

_OF_SPANS = apart.Named("killcord.exporters.history.writing.conversion:of_spans")
_OF_RECORDS = apart.Named("killcord.exporters.history.writing.conversion:of_records")


class HistoryWriter:
    """Raises `HistoryError` if `location` is malformed. Storage that is down does not keep a sidecar from starting.

    `drop_content` blanks the ledger records' text. Spans lose theirs before the spool, in `collector.content`.
    `retention_days` sets fields of the history's `Retention`. Nothing is deleted unless `expires`.
    """

    def __init__(
        self,
        db: Database,
        spool: Spool,
        data: Path,
        span_table: SpanTable,
        registry: CollectorRegistry,
        *,
        retention_days: Mapping[str, int] | None = None,
        expires: bool = True,
        drop_content: bool = False,
        forward: Callable[[list[bytes]], None] | None = None,
        location: str | None = None,
        grace_seconds: float = GRACE_SECONDS,
    ) -> None:
        migrate(db, SCHEMA, archive.SCHEMA)
        self._db, self._spool, self._span_table, self._forward = db, spool, span_table, forward
        self._blank = CONTENT if drop_content else {}
        self.store = open_store(location or find_location(data))
        self._retention_days, self._expires = retention_days or {}, expires
        self._retention: Retention | None = None
        self._prepared, self._preparing = False, threading.Lock()
        self._describe(data)
        self._noted: dict[str, progress.BatchNote | None] = {}
        self._spans = Batches(db, spool, partial(self._refuse_if_behind, spool.name))
        self._records = Batches(db, Outbox(), partial(self._refuse_if_behind, Outbox.name))
        # With few cores, a nicer worker would let history fall behind.
        self._flushing, self._worker = threading.Lock(), WorkerProcess(brief=2, niceness=3)
        self._written_until = {self._spans: db.clock(), self._records: db.clock()}

        set_aside = Counter(
            "killcord_history_set_aside",
            "Batches that could not be converted, and files found damaged. Each is kept for a person to look at.",
            ["what"],
            registry=registry,
        )
        self._rejected = set_aside.labels("batch")
        damaged = set_aside.labels("file").inc
        self._compactor = Compactor(self.store, db.clock, grace_seconds, damaged, self._worker)
        db.read(spool.backlog)
        Gauge(
            "killcord_history_backlog_bytes", "Acknowledged OTLP requests not yet in history.", registry=registry
        ).set_function(lambda: spool.waiting_bytes)
        Gauge(
            "killcord_history_lag_seconds", "How far history is behind what was acknowledged.", registry=registry
        ).set_function(lambda: max(0, db.clock() - min(self._written_until.values())) / SECOND)

    def flush(self) -> None:
        """Write all that waits, a bounded batch at a time. After an error nothing is lost: call it again."""
        with self._flushing:
            if self._retention_days:
                self._prepare()
            more = True
            while more:
                try:
                    more = self._step(self._spans, self._write_spans)
                finally:
                    if self._db.leads():
                        more |= self._step(self._records, self._write_records)
                    else:
                        self._written_until[self._records] = self._db.clock()
            self._spool.tidy(self._db)
            self._worker.stop_if_idle()

    def compact(self) -> bool:
        """Merge small files and delete old ones, for a few seconds at most. Returns whether more is due."""
        try:
            if not self._db.leads():
                return False
            self._prepare()
            self.store.check_format()
            kept = retention.read(self.store) if self._expires else Retention()
            if self._expires and kept != self._retention:
                self._retention = kept
                log.info("History keeps %s.", kept)
            return self._compactor.run(kept)
        finally:
            apart.release_memory()

    def _prepare(self) -> None:
        """Store the retention and the format's version, once, before anything else is written or deleted."""
        with self._preparing:
            if not self._prepared:
                retention.change(self.store, self._retention_days)
                if self.store.check_format() != FORMAT:
                    self.store.write("FORMAT", f"{FORMAT}\n".encode())
                self._prepared = True

    def _describe(self, data: Path) -> None:
        """Tell readers of the data folder where its history is, and how to read it. Later starts go by that too."""
        folder = LocalStore(data)
        try:
            if self.store.location != LocalStore(data / FOLDER).location:
                folder.write(POINTER, self.store.location.encode())
            else:
                (data / POINTER).unlink(missing_ok=True)
            folder.write(views.SCRIPT, views.script(self.store).encode())
        except HistoryError as error:
            log.error("%s", error)

    def _refuse_if_behind(self, queue: str, last: Batch) -> None:
        noted = self._noted[last.stream] = progress.read(self.store, last.stream)
        if noted and noted.number > last.number:
            # Another leader may have written a batch since `last` was read.
            latest = self._db.read(lambda tx: last_batch(tx, queue)) or last
            if noted.number > latest.number:
                raise progress.LedgerBehind(f"The history at {self.store.location} is ahead of the ledger.")

    def _step(self, batches: Batches[Any], write: Callable[[Batch, list[Any]], int]) -> bool:
        began = self._db.clock()
        if batch := batches.next():
            self._written_until[batches] = min(put_ns for _, _, put_ns in batch.members)
            batches.write(batch, write)
            if batch.full:
                return True
        self._written_until[batches] = began
        return False

    def _write_spans(self, batch: Batch, items: list[Spooled]) -> int:
        self._write(batch, partial(_OF_SPANS, self._span_table, self._db.read(archive.forgotten_until), batch, items))
        if self._forward:
            self._forward(list(filter(None, map(_without_skipped, items))))
        return 0

    def _write_records(self, batch: Batch, items: list[tuple[str, bytes]]) -> int:
        return self._write(
            batch, partial(_OF_RECORDS, self._blank, self._db.read(archive.forgotten_until), batch, items)
        )

    def _write(self, batch: Batch, convert: Callable[[], Converted]) -> int:
        large = sum(size for _, size, _ in batch.members) > apart.LARGE_BYTES
        converted = self._worker.call(convert) if large else apart.call(self._worker, convert)
        if converted.files:
            self._prepare()
            progress.note(self.store, batch, self._noted.get(batch.stream))
        for path, content in converted.files.items():
            self.store.write(path, content)
            self._compactor.wrote(path)
            if why := converted.rejected.get(path):
                self._rejected.inc()
                log.error("Some rows could not be converted, and are kept in history as %s\n%s", path, why)
        return converted.watermark


def _without_skipped(item: Spooled) -> bytes:
    """The request without its invalid and resent spans, or nothing if it has no others."""
    try:
        if not item.skip:
            return item.request
        request = ExportTraceServiceRequest.FromString(item.request)
    except DecodeError:
        return item.request
    except ValueError:
        return b""  # It is damaged, and history has set it aside.
    skip, seen = set(item.skip), 0
    for scope in (scope for resource in request.resource_spans for scope in resource.scope_spans):
        kept = [span for place, span in enumerate(scope.spans, seen) if place not in skip]
        seen += len(scope.spans)
        del scope.spans[:]
        scope.spans.extend(kept)
    return request.SerializeToString() if seen > len(skip) else b""
