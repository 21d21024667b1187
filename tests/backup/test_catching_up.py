"""What a ledger that has gone back in time takes from history."""

from contextlib import closing
from shutil import copytree, rmtree

import pytest

from killcord.exporters.history.files.store import HistoryError, LocalStore
from killcord.exporters.history.writing.progress import LedgerBehind
from killcord.protocol.budget_api import Reason
from killcord.recovery import sweep
from killcord.storage.database import Unavailable
from killcord.storage.sqlite.database import Sqlite
from tests import otlp
from tests.backup.shop import Shop
from tests.ledger import finish

pytestmark = pytest.mark.slow
only_sqlite = pytest.mark.parametrize("shop", ["sqlite"], indirect=True)
TABLES = ("spans", "calls", "runs", "deliveries", "operations", "attempts", "dead_letters", "approvals")


def history(shop):
    return {table: sorted(shop.sql(f"SELECT one::VARCHAR FROM {table} AS one")) for table in TABLES}


def busy_day(shop):
    """Returns the way back to a backup that was taken with a call in flight, and rows that wait for history."""
    shop.open("early")
    shop.spend("early", 1)
    shop.flush()
    shop.open("r")
    shop.spend("r", 2, agents=["planner", "writer"])
    in_flight, _ = shop.reserve("r")
    paying = shop.claim("in flight")
    shop.send(otlp.request(otlp.chat(1000, 100, base=shop.clock())))
    put_back = shop.back_up()
    shop.settle("r", in_flight, 4)
    shop.finish(paying, "confirmed", "R-0")
    shop.flush()
    shop.spend("r", 8, agents=["planner", "writer"])
    shop.pay("order-1", "R-1", params={"usd": 20})
    shop.finish(shop.claim("order-2"), "unknown")
    shop.open("late", tenant="zeta")
    shop.spend("late", 16)
    shop.post("runs/kill", run_id="late", note="It loops.")
    for run in ("early", "r"):
        shop.post("runs/end", run_id=run)
    shop.send(otlp.request(otlp.chat(2000, 100, base=shop.clock())))
    shop.flush()
    return put_back


def check_busy_day(shop):
    assert (shop.left(), shop.left("zeta")) == (85, 84)
    status = shop.get("runs/r")
    assert (status["state"], status["used"]["usd"], status["agents"]["planner"]["used"]["usd"]) == ("completed", 14, 10)
    assert "It loops." in shop.open("late", tenant="zeta")["kill"]["message"]
    shop.open("r")
    assert shop.claim("order-1", params={"usd": 20})["receipt"] == "R-1"
    assert "other parameters" in shop.claim("order-1", params={"usd": 50})["conflict"]
    assert (shop.claim("in flight")["receipt"], shop.claim("order-2")["next"]) == ("R-0", "look")
    assert [letter["run_id"] for letter in shop.get("dead-letters")["items"]] == ["late"]


def test_receipts_unknowns_kills_spend_and_counters_come_back_and_history_stays_as_it_was(shop):
    put_back = busy_day(shop)
    before, counted = history(shop), shop.counters()
    put_back()
    shop.start()
    assert (shop.counters(), shop.events()) == (counted, [])
    shop.clock.advance(900)
    shop.flush()
    assert history(shop) == before
    shop.sweep()
    check_busy_day(shop)
    shop.flush()
    assert shop.sql(
        "SELECT count(*), sum(usd), sum(duplicates_prevented) FROM runs, operations WHERE runs.run_id = 'r'"
    ) == [(3, 42, 2)]


@only_sqlite
def test_the_same_backup_can_be_restored_twice_after_compaction_and_with_a_clock_that_went_back(shop, monkeypatch):
    put_back = busy_day(shop)
    put_back()
    shop.clock.advance(-600)
    shop.start().open("other", tenant="other")
    shop.pay("order-3", "R-3", run="other")
    shop.flush()
    before = history(shop)
    monkeypatch.setattr(shop.sidecar.history._compactor, "_grace", 0)
    for _ in range(4):
        shop.sidecar.history.compact()
    assert list(shop.data.glob("history/operations/*/*-1.parquet"))
    put_back()
    shop.clock.advance(1200)
    shop.start().flush()
    assert history(shop) == before
    check_busy_day(shop)
    assert shop.claim("order-3", run="other")["receipt"] == "R-3"


