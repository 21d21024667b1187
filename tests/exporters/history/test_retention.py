import json
import logging
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from killcord.exporters.history.files.store import HistoryError
from killcord.exporters.history.writing import compaction
from killcord.storage.database import DAY
from killcord.testing import Sidecar
from tests import otlp
from tests.command import killcord
from tests.exporters.history.harness import History, call, dead_letter, on, operation, run
from tests.otlp import NOW
from tests.support import eventually

pytestmark = on("sqlite")

COUNTS = "SELECT (SELECT count(*) FROM spans), (SELECT count(*) FROM calls)"


def later(history, clock, days, **options):
    """The sidecar, started again after so many days."""
    clock.advance(days * 86_400)
    restarted = History(
        history.db, history.data, **{"retention_days": {"spans": 7, "records": 7}, "grace_seconds": 0} | options
    )
    restarted.compact()
    return restarted


def test_a_day_expires_by_arrival_so_a_backfill_is_kept(history, clock):
    history.store(otlp.request(otlp.span(base=NOW - 400 * DAY)), call("backfill", started_ns=NOW - 400 * DAY))
    later(history, clock, 7.9).store(otlp.request(otlp.span()), call("new", clock()))
    assert history.rows(COUNTS) == [(2, 2)]
    later(history, clock, 0.2)
    assert history.rows(COUNTS) == [(1, 1)]
    assert not list(history.data.glob("history/*/2027-01-01"))


def test_an_expired_file_leaves_the_views_before_it_leaves_the_disk(history, clock):
    history.store(otlp.request(otlp.span()))
    [file] = history.files("spans")
    later(history, clock, 9, grace_seconds=300)
    assert history.rows(COUNTS) == [(0, 0)]
    assert file.exists()


def test_a_retention_of_zero_keeps_everything(history, clock):
    history.store(otlp.request(otlp.span()), call("old"))
    assert later(history, clock, 4000, retention_days={"spans": 0, "records": 0}).rows(COUNTS) == [(1, 1)]


@pytest.mark.parametrize("file_bytes", [1, compaction.FILE_BYTES])
def test_what_is_unresolved_outlives_the_retention_until_it_is_resolved(history, clock, monkeypatch, file_bytes):
    monkeypatch.setattr(compaction, "FILE_BYTES", file_bytes)
    left = "SELECT dead_letter_id FROM dead_letters UNION ALL SELECT operation_id FROM operations ORDER BY ALL"
    history.store(*map(dead_letter, ("open", "resolved", "withdrawn")), run("going", state="running"), run("done"))
    history.store(operation("unknown", state="unknown"), operation("settled", state="unknown"))
    history.store(dead_letter("resolved", resolved_ns=NOW), dead_letter("withdrawn", deleted=True))
    history.store(operation("settled", state="confirmed"))
    for _ in range(2):
        history = later(history, clock, 100)
        assert history.column(left) == ["open", "unknown"]
        assert history.column("SELECT run_id FROM runs") == ["going"]

    history.store(dead_letter("open", resolved_ns=clock()), operation("unknown", state="confirmed"))
    assert history.column("SELECT count(*) FROM dead_letters WHERE resolved_at IS NULL") == [0]
    history.compact()
    assert history.column(left) == []
    history.store(dead_letter("open"))
    history.compact()
    assert history.column(left) == ["open"]


def test_a_clock_that_leaps_ahead_does_not_wipe_history(history, clock, caplog):
    history.store(otlp.request(otlp.span()), call("kept"))
    clock.advance(10 * 365 * 86_400)
    history.compact()
    assert "The clock leapt ahead" in caplog.text
    clock.now = NOW
    history.store(otlp.request(otlp.span()), call("after"))
    history.compact()
    assert history.rows(COUNTS) == [(2, 2)]


