import itertools
import random

import pytest

from killcord.recovery import records
from killcord.recovery.dead_letters import filing
from killcord.storage.sqlite.database import Sqlite, SqliteTx
from tests import otlp

REASON = "killcord.dead_letter.reason"
MONTH = 31 * 86_400


def fail(desk, run, error="ValueError: no", **fields):
    desk.open(run)
    desk.end(run, error=error, **fields)


def test_a_kill_a_failure_and_a_span_each_make_one(desk):
    desk.open("killed", steps=0)
    desk.call("killed", agents=["looper"])
    fail(desk, "failed", agent="writer")
    root = otlp.agent("checker")
    desk.spans(
        root, otlp.span({REASON: "bad_json", "killcord.dead_letter.input": "<b>"}, parent=root, error="Not JSON")
    )

    found = {letter["reason"]: letter for letter in desk.letters()}
    assert {reason: letter["agent"] for reason, letter in found.items()} == {
        "step_budget_exceeded": "looper",
        "unhandled_error": "writer",
        "bad_json": "checker",
    }
    whole = desk.get(f"dead-letters/{found['bad_json']['id']}")
    assert (whole["trace_id"], whole["version"]) == (otlp.run_id(root), "1.0")
    assert (whole["error"], whole["input"]) == ("Not JSON", "<b>")
    assert desk.gauges().open_dead_letters == {"shop": 3}
    assert desk.counter("dead_lettered_runs") == len(desk.events("dead_letter.created")) == 3
    assert [event["reason"] for event in desk.events("run.killed")] == ["step_budget_exceeded"]


def test_a_kill_in_shadow_mode_makes_none(desk):
    desk.budget("per: run, limits: {steps: 0}, mode: shadow")
    desk.open()
    desk.call()
    assert desk.status().shadow_kills
    assert desk.letters() == []


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("named", [{}, {"killcord.run.id": "order-7"}])
def test_a_run_counts_once_under_its_first_reason_in_any_order(desk, order, named):
    root = otlp.agent("lead", named, end=9, error="It all went wrong")
    spans = [root, otlp.span({REASON: "first"}, parent=root, end=2), otlp.span({REASON: "second"}, parent=root, end=3)]
    for n in order * 2:
        desk.spans(spans[n])

    run_id = named.get("killcord.run.id", otlp.run_id(root))
    assert [(each["reason"], each["run_id"], each["agent"]) for each in desk.letters()] == [
        ("second", run_id, "lead"),
        ("first", run_id, "lead"),
    ]
    assert desk.counter("dead_lettered_runs") == desk.counter("dead_lettered_runs", "shop", "1.0", "first") == 1
    assert desk.counter("dead_letters") == 2
    kept = desk.history(records.DEAD_LETTERS)
    assert sorted((letter.reason, letter.first_of_run) for letter in kept) == [("first", True), ("second", False)]


@pytest.mark.parametrize("seed", range(4))
def test_the_counters_are_sums_over_history(desk, seed):
    chance, spans, troubled = random.Random(seed), [], 0
    for n in range(12):
        failed, reasons = chance.random() < 0.5, chance.choices("abc", k=chance.randint(0, 2))
        root = otlp.agent("lead", {"killcord.run.id": f"run-{n}"}, end=9, error="Broke" if failed else None)
        spans += [root, *(otlp.span({REASON: reason}, parent=root, end=chance.randint(1, 8)) for reason in reasons)]
        troubled += bool(failed or reasons)
    for span in chance.sample(spans * 2, len(spans) * 2):
        desk.spans(span)
    kept = desk.history(records.DEAD_LETTERS)
    assert desk.counter("dead_lettered_runs") == sum(letter.first_of_run for letter in kept) == troubled
    assert desk.counter("dead_letters") == len(kept) == desk.gauges().open_dead_letters["shop"]


def test_an_error_unrelated_to_an_agents_kill_has_its_own(desk):
    for run, error in (("related", "BudgetExceeded: agent"), ("unrelated", "KeyError: 'x'")):
        desk.open(run)
        desk.open_agent("sub", run=run, steps=0)
        desk.call(run, agents=["sub"])
        desk.end(run, error=error)
    assert [len(desk.letters(run_id=run)) for run in ("related", "unrelated")] == [1, 2]
    assert desk.counter("dead_lettered_runs") == 2


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("Order 17 of 'Lamp' not found", "Order 90210 of 'Big desk' not found", True),
        ("No reply from 10.0.0.1:80 in 1.5 s", "No reply from 10.2.0.9:81 in 30 s", True),
        ("Bad id 3f2a9c\nat line 1", "Bad id 77e0\nsomewhere else", True),
        ("KeyError: 'sku'", "TypeError: 'sku'", False),
        ("It can't read what it doesn't have", "It can't write what it doesn't have", False),
    ],
)
def test_errors_that_differ_only_in_particulars_share_a_pattern(one, other, alike):
    assert (filing.pattern(one) == filing.pattern(other)) == alike


