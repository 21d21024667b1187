"""The shim's side of the ledger, on a clock that the test moves."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from killcord.recovery import records
from tests import otlp
from tests.recovery.desk import attempt

DAY = 86_400


@pytest.fixture(autouse=True)
def run(desk):
    desk.open()


def test_the_id_comes_from_tenant_name_key_and_revision_alone(desk):
    desk.open("a", tags={"tenant": "acme"})
    first = desk.claim(run="a")["id"]
    assert desk.claim(tenant="acme")["id"] == first
    others = [{}, *({"run": "a"} | change for change in ({"name": "x"}, {"key": "x"}, {"revision": 2}))]
    assert len({first, *(desk.claim(**other)["id"] for other in others)}) == 5


def test_a_repeat_gets_the_first_receipt_and_other_parameters_conflict(desk):
    desk.confirm(params={"a": 1, "b": 2})
    for _ in range(2):
        assert desk.claim(params={"b": 2, "a": 1}, attempt="resent")["receipt"] == "L1"
    assert "other parameters" in desk.claim(params={"a": 2})["conflict"]
    assert (desk.counter("duplicates_prevented"), desk.counter("operation_attempts")) == (1, 1)


def test_one_worker_has_the_lease_and_a_resent_claim_does_not_extend_it(desk, clock):
    first = desk.claim(attempt="mine")
    clock.advance(10)
    assert desk.claim()["next"] == "wait"
    assert (first["lease_left"], desk.claim(attempt="mine")["lease_left"]) == (30, 20)
    clock.advance(20)
    desk.sweep_all()
    assert desk.gauges().unknown_outcomes == {"shop": 1}
    assert desk.claim(attempt="mine")["lease_left"] == 0


def test_of_many_runs_that_race_for_each_operation_one_gets_the_lease(desk):
    runs, keys = [f"racer-{n}" for n in range(6)], [f"key-{n}" for n in range(8)]

    def race(run):
        desk.open(run)
        turns = [desk.claim(run=run, key=key) for key in random.Random(run).sample(keys, len(keys))]
        return [desk.finish(turn, "confirmed", run)["id"] for turn in turns if turn["next"] == "perform"]

    with ThreadPoolExecutor(len(runs)) as pool:
        performed = Counter(id for ids in pool.map(race, runs) for id in ids)
    assert list(performed.values()) == [1] * len(keys)
    assert (desk.counter("operations"), desk.counter("duplicate_side_effects")) == (len(keys), 0)


def test_absence_counts_only_after_the_lease_and_the_lag(desk, clock):
    desk.finish(desk.claim(terms={"lease": 10, "lag": 60}), "unknown")
    clock.advance(69)
    turn = desk.claim()
    assert (turn["next"], turn["absent_in"], turn["may_resend"]) == ("look", 1, False)
    assert desk.found(turn)["next"] == desk.claim(resend=True)["next"] == "look"
    clock.advance(1)
    desk.found(turn)
    assert (desk.claim()["generation"], desk.get("operations", id=turn["id"])["state"]) == (2, "pending")


def test_a_lookup_from_before_another_attempt_shows_nothing(desk, clock):
    desk.claim()
    clock.advance(60)
    slow = desk.claim()
    desk.found(desk.claim())
    desk.claim()
    clock.advance(60)
    assert desk.found(slow)["next"] == "look"


def test_a_worker_that_outlives_its_lease_puts_absence_off(desk, clock):
    late = desk.claim()
    clock.advance(100)
    desk.post(
        "operations/finish", run_id="r", id=late["id"], attempt=late["attempt"], outcome="unknown", span_id="1" * 16
    )
    assert desk.claim()["absent_in"] == 5


def test_resending_is_allowed_only_while_the_first_requests_window_outlasts_the_lease(desk, clock):
    terms = {"lease": 10, "idempotent_for": 100}
    desk.finish(desk.claim(terms=terms), "unknown")
    clock.advance(89)
    again = desk.claim(terms=terms, resend=True)
    assert (again["next"], desk.finish(again, "rejected")["next"]) == ("perform", "look")
    clock.advance(1)
    assert desk.claim(terms=terms, resend=True)["next"] == "look"


def test_a_stale_workers_write_is_refused_but_its_receipt_is_kept(desk, clock):
    stale = desk.claim()
    clock.advance(60)
    desk.found(desk.claim())
    fresh = desk.claim()
    assert "another took it over" in desk.finish(stale, "rejected")["conflict"]
    assert desk.get("operations", id=stale["id"])["state"] == "pending"
    desk.finish(fresh, "confirmed", "L2")
    for _ in range(2):
        assert "'L1' is kept" in desk.finish(stale, "confirmed", "L1")["conflict"]
    assert desk.get("operations", id=stale["id"])["receipts"] == ["L2", "L1"]
    assert desk.counter("duplicate_side_effects") == 1


@pytest.mark.parametrize(("outcome", "receipt", "then"), [("confirmed", "L1", "done"), ("retryable", None, "perform")])
def test_a_late_worker_that_nobody_replaced_is_believed(desk, clock, outcome, receipt, then):
    late = desk.claim()
    clock.advance(60)
    assert desk.finish(late, outcome, receipt)["next"] == then
    assert desk.counter("operation_attempts") == desk.counter("operation_attempts", "shop", "create_label", "unknown")


def test_a_late_result_is_kept_and_never_revives_a_killed_run(desk):
    turn = desk.claim()
    desk.kill()
    assert desk.finish(turn, "confirmed", "L1")["kill"]
    assert desk.claim("next_step")["kill"]
    assert desk.stage("end", result="1")["kill"]
    assert desk.post("verifications", run_id="r", passed=True)["kill"]
    shown = desk.get("progress", run_id="r")
    assert (shown["summary"], shown["verified"], desk.status().state) == ("Create label confirmed", None, "killed")


@pytest.mark.parametrize("span_first", [True, False])
def test_the_shims_own_span_is_no_second_attempt(desk, span_first):
    turn = desk.claim()
    span = attempt("confirmed", "L1", id=turn["id"])
    span.attributes.extend(otlp.pairs({"killcord.attempt.id": turn["attempt"], "killcord.run.id": "r"}))
    if span_first:
        desk.spans(span)
        assert desk.get("operations", id=turn["id"])["receipts"] == ["L1"]
    assert desk.finish(turn, "confirmed", "L1")["next"] == "done"
    desk.spans(span)
    assert (desk.counter("operation_attempts"), desk.counter("duplicates_prevented")) == (1, 0)


def test_not_done_is_refused_while_an_attempt_is_in_flight(desk):
    terms = {"idempotent_for": DAY}
    desk.finish(turn := desk.claim(terms=terms), "unknown")
    desk.claim(terms=terms, resend=True)
    desk.post("operations/settle", 409, id=turn["id"], not_done=True)


def test_a_receipt_is_remembered_for_good_unless_a_time_is_given(desk, clock):
    kept = desk.confirm(params={"address": "private"})
    desk.confirm(key="brief", remember=DAY)
    desk.spans(attempt("confirmed", "L9"))
    desk.end()
    clock.advance(3650 * DAY)
    desk.sweep_all()
    assert (desk.rows("operations"), desk.rows("run_operations")) == (1, 0)
    assert desk.get("operations", id=kept["id"])["params"] is None
    desk.open("redelivered")
    assert desk.claim(run="redelivered", params={"address": "private"})["receipt"] == "L1"
    assert desk.claim(run="redelivered", params={})["conflict"]
    assert desk.claim(run="redelivered", key="brief")["next"] == "perform"


def test_a_requirement_is_the_operation_with_the_same_key_and_must_be_confirmed(desk):
    desk.finish(desk.claim("reserve"), "unknown")
    desk.confirm("reserve", key="other")
    assert "requires 'reserve'" in desk.claim(requires=["reserve"])["refusal"]
    assert desk.claim(key="other", requires=["reserve"])["next"] == "perform"


class TestApprovals:
    ASK = {"approval": {"scope": "refunds", "valid_for": 600}}  # noqa: RUF012

    def grant(self, desk, turn, status=200, **fields):
        return desk.post("approvals/decide", status, **{"id": turn["approval"], "grant": True, "by": "ops"} | fields)

    def test_an_unchanged_one_is_asked_for_once(self, desk):
        asked = desk.claim(params=5, **self.ASK)
        assert desk.claim(params=5, **self.ASK)["approval"] == desk.claim(params=5)["approval"] == asked["approval"]
        assert [(each["scope"], each["params"]) for each in desk.get("approvals")["items"]] == [("refunds", 5)]
        assert desk.get("progress", run_id="r")["summary"] == "Create label awaiting approval"
        self.grant(desk, asked)
        desk.finish(desk.claim(params=5, **self.ASK), "retryable")
        assert desk.claim(params=5, **self.ASK)["next"] == "perform"
        assert len(desk.events("approval.requested")) == 1
        assert [record.decided_by for record in desk.history(records.APPROVALS)] == ["ops"]

    @pytest.mark.parametrize("change", [{"params": 5000}, {"approval": {"scope": "anything"}}])
    def test_a_change_voids_it(self, desk, change):
        asked = desk.claim(params=5, **self.ASK)
        self.grant(desk, asked)
        assert desk.claim(**{"params": 5} | self.ASK | change)["next"] == "ask"
        assert desk.claim(params=5, **self.ASK)["next"] == "ask"
        self.grant(desk, asked, 409)
        assert desk.gauges().pending_approvals == {"shop": 1}

    def test_it_expires_but_a_request_never_does(self, desk, clock):
        self.grant(desk, desk.claim(**self.ASK), valid_for=60)
        clock.advance(60)
        again = desk.claim(**self.ASK)
        clock.advance(1000 * DAY)
        desk.sweep_all()
        assert [each["id"] for each in desk.get("approvals")["items"]] == [again["approval"]]
        assert desk.rows("approvals") == 1

    def test_a_denial_stands(self, desk):
        asked = desk.claim(**self.ASK)
        self.grant(desk, asked, grant=False, note="Too dear")
        self.grant(desk, asked, 409)
        assert desk.claim(**self.ASK)["refusal"] == "ops denied operation 'create_label': Too dear"


class TestCompensation:
    def next(self, desk):
        return desk.post("operations/undo", run_id="r")["original"]

    def undo(self, desk, turn, receipt):
        return desk.claim("undo", undoes=turn["id"], undoes_receipt=receipt)

    def test_the_ledger_holds_to_reverse_order(self, desk):
        first, second = desk.confirm("reserve", "R1"), desk.confirm()
        assert "later operation" in self.undo(desk, first, "R1")["conflict"]
        undoing = self.undo(desk, second, "L1")
        assert "compensated" in desk.claim()["conflict"]
        desk.finish(undoing, "unknown")
        assert self.next(desk)["name"] == "create_label"
        desk.post("operations/settle", id=undoing["id"], receipt="V1")
        assert self.next(desk)["name"] == "reserve"

    def test_each_duplicate_is_undone(self, desk):
        turn = desk.confirm()
        desk.found(turn, "L2")
        for receipt in ("L2", "L1"):
            assert self.next(desk)["turn"]["receipt"] == receipt
            desk.finish(self.undo(desk, turn, receipt), "confirmed", f"void-{receipt}")
        assert self.next(desk) is None

    def test_it_stops_past_the_window(self, desk, clock):
        turn = desk.confirm(undo_within=60)
        clock.advance(61)
        assert "too late" in self.next(desk)["turn"]["refusal"]
        assert "too late" in self.undo(desk, turn, "L1")["refusal"]

    def test_a_run_that_only_repeated_an_operation_does_not_undo_it(self, desk):
        desk.open("owner")
        desk.confirm(run="owner")
        assert desk.claim()["receipt"] == "L1"
        assert self.next(desk) is None

    def test_it_works_after_the_run_has_left_the_budget_ledger(self, desk):
        turn = desk.confirm()
        desk.db.transact(lambda tx: tx.execute("DELETE FROM runs"))
        assert self.undo(desk, turn, "L1")["next"] == "perform"
        desk.post("operations/claim", 404, run_id="r", attempt="a", name="something new", key="k")
        assert desk.post("operations/undo", 404, run_id="typo")["error"] == "unknown_run"


@pytest.mark.parametrize("params", ["{", "NaN", "[" * 5000 + "]" * 5000, '"' + "x" * 1_000_000 + '"'], ids=range(4))
def test_parameters_that_are_not_modest_json_are_refused(desk, params):
    desk.post("operations/claim", 422, run_id="r", attempt="a", name="n", key="k", params=params)
