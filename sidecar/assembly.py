"""Puts the parts of a sidecar together around one ledger."""

from collections.abc import Callable
from functools import partial

from opentelemetry.util.re import parse_env_headers
from prometheus_client import CollectorRegistry, ProcessCollector

from killcord.budgets import schema as budgets_schema
from killcord.budgets.ledger import sweep
from killcord.budgets.ledger.shared.recording import AccountRecorder
from killcord.budgets.ledger.stored.holds import HoldStatus
from killcord.budgets.rules import Ledger
from killcord.collector import schema as collector_schema
from killcord.collector.ingest import Ingest
from killcord.collector.otlp.receiver import Receiver
from killcord.exporters.forward import Forwarder
from killcord.exporters.history.writing.apart import Named
from killcord.exporters.history.writing.writer import HistoryWriter
from killcord.exporters.prometheus import LedgerCollector, series
from killcord.exporters.webhook import Webhook
from killcord.exporters.wording import console_address
from killcord.recovery import schema as recovery_schema, sweep as recovery_sweep
from killcord.sidecar.api.access import Access
from killcord.sidecar.api.budgets import Decisions
from killcord.sidecar.background import expiry
from killcord.sidecar.background.jobs import Jobs
from killcord.sidecar.background.reloading import PolicyWatch
from killcord.sidecar.backup.catch_up import CatchUp
from killcord.sidecar.observers import DeadLetterObserver
from killcord.sidecar.settings import Settings
from killcord.storage import schema as storage_schema
from killcord.storage.cleanup import archive
from killcord.storage.clock import SteadyClock
from killcord.storage.database import Clock, Database
from killcord.storage.folder import RESTORING, DataFolder, FolderError
from killcord.storage.migrations import migrate
from killcord.storage.queues import batches, events
from killcord.storage.queues.spool import DiskSpool, Spool
from killcord.storage.sqlite.database import Sqlite

SCHEMAS = (
    storage_schema.SCHEMA,
    events.SCHEMA,
    archive.SCHEMA,
    budgets_schema.SCHEMA,
    recovery_schema.SCHEMA,
    collector_schema.SCHEMA,
    batches.SCHEMA,
    series.SCHEMA,
)


class Assembly:
    def __init__(self, settings: Settings, clock: Clock | None = None) -> None:
        self.settings = settings
        self._console = settings.console_url and console_address(settings.console_url)
        self.folder = DataFolder(settings.data)
        self.access = Access(settings.operator_token or self.folder.operator_token(), settings.agent_token)
        self.db = db = _open_ledger(settings, self.folder, clock)
        migrate(db, *SCHEMAS)
        self.spool = spool = DiskSpool(db, self.folder.spool) if settings.ledger else Spool()

        self.registry = registry = CollectorRegistry()
        self.ledger = Ledger(observers=[DeadLetterObserver()])
        policy = PolicyWatch(settings, db, self.ledger, registry)
        self.drops_content = redacted = self.folder.drops_content(settings.drop_content)
        self.decisions = Decisions(db, self.ledger, registry, drop_content=redacted)
        self.ingest = ingest = Ingest(db, self.ledger, spool, registry, drop_content=redacted)
        self.receiver = Receiver(ingest, registry)
        ProcessCollector(registry=registry)

        forwarder = None
        if settings.forward:
            headers = parse_env_headers(settings.forward_headers, liberal=True)
            forwarder = Forwarder(settings.data / "forward", settings.forward, headers, registry)
        self.history = HistoryWriter(
            db,
            spool,
            settings.data,
            Named("killcord.collector.otlp.span_table:span_table"),
            registry,
            retention_days=settings.retention_days,
            expires=not settings.on_demand,
            drop_content=redacted,
            location=settings.history,
            forward=forwarder.enqueue if forwarder else None,
        )
        self.catch_up = CatchUp(db, self.ledger, spool, self.history, self.folder)
        self.catch_up.before_serving()
        registry.register(metrics := LedgerCollector(db, self.ledger))

        self.jobs = jobs = Jobs(registry)
        jobs.every(0.05, "deadlines", *map(self._leading, self.ledger.sweeps(db)))
        jobs.every(0.5, "recovery", *map(self._leading, recovery_sweep.steps(db)))
        jobs.every(0.2, "counting", self._leading(partial(ingest.weigh_again, HoldStatus.HELD)))
        corrected = self._leading(partial(ingest.weigh_again, HoldStatus.ESTIMATED))
        jobs.every(5, "expiry", corrected, *map(self._leading, expiry.steps(db, jobs.breathe)))
        jobs.every(0.25, "ledger", db.maintain)
        jobs.every(0.5, "policy", policy.check)
        jobs.every(1, "metrics", metrics.gather)
        jobs.every(1, "backlog", ingest.watch_backlog)
        self._accounts = accounts = AccountRecorder(db)
        jobs.every(2, "accounts", self._leading(lambda: accounts.step(self.ledger.policy)))
        jobs.every(1, "history", self.catch_up.flush)
        jobs.every(5, "compaction", self.history.compact)
        self._webhook = Webhook(
            db,
            settings.webhook,
            settings.webhook_secret,
            registry,
            format=settings.webhook_format,
            drop_content=redacted,
        )
        # With no webhook the job drops old events, which the folder's usual sidecar may have yet to deliver.
        if settings.webhook or not settings.on_demand:
            jobs.every(0.25, "webhook", self._webhook.deliver)
        if isinstance(db.clock, SteadyClock):
            jobs.every(1, "clock", partial(sweep.follow_clock, db, db.clock))
        if forwarder:
            jobs.every(0.25, "forward", forwarder.send)

    def listens_at(self, url: str) -> None:
        self._webhook.console = self._console or url

    def _leading(self, work: Callable[[], object]) -> Callable[[], object]:
        return lambda: self.db.leads() and work()

    def close(self) -> None:
        """Move what was acknowledged on to history. Whatever cannot be moved now waits in the ledger."""
        self.jobs.stop()
        try:
            if self.db.leads():
                self._accounts.finish(self.ledger.policy)
            self.catch_up.flush()
        finally:
            self.db.close()
            self.folder.close()


def _open_ledger(settings: Settings, folder: DataFolder, clock: Clock | None) -> Database:
    """Refuse to switch between SQLite and PostgreSQL: the new ledger would lack the kills and waiting spans."""
    if (folder.path / RESTORING).exists():
        raise FolderError(f"A restore into {folder.path} was interrupted. Run `killcord restore` again.")
    if not settings.ledger:
        if folder.spool.exists():
            raise FolderError(f"{folder.path} belongs to a fleet. Give its --ledger, or choose another --data.")
        return Sqlite(folder.ledger, clock or SteadyClock())
    if folder.ledger.exists():
        raise FolderError(f"{folder.path} has a ledger of its own. Choose another --data for a sidecar of a fleet.")
    try:
        from killcord.storage.postgres.database import Postgres
    except ImportError as error:
        raise ValueError("--ledger needs the fleet extra. In killcord's folder, run: pip install '.[fleet]'") from error
    return Postgres(settings.ledger, clock)