@only_sqlite
def test_a_catch_up_may_be_interrupted_at_any_commit(shop, monkeypatch):
    put_back = busy_day(shop)
    before, counted = history(shop), shop.counters()
    put_back()
    transact, opened, interruptions = Sqlite.transact, [], 0
    monkeypatch.setattr("killcord.sidecar.assembly.CatchUp.before_serving", lambda self: opened.append(self))
    shop.start()
    while True:
        allowed = iter(range(interruptions))

        def failing(db, work, allowed=allowed):
            if next(allowed, None) is None:
                raise Unavailable("The power is cut.")
            return transact(db, work)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Sqlite, "transact", failing)
                opened[0]._check()
            break
        except Unavailable:
            interruptions += 1
    shop.flush()
    assert interruptions >= 3
    assert (history(shop), shop.counters()) == (before, counted)
    check_busy_day(shop)


@only_sqlite
@pytest.mark.parametrize("lost", [["ledger.db"], ["ledger.db", "history.stream", "history/progress"]])
def test_a_lost_ledger_is_rebuilt_from_history(shop, lost):
    busy_day(shop)
    before, counted = history(shop), shop.counters()
    shop.crash()
    for path in (shop.data / name for name in lost):
        rmtree(path) if path.is_dir() else path.unlink()
    shop.start().flush()
    assert (history(shop), shop.counters()) == (before, counted)
    check_busy_day(shop)


@pytest.mark.parametrize("shop", ["postgres"], indirect=True)
def test_a_ledger_that_goes_back_under_a_running_sidecar_is_noticed_before_history_is_written(shop):
    put_back = busy_day(shop)
    before = history(shop)
    put_back(stop=False)
    with pytest.raises(LedgerBehind):
        shop.sidecar.history.flush()
    shop.flush()
    assert history(shop) == before
    check_busy_day(shop)


@only_sqlite
def test_an_attempt_whose_end_history_never_got_is_unknown_and_is_announced(shop):
    shop.open("r")
    put_back = shop.back_up()
    turn = shop.claim("order-1")
    shop.flush()
    shop.finish(turn, "confirmed", "R-1")
    put_back()
    shop.start().flush()
    assert shop.claim("order-1")["next"] == "look"
    assert [event["type"] for event in shop.events()] == ["operation.unknown"]
    assert shop.sql("SELECT state FROM operations") == [("unknown",)]


def test_what_people_decided_about_operations_and_dead_letters_stands(shop):
    shop.open("r")
    unknowns = {key: shop.claim(key) for key in ("happened", "did not")}
    for turn in unknowns.values():
        shop.finish(turn, "unknown")
    shop.open("dead")
    shop.post("runs/end", run_id="dead", error="ValueError: no")
    shop.flush()
    put_back = shop.back_up()
    shop.post("operations/settle", id=unknowns["happened"]["id"], receipt="R-1", by="Dana")
    shop.post("operations/settle", id=unknowns["did not"]["id"], by="Dana", not_done=True)
    approval = shop.claim("large", approval={"scope": "refunds"})["approval"]
    shop.post("approvals/decide", id=approval, grant=False, by="Dana")
    shop.post("dead-letters/resolve", ids=[shop.get("dead-letters")["items"][0]["id"]], note="Done by hand.")
    shop.flush()
    put_back()
    shop.start()
    assert [shop.get(queue)["total"] for queue in ("unknowns", "approvals", "dead-letters")] == [0, 0, 0]
    assert (shop.claim("happened")["receipt"], shop.claim("did not")["next"]) == ("R-1", "perform")
    assert "Dana denied" in shop.claim("large")["refusal"]


@only_sqlite
def test_a_receipt_that_came_back_is_kept_for_good_and_can_be_undone_once_it_is_claimed_again(shop):
    put_back = shop.back_up()
    shop.open("r")
    shop.pay("order-1", "R-1", params={"usd": 20})
    shop.flush()
    put_back()
    shop.start()
    assert "lost in a restore" in shop.post("operations/undo", run_id="r")["original"]["turn"]["refusal"]
    shop.claim("order-1", params={"usd": 20})
    assert shop.post("operations/undo", run_id="r")["original"]["params"] == '{"usd": 20}'
    put_back()
    shop.start().clock.advance(100 * 86_400)
    finish(*sweep.steps(shop.sidecar.db))
    shop.open("again")
    assert shop.claim("order-1", run="again", params={"usd": 20})["receipt"] == "R-1"