def test_a_query_for_one_day_reads_no_rows_of_another(history, clock):
    for day in range(3):
        history.store(call(f"call-{day}", clock(), nano_usd=10**9))
        clock.advance(86_400)
    for file in history.files("calls")[::2]:
        content = bytearray(file.read_bytes())
        footer = int.from_bytes(content[-8:-4], "little") + 8
        content[4:-footer] = bytes(len(content) - footer - 4)
        file.write_bytes(content)
    assert history.column("SELECT usd FROM cost_by_agent WHERE day = '2027-01-02'") == [1]
    assert history.column("SELECT usd FROM calls WHERE started_at BETWEEN '2027-01-02' AND '2027-01-02 12:00'") == [1]


def test_by_default_spans_go_after_thirty_days_and_costs_stay(history, clock, caplog):
    caplog.set_level(logging.INFO)
    history.store(otlp.request(otlp.span()), call("first"), run("done"), dead_letter("closed", resolved_ns=NOW))
    assert later(history, clock, 30.9, retention_days={}).rows(COUNTS) == [(1, 1)]
    assert "Deleted" not in caplog.text
    assert later(history, clock, 4000, retention_days={}).rows(COUNTS) == [(0, 1)]
    assert history.rows("SELECT count(*) FROM runs, dead_letters") == [(1,)]
    assert "Deleted the spans that arrived on 2027-01-01 from history: its retention is 30 days." in caplog.text


def test_each_retention_is_remembered_until_it_is_set_again(history, clock, caplog):
    caplog.set_level(logging.INFO)
    history.store(otlp.request(otlp.span()), call("first"), run("done"))
    later(history, clock, 0, retention_days={"spans": 0})
    assert later(history, clock, 100, retention_days={}).rows(COUNTS) == [(1, 1)]
    assert later(history, clock, 0, retention_days={"records": 90}).rows(COUNTS) == [(1, 0)]
    assert "Deleted the finished runs that arrived on 2027-01-01" in caplog.text


def test_history_of_format_1_is_kept_until_someone_sets_a_retention(db, tmp_path, clock):
    shutil.copytree(Path(__file__).parents[2] / "data/format-1/history", tmp_path / "old/history")
    before = (history := History(db, tmp_path / "old")).rows(COUNTS)
    assert all(before[0])
    for _ in range(2):
        assert later(history, clock, 400, retention_days={}).rows(COUNTS) == before
    assert later(history, clock, 0, retention_days={"spans": 30}).rows(COUNTS) == [(0, before[0][1])]


def test_a_setting_that_cannot_be_read_deletes_nothing(history, clock):
    history.store(otlp.request(otlp.span()))
    (history.data / "history/retention.json").write_text('{"span": 0}')
    with pytest.raises(HistoryError, match="nothing expires"):
        later(history, clock, 100, retention_days={})
    assert history.rows(COUNTS) == [(1, 0)]


def test_a_history_that_is_elsewhere_is_remembered_too(db, tmp_path):
    History(db, tmp_path / "data", location=str(tmp_path / "shared")).store(call("first"))
    (restarted := History(db, tmp_path / "data")).store(call("second"))
    assert restarted.rows(COUNTS) == [(0, 2)]
    assert History(db, tmp_path / "data", location=str(tmp_path / "data/history")).rows(COUNTS) == [(0, 0)]


@pytest.mark.slow
def test_only_a_sidecar_that_an_operator_started_deletes(history, clock):
    clock.now = time.time_ns() - 40 * DAY
    history.store(otlp.request(otlp.span()), call("old", clock()))
    shutil.copytree(history.data / "history", (data := history.data.with_name("served")) / "history")
    (draft := data / "history/.stale.draft").touch()
    os.utime(draft, (0, 0))
    # The draft's going shows that a round of compaction has begun, and the sidecar finishes it before it stops.
    wait = f"import os, time\nwhile os.path.exists({str(draft)!r}): time.sleep(0.05)"
    assert killcord("run", "--data", data, "--", sys.executable, "-c", wait).returncode == 0
    assert not list(data.glob("history/spans/*/*.expired"))
    with Sidecar(data, args=["--record-retention", "400"]) as sidecar:
        eventually(lambda: "Deleted the spans" in sidecar.log)
    assert json.loads((data / "history/retention.json").read_text()) == {"spans": 30, "records": 400}
