"""The ledger's side of a re-drive and a reconciliation, on both databases and on a clock that the test moves."""

import json

import pytest

from killcord.protocol import budget_api
from killcord.protocol.delivery_api import Delivery
from killcord.recovery import records
from killcord.storage.database import DAY, SECOND
from tests.recovery.desk import attempt

DAYS = DAY // SECOND
WAITING = ("paused", "will_retry")


def deliver(desk, delivery, version="1.1", run="r", sent=False, **fields):
    desk.db.clock.advance(1)
    terms = Delivery(id=delivery, sent=sent)
    fields = {"name": "job", "service": "shop", "version": version, "resumable": True} | fields
    desk.do("open_run", budget_api.OpenRun(id=run, delivery=terms, **fields))


def die(desk, **fields):
    deliver(desk, "first", input='{"n": 1}', **fields)
    desk.end(delivery="first", error="ValueError: no")


def take(desk, claim="mine", **terms):
    desk.db.clock.advance(0.1)
    return desk.post("redrives/take", run_id="r", claim=claim, **terms)


def wait(desk, seconds):
    for _ in range(seconds):
        desk.db.clock.advance(1)
        desk.sweep()


def test_a_crash_has_the_input_which_is_let_go_when_the_run_completes(desk):
    deliver(desk, "first", input='{"n": 1}')
    wait(desk, 26)
    (letter,) = desk.get("progress", run_id="r")["dead_letters"]
    assert (letter["reason"], letter["job_input"], desk.rows("job_inputs")) == ("worker_lost", {"n": 1}, 1)
    deliver(desk, "second")
    desk.end(delivery="second")
    assert desk.rows("job_inputs") == 0


def test_an_input_outlasts_a_pause_but_not_a_month_in_which_nothing_waits(desk, clock):
    deliver(desk, "first", input="1")
    desk.end(delivery="first", ending="paused")
    assert desk.rows("job_inputs") == 1
    clock.advance(31 * DAYS)
    desk.sweep_all()
    assert desk.rows("job_inputs") == 0


def test_a_claim_keeps_others_out_for_as_long_as_it_is_renewed(desk, clock):
    die(desk)
    assert [take(desk, claim)["verdict"] for claim in ("mine", "mine", "theirs")] == ["ready", "ready", "held"]
    clock.advance(10)
    desk.http.post("/v1/redrives/renew", json={"claims": {"r": "mine"}}).raise_for_status()
    clock.advance(10)
    assert take(desk, "theirs")["verdict"] == "held"
    clock.advance(6)
    assert take(desk, "theirs")["verdict"] == "ready"


def test_a_job_that_died_with_its_operator_goes_again_and_keeps_what_it_had_done(desk, clock):
    deliver(desk, "first", input="1")
    desk.stage("end", result='"wrong"')
    desk.end(delivery="first", error="ValueError: no")
    take(desk, from_stage="plan")
    deliver(desk, "second", "1.2")
    assert desk.stage("end", result='"right"')["result"] == '"right"'
    wait(desk, 20)
    assert take(desk, "again")["verdict"] == "held"
    wait(desk, 6)
    assert len(desk.letters(version="1.1")) == 1
    assert take(desk, "again", from_stage="plan")["verdict"] == "ready"
    assert desk.stage("begin")["result"] == '"right"'


def test_a_job_that_ran_to_an_end_does_not_go_again_for_its_operators_death(desk, clock):
    die(desk)
    take(desk)
    deliver(desk, "second", "1.2")
    desk.end(delivery="second", error="ValueError: still no")
    clock.advance(16)
    assert take(desk, "again")["verdict"] == "already"
    assert {(each.version, each.first_of_run) for each in desk.history(records.DEAD_LETTERS)} == {
        ("1.1", True),
        ("1.2", True),
    }


def test_a_letter_that_outlives_its_run_keeps_its_tags_and_still_counts_once_it_is_re_driven(desk, clock):
    die(desk, tags={"tenant": "acme"}, resumable=False)
    clock.advance(60 * DAYS)
    desk.sweep_all(), desk.expire()
    assert desk.status() is None
    taken = take(desk)
    assert (taken["verdict"], taken["tags"], json.loads(taken["input"])) == ("ready", {"tenant": "acme"}, {"n": 1})
    deliver(desk, "second")
    desk.end(delivery="second")
    assert (desk.letters(), desk.counter("dead_lettered_runs")) == ([], 1)
    assert (desk.rows("redrives"), desk.rows("job_inputs")) == (0, 0)


@pytest.mark.parametrize("ending", WAITING)
def test_a_re_driven_run_that_still_counts_as_dead_counts_as_finished_once(desk, ending):
    die(desk)
    take(desk)
    for delivery, end in (("second", ending), ("third", ending), ("fourth", None)):
        deliver(desk, delivery)
        desk.end(delivery=delivery, ending=end)
        assert (desk.counter("dead_lettered_runs"), desk.counter("runs")) == (1, 1)


def test_a_job_that_is_sent_again_under_a_new_id_closes_the_letter_but_an_older_child_does_not(desk):
    die(desk)
    deliver(desk, "c", run="child", outer_run_id="r", sent=True)
    take(desk)
    desk.post("redrives/end", run_id="r", claim="mine")
    desk.end("child", delivery="c")
    assert len(desk.letters()) == 1
    deliver(desk, "n", "1.2", run="new", outer_run_id="r", sent=True)
    desk.end("new", delivery="n")
    assert [each["note"] for each in desk.letters(resolved=True)] == [
        "The job was re-driven as run new, and completed."
    ]