@only_sqlite
def test_later_deliveries_come_back_so_that_the_next_has_a_number_of_its_own(shop):
    def deliver(name, **ending):
        shop.open("r", delivery={"id": name})
        shop.spend("r", 1, delivery=name)
        shop.post("runs/end", run_id="r", delivery=name, **ending)

    deliver("first", error="Timeout", ending="will_retry")
    shop.flush()
    put_back = shop.back_up()
    deliver("second", error="Timeout", ending="will_retry")
    shop.flush()
    put_back()
    shop.start()
    deliver("third")
    shop.flush()
    assert shop.sql("SELECT delivery_id, ending, usd FROM deliveries ORDER BY number") == [
        ("r/1", "will_retry", 1),
        ("r/2", "will_retry", 1),
        ("r/3", "completed", 1),
    ]


@only_sqlite
def test_rows_that_a_crash_kept_out_of_the_last_batch_are_still_written(shop, monkeypatch):
    shop.open("r")
    shop.spend("r", 1)
    shop.pay("order-1", "R-1")
    shop.send(otlp.request(otlp.span(base=shop.clock())))
    put_back, write = shop.back_up(), LocalStore.write

    def failing(store, path, data):
        if path.startswith(("spans/", "operations/")):
            raise HistoryError("The disk is full.")
        write(store, path, data)

    with monkeypatch.context() as patch, pytest.raises(HistoryError):
        patch.setattr(LocalStore, "write", failing)
        shop.flush()
    counts = "SELECT (FROM spans SELECT count()), (FROM calls SELECT count()), (FROM operations SELECT count())"
    assert shop.sql(counts) == [(0, 1, 0)]
    put_back()
    shop.start().flush()
    assert (shop.sql(counts), shop.left()) == ([(1, 1, 1)], 99)


@only_sqlite
def test_no_operation_is_granted_until_history_can_be_read(shop, monkeypatch):
    def down(*_):
        raise HistoryError("The storage is down.")

    put_back = shop.back_up()
    shop.open("r")
    shop.pay("order-1", "R-1")
    shop.flush()
    put_back()
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "exists", down)
        shop.start().open("r")
        assert shop.reserve("r")[1]["decision"] == "continue"
        assert "checked against history" in str(shop.claim("order-1", status=503))
    shop.flush()
    assert shop.claim("order-1")["receipt"] == "R-1"


@only_sqlite
def test_prometheus_gets_new_series_that_did_not_rise_from_zero(shop):
    def calls():
        lines = shop.ask("GET", "/metrics", headers={"Accept": "application/openmetrics-text"}).text.splitlines()
        return [line for line in lines if line.startswith("killcord_calls_")]

    shop.open("r")
    shop.spend("r", 1)
    old_total, _created = calls()
    put_back = shop.back_up()
    shop.spend("r", 1)
    shop.flush()
    put_back()
    shop.start()
    (total,) = calls()
    assert (total.split()[0] != old_total.split()[0], total.split()[1]) == (True, "2.0")


@pytest.mark.parametrize("shared", [True, False], ids=["one history", "two histories copied together"])
def test_an_operation_that_two_ledgers_each_granted_shows_as_a_duplicate(tmp_path, clock, shared):
    place = str(tmp_path / "both/history")
    with (
        closing(Shop(tmp_path / "a", clock, history=place if shared else None).start()) as one,
        closing(Shop(tmp_path / "b", clock, history=place if shared else None).start()) as two,
    ):
        for shop, receipt in ((one, "R-1"), (two, "R-2")):
            shop.open("r")
            shop.pay("order-1", receipt)
            shop.pay("idempotent", "same")
            shop.pay("daily", receipt, remember=1)
            shop.finish(shop.claim("doubtful"), *("confirmed", receipt) if shop is one else ["unknown"])
            shop.flush()
            clock.advance(5)
            if not shared:
                copytree(shop.data / "history", place, dirs_exist_ok=True)
    one.data = tmp_path / "both"
    assert one.sql("SELECT key, receipts, duplicates, possible_duplicates, attempts FROM operations ORDER BY ALL") == [
        ("daily", ["R-1"], 0, 0, 1),
        ("daily", ["R-2"], 0, 0, 1),
        ("doubtful", ["R-1"], 0, 1, 2),
        ("idempotent", ["same"], 0, 0, 2),
        ("order-1", ["R-1", "R-2"], 1, 0, 2),
    ]


