"""Puts a backup's ledger in a data folder. History is only added to, and the next start catches up with it."""

import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from prometheus_client import CollectorRegistry

from killcord.collector.otlp.span_table import span_table
from killcord.exporters.history.files.store import FOLDER, POINTER, HistoryError, LocalStore, open_store
from killcord.exporters.history.writing import progress
from killcord.exporters.history.writing.outbox import Outbox
from killcord.exporters.history.writing.writer import HistoryWriter
from killcord.sidecar.backup.catch_up import RECORD_TABLES
from killcord.sidecar.backup.copying import SETTINGS, copy_file, copy_ledger, files_of, open_ledger, sync, sync_folders
from killcord.sidecar.terminal import CommandError, warn
from killcord.storage.database import Unavailable
from killcord.storage.folder import (
    LEDGER,
    RESTORED,
    RESTORING,
    STREAM,
    DataFolder,
    check_format,
    drops_content,
    read_stream,
)
from killcord.storage.queues.spool import Spool
from killcord.storage.sqlite import wal
from killcord.storage.sqlite.database import Sqlite

_LEDGER_FILES = (LEDGER, f"{LEDGER}-wal", f"{LEDGER}-shm", LEDGER + wal.NOTE)


def restore(source: Path, data: Path) -> Path | None:
    """`source` is a backup, or a copy of a ledger's file. Returns where the folder's former ledger now is."""
    ledger = source / LEDGER if source.is_dir() else source
    if not ledger.is_file():
        raise CommandError(f"{source} is not a backup: there is no {ledger}.")
    if ledger.resolve() == (data / LEDGER).resolve():
        raise CommandError(f"{source} is the data folder's own ledger. Name a backup.")
    if source.is_dir():
        check_format(source)
    with closing(DataFolder(data)) as folder:
        if folder.spool.exists():
            raise CommandError(f"{data} belongs to a fleet, whose ledger is in PostgreSQL. Restore it with pg_restore.")
        draft = data / f".{LEDGER}.draft"
        try:
            for name in _LEDGER_FILES:
                (data / name.replace(LEDGER, draft.name)).unlink(missing_ok=True)
            copy_ledger(ledger, draft)
            _refuse_other_ledger(draft, source, data)
            _begin(folder)
            former = _set_aside(data)
            if source.is_dir():
                _add_missing(source, data)
            draft.replace(folder.ledger)
        finally:
            draft.unlink(missing_ok=True)
        _end(data)
        return former


def restore_from_history(location: str, data: Path, stream: str | None) -> None:
    """With no backup: point an empty folder at a history, so that its first start takes over that history's ledger."""
    store = open_store(location)
    latest = {part.stream: part.last for part in sorted(progress.parts_of(store, RECORD_TABLES), key=lambda p: p.last)}
    if not latest:
        raise CommandError(f"{store.location} is neither a backup nor a history with records in it.")
    if stream not in latest and (stream or len(latest) > 1):
        known = ", ".join(f"{name} (last written {_when(number)})" for name, number in latest.items())
        raise CommandError(f"Choose a ledger with --stream. This history has: {known}.")
    with closing(DataFolder(data)) as folder:
        if folder.ledger.exists():
            raise CommandError(f"{data} has a ledger. Move it away, or choose another --data.")
        _begin(folder)
        folder.write(POINTER, store.location)
        folder.write(STREAM, f"{stream or next(iter(latest))}\n")
        _end(data)


def _when(batch: int) -> str:
    return f"{datetime.fromtimestamp(batch // 1000, UTC):%Y-%m-%d %H:%M} UTC"


def _refuse_other_ledger(draft: Path, source: Path, data: Path) -> None:
    """It would catch up with none of this folder's history."""
    with closing(open_ledger(draft)) as connection:
        try:
            row = connection.execute("SELECT stream FROM batches WHERE queue = ?", (Outbox.name,)).fetchone()
        except sqlite3.OperationalError:
            return
    if row and read_stream(data) not in (None, row[0]):
        raise CommandError(f"{source} is a backup of another ledger than that of {data}. Choose another --data.")


def _begin(folder: DataFolder) -> None:
    folder.write(RESTORING, "")
    sync(folder.path)


def _end(data: Path) -> None:
    sync_folders(data)
    (data / RESTORING).replace(data / RESTORED)
    sync(data)


def _set_aside(data: Path) -> Path | None:
    if not (present := [name for name in _LEDGER_FILES if (data / name).exists()]):
        return None
    if LEDGER in present:
        _drain(data)
    (former := data / f"replaced-{time.time_ns() // 10**6}").mkdir(mode=0o700)
    for name in _LEDGER_FILES:
        if (data / name).exists():
            (data / name).rename(former / name)
    return former


def _drain(data: Path) -> None:
    """A sidecar that was killed has left its last moments in the ledger alone."""
    try:
        with closing(Sqlite(data / LEDGER)) as db:
            dropped = drops_content(data)
            HistoryWriter(db, Spool(), data, span_table, CollectorRegistry(), drop_content=dropped).flush()
    except progress.LedgerBehind:
        pass
    except (Unavailable, HistoryError, sqlite3.Error) as error:
        warn(f"What the present ledger had not yet written to history is left out. {error}")


def _add_missing(source: Path, data: Path) -> None:
    for name in SETTINGS:
        moves_history = name == POINTER and (data / FOLDER).exists()
        if (source / name).exists() and not (data / name).exists() and not moves_history:
            copy_file(source / name, data / name)
    if (data / POINTER).exists():
        return
    theirs, ours = LocalStore(source / FOLDER), LocalStore(data / FOLDER)
    for path in files_of(source / FOLDER):
        if path.startswith(f"{progress.FOLDER}/"):
            backed_up, present = (progress.read(store, Path(path).stem) for store in (theirs, ours))
            needed = backed_up and (not present or present.number < backed_up.number)
        else:
            needed = not (data / FOLDER / path).exists()
        if needed:
            copy_file(source / FOLDER / path, data / FOLDER / path)
