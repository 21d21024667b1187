"""A history writer on the test's ledger, and records to put through it."""

import msgspec
import pytest
from prometheus_client import CollectorRegistry

import killcord
from killcord.budgets.records import CallRecord, RunRecord
from killcord.collector.otlp.span_table import span_table
from killcord.exporters.history.files.parts import readable
from killcord.exporters.history.files.tables import TABLES
from killcord.exporters.history.reader import find_store
from killcord.exporters.history.writing.writer import HistoryWriter
from killcord.recovery.records import DeadLetter, OperationRecord
from killcord.storage.queues import outbox
from killcord.storage.queues.spool import Spool
from tests.otlp import NOW

_ZEROS = {str: "", int: 0, bool: False, list[str]: [], dict[str, str]: {}}
_TOPICS = {table.record: name for name, table in TABLES.items()}


def on(engine):
    """Marks tests that need only one engine, since they do not depend on the ledger's SQL."""
    return pytest.mark.parametrize("db", [engine], indirect=True)


class History:
    def __init__(self, db, data, spool=None, convert=span_table, **options):
        self.db, self.data, self.spool = db, data, spool or Spool()
        self.registry = CollectorRegistry()
        self.writer = HistoryWriter(db, self.spool, data, convert, self.registry, **options)
        self._connection = None

    def send(self, request, skip=()):
        self.db.transact(lambda tx: self.spool.put(tx, request, skip))

    def put(self, *records):
        for record in records:
            self.db.transact(lambda tx, record=record: outbox.put(tx, _TOPICS[type(record)], [record]))

    def store(self, *items):
        """Put requests and records in history, as one batch of each."""
        for item in items:
            (self.send if isinstance(item, bytes) else self.put)(item)
        self.writer.flush()

    def compact(self):
        """Until nothing more is due, and then twice more, since each round of deletions follows the one before."""
        while self.writer.compact():
            pass
        self.writer.compact()
        self.writer.compact()

    @property
    def connection(self):
        self._connection = self._connection or killcord.connect(self.data)
        return self._connection

    def rows(self, sql):
        return self.connection.sql(sql).fetchall()

    def column(self, sql):
        return [row[0] for row in self.rows(sql)]

    def files(self, table):
        """The paths of the files that count."""
        return [self.data / "history" / part.path for part in readable(find_store(self.data).names(table))]

    def metric(self, name, **labels):
        return self.registry.get_sample_value(f"killcord_history_{name}", labels)


def record(kind, id, received_ns=NOW, **fields):
    blank = {field.name: _ZEROS.get(field.type) for field in msgspec.structs.fields(kind) if field.required}
    started = {"started_ns": received_ns} if "started_ns" in blank else {}
    return kind(**blank | started | {"id": id, "received_ns": received_ns} | fields)


def call(id, received_ns=NOW, **fields):
    return record(CallRecord, id, received_ns, **fields)


def run(id, received_ns=NOW, **fields):
    return record(RunRecord, id, received_ns, **{"state": "completed"} | fields)


def dead_letter(id, received_ns=NOW, **fields):
    return record(DeadLetter, id, received_ns, **fields)


def operation(id, received_ns=NOW, **fields):
    return record(OperationRecord, id, received_ns, **fields)
