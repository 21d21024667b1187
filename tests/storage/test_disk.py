"""macOS's `F_FULLFSYNC`, with another of fcntl's commands standing in for it."""

import asyncio
import errno
import fcntl
import os
from contextlib import closing

import pytest

from killcord.exporters.forward_queue import ForwardBatch, ForwardQueue
from killcord.exporters.history.files.store import LocalStore
from killcord.storage import disk
from killcord.storage.sqlite import database as sqlite
from killcord.storage.sqlite.database import Sqlite


@pytest.fixture
def syncs(monkeypatch):
    made, real = [], fcntl.fcntl
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", fcntl.F_GETFD, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, command: made.append(command) or real(file, command))
    monkeypatch.setattr(os, "fsync", lambda file: made.append("fsync"))
    return made


def test_the_ledger_history_and_the_forwarding_queue_sync_fully(tmp_path, syncs):
    with closing(Sqlite(tmp_path / "ledger.db")) as db:
        db.transact(lambda tx: tx.execute("CREATE TABLE notes (id TEXT)"))
        asyncio.run(db.sync())
        for pragma in ("PRAGMA fullfsync", "PRAGMA checkpoint_fullfsync"):
            assert db.transact(lambda tx, pragma=pragma: tx.row(pragma)) == (1,)
    LocalStore(tmp_path).write("file", b"rows")
    ForwardQueue(tmp_path / "forward", 2**20).add(ForwardBatch.of([b"request"]))
    assert syncs == [fcntl.F_FULLFSYNC] * 4


def test_a_file_system_without_it_gets_fsync(tmp_path, syncs, monkeypatch):
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 99_999)
    with (tmp_path / "file").open("w") as file:
        disk.sync(file.fileno())
    assert syncs == [99_999, "fsync"]


def test_a_sync_that_fails_is_not_hidden_by_another(syncs):
    with pytest.raises(OSError, match=os.strerror(errno.EBADF)):
        disk.sync(2**20)
    assert "fsync" not in syncs


def test_a_long_log_is_synced_into_the_ledger_while_writers_go_on(tmp_path, monkeypatch):
    def write(tx):
        tx.execute("CREATE TABLE IF NOT EXISTS notes (text)")
        tx.execute("INSERT INTO notes VALUES ('')")

    def sync(descriptor):
        synced.append(os.fstat(descriptor).st_ino)
        db.transact(write)

    synced = []
    monkeypatch.setattr(disk, "sync", sync)
    with closing(Sqlite(tmp_path / "ledger.db")) as db:
        monkeypatch.setattr(sqlite, "_WAL_PAGES", 0)
        db.transact(write)
        db.maintain()
        assert db.read(lambda tx: tx.rows("SELECT count(*) FROM notes")) == [(4,)]
    assert synced == [(tmp_path / "ledger.db").stat().st_ino] * 3