def test_a_top_up_never_raises_a_budget_that_runs_share(desk):
    desk.budget("per: tenant, limits: {steps: 1}")
    deliver(desk, "first", tags={"tenant": "acme"})
    assert [desk.call().decision for _ in range(2)] == ["continue", "kill"]
    assert take(desk, top_up={"steps": 5})["verdict"] == "ready"
    deliver(desk, "second")
    assert desk.call().decision == "kill"


def test_absence_counts_only_if_the_lookup_began_after_the_lease_and_the_lag(desk, clock):
    desk.open()
    desk.finish(turn := desk.claim(terms={"lease": 30, "lag": 60}), "unknown")
    states = []
    for _ in range(2):
        clock.advance(50)
        (listed,) = desk.get("lookups", lag=0)["items"]
        clock.advance(45 * (not states))
        found = {"id": turn["id"], "receipt": None, "listed_at": listed["listed_at"], "lag": 0}
        states.append(desk.post("operations/reconcile", **found)["state"])
    assert states == ["unknown", "not_done"]
    (record,) = desk.history(records.OPERATIONS)
    assert (record.needed_person, record.recovery_ns) == (False, 145 * SECOND)


def test_a_receipt_found_outside_a_run_prevents_nothing_until_the_job_comes_again(desk):
    desk.open()
    desk.finish(turn := desk.claim(), "unknown")
    assert desk.post("operations/reconcile", id=turn["id"], receipt="L1", listed_at=0)["state"] == "confirmed"
    assert desk.counter("duplicates_prevented") == 0
    assert desk.claim()["receipt"] == "L1"
    assert desk.counter("duplicates_prevented") == 1


def test_a_spans_attempt_has_the_lag_that_the_operator_gives(desk, clock):
    desk.spans(attempt("unknown"))
    clock.advance(40)
    conclusive = [desk.get("lookups", **lag)["items"][0]["conclusive"] for lag in ({}, {"lag": 300})]
    assert conclusive == [True, False]
    desk.post("operations/reconcile", 422, id="op", receipt=" ", listed_at=0)


@pytest.mark.parametrize(
    ("ended", "error", "state"),
    [("for_good", None, "completed"), ("for_good", "E: no", "failed"), ("will_retry", "E: no", "will_retry")],
)
def test_a_delivery_that_is_reported_afterwards_is_never_lost_and_counts_once(desk, ended, error, state):
    for _ in range(2):
        deliver(desk, "end", ended=ended, error=error)
    wait(desk, 30)
    assert (desk.status().state, desk.counter("deliveries")) == (state, 1)
    assert [each["reason"] for each in desk.letters()] == ["unhandled_error"] * (state == "failed")


def die_with_a_child(desk, **parents):
    deliver(desk, "first", **parents)
    deliver(desk, "c", run="child", outer_run_id="r", sent=True, input="2")
    desk.end("child", delivery="c", error="ValueError: no")
    desk.end(delivery="first", error="ValueError: no")


def verdict(desk, **terms):
    return desk.post("redrives/preview", run_ids=["child"], **terms)[0]["verdict"]


@pytest.mark.parametrize(
    ("child", "error", "then"),
    [
        ("child", "ValueError: still no", "ready"),
        ("child", None, "closed"),
        ("new", None, "closed"),
        (None, None, "already"),
    ],
)
def test_a_child_is_left_to_its_dead_parent_and_closes_only_once_its_work_is_done(desk, child, error, then):
    die_with_a_child(desk, input="1")
    assert (verdict(desk), verdict(desk, named=True)) == ("covered", "ready")
    take(desk)
    deliver(desk, "second", "1.2")
    assert desk.post("redrives/take", run_id="child", claim="other")["verdict"] == "covered"
    desk.end(delivery="second")
    if child:
        deliver(desk, "d", "1.2", run=child, outer_run_id="r", sent=True)
        desk.end(child, delivery="d", error=error)
    assert (verdict(desk), verdict(desk, named=True)) == (then, "closed" if then == "closed" else "ready")


def test_a_parent_that_cannot_be_re_driven_covers_nothing(desk):
    die_with_a_child(desk)
    assert (verdict(desk), verdict(desk, needs_input=False)) == ("ready", "covered")


def test_a_parent_that_recovers_with_no_re_drive_leaves_its_childs_letter(desk):
    die_with_a_child(desk, input="1")
    deliver(desk, "second")
    desk.end(delivery="second")
    assert verdict(desk) == "ready"


def test_a_parents_top_up_lifts_the_kill_of_the_child_that_spent_its_budget_and_is_added_once(desk):
    deliver(desk, "first", input="1", limits={"steps": 0})
    deliver(desk, "c", run="child", outer_run_id="r", sent=True, input="2")
    desk.do("reserve", budget_api.Reserve(id="call", run_id="child", model="gpt-4o"))
    assert (verdict(desk), verdict(desk, top_up={"steps": 2})) == ("killed", "covered")
    take(desk, top_up={"steps": 2})
    assert (verdict(desk), desk.status().limits.steps) == ("covered", 2)
    deliver(desk, "second")
    deliver(desk, "d", run="child", outer_run_id="r", sent=True)
    desk.end("child", delivery="d")
    assert verdict(desk) == "closed"
