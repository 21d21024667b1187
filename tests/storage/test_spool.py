import shutil
from contextlib import suppress

import pytest

from killcord.storage.database import Unavailable
from killcord.storage.migrations import migrate
from killcord.storage.queues.batches import SCHEMA, Batches
from killcord.storage.queues.spool import DiskSpool, Spool


def put(db, spool, *requests):
    for request in requests:
        db.transact(lambda tx, request=request: spool.put(tx, request, [3]))


def drain(db, spool):
    drained, batches = [], Batches(db, spool)
    while batch := batches.next():
        batches.write(batch, lambda _, items: drained.extend(items) or 0)
    return [item.request for item in drained]


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_backlog_is_what_has_committed_and_survives_a_restart(db, tmp_path, on_disk):
    def start():
        return DiskSpool(db, tmp_path / "spool") if on_disk else Spool()

    migrate(db, SCHEMA)
    put(db, spool := start(), b"12345", b"678")
    assert db.read(spool.backlog) == 8
    put(db, spool := start(), b"9")
    assert db.read(spool.backlog) == 9
    assert drain(db, spool) == [b"12345", b"678", b"9"]
    assert db.read(spool.backlog) == db.read(start().backlog) == 0


def test_a_shared_ledger_gets_only_marks_and_each_sidecar_drains_its_own(db, tmp_path):
    one, two = DiskSpool(db, tmp_path / "one"), DiskSpool(db, tmp_path / "two")
    put(db, one, b"a span's body")
    put(db, two, b"another")
    assert "body" not in str(db.read(lambda tx: [tx.rows(f"SELECT * FROM {t}") for t in ("spool", "spool_marks")]))
    assert (drain(db, one), drain(db, two)) == ([b"a span's body"], [b"another"])
    assert not list(tmp_path.rglob("*.request"))


def test_a_file_whose_mark_never_committed_is_ignored_and_later_deleted(db, tmp_path):
    spool = DiskSpool(db, tmp_path / "spool", tidy_seconds=0)
    with suppress(ZeroDivisionError):
        db.transact(lambda tx: spool.put(tx, b"rolled back", []) or 1 / 0)
    put(db, spool, b"acknowledged")
    for left in (2, 1):
        spool.tidy(db)
        assert len(list(tmp_path.rglob("*.request"))) == left
    assert drain(db, spool) == [b"acknowledged"]


def test_a_file_cut_short_by_a_power_cut_blocks_nothing(db, tmp_path, caplog):
    put(db, spool := DiskSpool(db, tmp_path / "spool"), b"cut")
    next(tmp_path.rglob("*.request")).write_bytes(b"")
    put(db, spool, b"whole")
    assert drain(db, spool) == [b"", b"whole"]
    assert "missing or cut short" in caplog.text


def test_a_disk_that_takes_no_writes_gives_a_retryable_refusal(db, tmp_path):
    spool = DiskSpool(db, tmp_path / "spool")
    shutil.rmtree(tmp_path / "spool")
    with pytest.raises(Unavailable, match="Spans cannot be written"):
        put(db, spool, b"refused")
    assert db.read(spool.backlog) == 0