def test_patterns_are_ranked_and_can_be_resolved_together(desk, clock):
    for n in range(5):
        clock.advance(1)
        desk.spans(otlp.agent("docs", error=f"Order {n} is unreadable"), version="2.0" if n else "1.0")
    desk.spans(otlp.agent("docs", error="Disk full"))
    top, rest = desk.get("dead-letters/patterns")["items"]
    assert (top["count"], top["versions"], top["pattern"]) == (5, {"2.0": 4, "1.0": 1}, "Order … is unreadable")
    assert [each["count"] for each in desk.get("dead-letters/patterns", version="2.0")["items"]] == [4]
    second_page = desk.get("dead-letters/patterns", after=desk.get("dead-letters/patterns", limit=1)["next"])
    assert second_page == {"items": [rest], "total": 2, "next": None}

    request = {"fingerprint": top["fingerprint"], "note": "Rolled back", "by": "ops"}
    assert desk.post("dead-letters/resolve", **request).items() >= {"resolved": 5, "more": False, "already": []}.items()
    assert desk.post("dead-letters/resolve", **request)["resolved"] == 0
    assert {(each["resolved_by"], each["note"]) for each in desk.letters(resolved=True)} == {("ops", "Rolled back")}
    assert desk.gauges().open_dead_letters == {"shop": 1}
    assert desk.counter("dead_lettered_runs") == 6


def test_pages_neither_skip_nor_repeat_when_times_are_equal(desk):
    desk.spans(*(otlp.span({REASON: "x"}, end=n % 2) for n in range(7)))
    seen, page = [], desk.get("dead-letters", limit=3)
    while page["next"]:
        seen += page["items"]
        page = desk.get("dead-letters", limit=3, after=page["next"])
    assert seen + page["items"] == desk.letters()
    assert page["total"] == len(desk.letters()) == 7


@pytest.mark.parametrize("params", [{"after": "x"}, {"after": "9" * 19 + ":"}, {"limit": 0}, {"service": "a\0"}])
def test_a_bad_query_is_refused(desk, params):
    assert desk.get("dead-letters", 422, **params)["error"] == "invalid_request"


def test_resolving_needs_a_note_and_changes_nothing_if_an_id_is_wrong(desk):
    fail(desk, "r")
    ids = [desk.letters()[0]["id"]]
    desk.post("dead-letters/resolve", 422, ids=ids, note=" ")
    desk.post("dead-letters/resolve", 404, ids=[*ids, "typo"], note="Done")
    assert len(desk.letters()) == 1


def test_an_open_one_keeps_its_run_and_its_work_until_it_is_resolved(desk, clock):
    desk.open()
    desk.stage("end", result="1")
    desk.kill()
    clock.advance(12 * MONTH)
    desk.sweep_all()
    desk.expire()
    assert desk.status().state == "killed"
    assert desk.get("stages", run_id="r", name="plan")["result"] == 1

    desk.post("dead-letters/resolve", ids=[desk.letters()[0]["id"]], note="Done by hand")
    clock.advance(MONTH)
    desk.sweep_all()
    desk.expire()
    assert [desk.rows(table) for table in ("runs", "dead_letters", "stages", "run_results")] == [0, 0, 0, 0]


def test_a_run_that_is_resumed_and_completes_resolves_its_own(desk):
    fail(desk, "r")
    desk.open()
    desk.end()
    assert [each["resolved_by"] for each in desk.letters(resolved=True)] == ["killcord"]
    assert (desk.letters(), desk.counter("dead_lettered_runs")) == ([], 0)


def test_no_query_about_one_run_walks_the_other_runs_dead_letters(desk, monkeypatch):
    if not isinstance(desk.db, Sqlite):
        pytest.skip("PostgreSQL plans by statistics, which a small table does not give")
    plans, rows = [], SqliteTx.rows

    def explained(tx, sql, params=()):
        if "FROM dead_letters" in sql and "run_id = ?" in sql:
            plans.append(rows(tx, f"EXPLAIN QUERY PLAN {sql}", params)[0][3])
        return rows(tx, sql, params)

    monkeypatch.setattr(SqliteTx, "rows", explained)
    fail(desk, "r")
    desk.spans(otlp.span({REASON: "x", "killcord.run.id": "r"}))
    desk.letters(run_id="r")
    desk.letters(run_id="r", resolved=True)
    assert len(plans) > 5
    assert [plan for plan in plans if "(run_id=?" not in plan] == []