def test_a_new_ledger_on_a_shared_history_takes_the_receipts_and_nothing_else(tmp_path, clock):
    place = str(tmp_path / "history")
    with closing(Shop(tmp_path / "a", clock, history=place).start()) as one:
        busy_day(one)
        with closing(Shop(tmp_path / "b", clock, history=place).start()) as two:
            assert (two.counters(), two.get("unknowns")["total"], two.left()) == ({}, 0, 100)
            two.open("r")
            assert two.claim("order-1", params={"usd": 20})["receipt"] == "R-1"
            two.flush()
            assert two.sql("SELECT receipts, attempts FROM operations WHERE key = 'order-1'") == [(["R-1"], 1)]


def test_top_ups_freezes_and_the_log_come_back_once(shop):
    shop.open("lifted", tenant="other", limits={"steps": 1})
    shop.spend("lifted", 1)
    assert shop.reserve("lifted")[1]["decision"] == "kill"
    shop.post("freezes", tags={"tenant": "thawed"})
    shop.flush()
    put_back = shop.back_up()
    shop.post("runs/top-up", id="one", run_id="lifted", add={"steps": 2})
    shop.open("capped", limits={"usd": 1000})
    shop.spend("capped", 101)
    shop.post("runs/top-up", id="two", run_id="capped", add={"usd": 50})
    shop.post("freezes/lift", tags={"tenant": "thawed"})
    shop.open("caught", tenant="frozen")
    shop.post("freezes", tags={"tenant": "frozen"}, by="Dana")
    assert shop.open("turned away", tenant="frozen", resumable=False)["decision"] == "kill"
    shop.flush()
    counted, log = shop.counters(), [row["id"] for row in shop.get("decisions")["items"]]
    for _ in range(2):
        put_back()
        shop.start().flush()
    for series in (("kills", ("shop", "", Reason.OPERATOR.value, "enforce")), ("refused_runs", ("shop", ""))):
        assert shop.counters()[series] == counted[series]
    assert sorted(row["id"] for row in shop.get("decisions")["items"]) == sorted(log)
    assert (shop.open("lifted", tenant="other")["remaining"]["steps"], shop.left()) == (2, 49)
    assert shop.open("new", tenant="thawed")["decision"] == "continue"
    assert all("Dana has frozen" in shop.open(run, tenant="frozen")["kill"]["message"] for run in ("caught", "newer"))
    shop.post("freezes/lift", tags={"tenant": "frozen"})
    assert shop.open("caught", tenant="frozen")["decision"] == "continue"


@only_sqlite
def test_a_raise_comes_back_and_a_spent_account_keeps_its_one_dead_letter_and_its_one_row(shop):
    shop.settings.policy.write_text("budgets: [{name: total, per: tenant, limits: {usd: 100}}]")
    put_back = shop.back_up()
    shop.crash()
    shop.start().post("budgets/raise", id="one", budget="total", value="zeta", add={"usd": 50})
    shop.open("first", limits={"usd": 1000})
    shop.spend("first", 101)
    shop.open("refused")
    assert shop.reserve("refused")[1]["decision"] == "kill"
    shop.sidecar.close()
    shop.sidecar = None
    put_back()
    shop.start()
    assert shop.left("zeta") == 150
    assert [shop.open(run)["decision"] for run in ("first", "refused")] == ["kill", "kill"]
    shop.open("later")
    assert shop.reserve("later")[1]["decision"] == "kill"
    assert (shop.get("dead-letters")["total"], shop.events()) == (1, [])
    shop.sidecar.close()
    shop.sidecar = None
    assert shop.sql("SELECT value, usd, limit_usd, refused_runs FROM accounts ORDER BY value") == [
        ("acme", 101, 100, 3),
        ("zeta", 0, 150, 0),
    ]


@only_sqlite
def test_a_nested_run_keeps_its_parent_its_tenant_and_its_agents_time(shop):
    put_back = shop.back_up()
    outer = otlp.agent("lead", {"killcord.run.id": "outer", "killcord.tag.tenant": "acme"}, base=shop.clock())
    inner = otlp.agent("reader", {"killcord.run.id": "inner"}, parent=outer, end=0.5, base=shop.clock())
    shop.send(otlp.request(outer, inner, otlp.chat(400_000, 0, parent=inner, base=shop.clock())))
    shop.flush()
    put_back()
    status = shop.start().get("runs/inner")
    assert (status["parent_run_id"], status["agents"]["reader"]["used"]["seconds"], shop.left()) == ("outer", 0.5, 99)
