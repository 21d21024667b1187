"""Operations known only from spans."""

import random
from collections import Counter

import pytest

from killcord.recovery import records
from killcord.recovery.operations import model
from killcord.storage import counters
from tests import otlp
from tests.recovery.desk import attempt, lookup


def state(desk, id="op"):
    return desk.get("operations", id=id)["state"]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([("confirmed", "L1")], "confirmed"),
        ([("confirmed",)], "unknown"),
        ([("confirmed", " ")], "unknown"),
        ([("succeeded",)], "unknown"),
        ([(None,)], "unknown"),
        ([("Rejected",)], "rejected"),
        ([("rejected", "declined-1")], "rejected"),
        ([("retryable",)], "retryable"),
        ([("retryable",), ("rejected",)], "rejected"),
        ([("unknown",), ("rejected",)], "unknown"),
        ([("unknown",), ("retryable",)], "unknown"),
        ([("unknown",), ("confirmed", 1234)], "confirmed"),
        ([("confirmed", "L1"), ("rejected",)], "confirmed"),
    ],
)
def test_only_evidence_ends_an_unknown_outcome(desk, spans, expected):
    desk.spans(*(attempt(*said, at=n * 2) for n, said in enumerate(spans)))
    assert state(desk) == expected
    assert desk.gauges().unknown_outcomes == ({"shop": 1} if expected == "unknown" else {})


@pytest.mark.parametrize(
    ("said", "at", "expected"),
    [
        (("absent",), 5, "not_done"),
        (("absent",), 0.5, "unknown"),
        (("retryable",), 5, "unknown"),
        (("rejected",), 5, "unknown"),
        (("confirmed", "L1"), 5, "confirmed"),
    ],
)
def test_a_lookup_clears_only_the_attempts_that_had_ended_and_is_no_attempt(desk, said, at, expected):
    desk.spans(lookup(*said, at=at))
    desk.spans(attempt("unknown"))
    assert state(desk) == expected
    assert desk.counter("operation_attempts") == 1
    assert desk.counter("duplicates_prevented") == (expected == "confirmed")


def test_the_age_of_the_oldest_unknown_grows_while_nobody_reports(desk, clock):
    desk.spans(attempt("unknown", id="old"), attempt("unknown", id="new", at=50))
    assert desk.gauges().unknown_outcome_age_seconds == {"shop": 99}
    clock.advance(400 * 86_400)
    desk.sweep_all()
    assert desk.gauges().unknown_outcome_age_seconds == {"shop": 400 * 86_400 + 99}
    assert [each["id"] for each in desk.get("unknowns")["items"]] == ["old", "new"]


def test_receipts_beyond_the_first_are_duplicates_and_the_same_one_again_is_prevented(desk):
    desk.spans(*(attempt("confirmed", receipt, at=n) for n, receipt in enumerate(["L1", "L1", "L2", "L3"])))
    counted = [desk.counter(name) for name in ("operations", "duplicate_side_effects", "duplicates_prevented")]
    assert counted == [1, 2, 1]
    assert desk.counter("recoveries") == 0


def test_recovery_is_timed_from_the_first_failure_by_whether_a_person_was_needed(desk):
    desk.spans(attempt("retryable"), attempt("unknown", at=2), attempt("confirmed", "L1", at=7))
    desk.spans(attempt("unknown", id="other"))
    desk.post("operations/settle", id="other", receipt="L2", by="ops", note="Seen in the portal")
    assert (
        desk.counter("recoveries", "shop", "false", "10.0") == desk.counter("recoveries", "shop", "true", "120.0") == 1
    )
    assert desk.counter("recovery_ns", "shop", "false") == 7 * 10**9
    assert desk.counter("recovery_ns", "shop", "true") == 99 * 10**9
    assert [(e["id"], e["decided_by"]) for e in desk.events("operation.settled")] == [("op", None), ("other", "ops")]


def test_a_person_clears_only_the_attempts_that_they_saw(desk):
    desk.spans(attempt("unknown", at=5))
    desk.post("operations/settle", 409, id="op", not_done=True, attempts=0)
    for _ in range(2):
        assert desk.post("operations/settle", id="op", not_done=True, attempts=1)["state"] == "not_done"
    desk.spans(attempt("unknown"))
    assert state(desk) == "unknown"


def test_a_person_cannot_overrule_a_receipt(desk):
    desk.spans(attempt("confirmed", "L1"))
    desk.post("operations/settle", 409, id="op", not_done=True)
    desk.post("operations/settle", 409, id="op", receipt="L2")
    desk.post("operations/settle", 422, id="op")
    desk.post("operations/settle", 404, id="typo", not_done=True)
    assert desk.get("operations", id="op")["receipts"] == ["L1"]


def test_a_late_ancestor_moves_an_attempt_to_its_run_and_agent(desk):
    root = otlp.agent("shipper", {"killcord.run.id": "order-7"})
    desk.spans(attempt("confirmed", "L1", parent=root))
    desk.spans(root)
    (shown,) = desk.get("progress", run_id="order-7")["operations"]
    assert (shown["agent"], shown["attempts"]) == ("shipper", 1)
    assert desk.get("progress", run_id=otlp.run_id(root))["operations"] == []
    assert desk.counter("operation_attempts") == 1


def test_compensations_and_verification_can_be_reported_by_spans(desk):
    undoes = {"compensates": "op"}
    desk.spans(attempt("confirmed", "V1", id="void-1", more=undoes), attempt("rejected", id="void-2", more=undoes))
    assert (desk.counter("compensations"), desk.counter("compensations_confirmed")) == (2, 1)
    desk.spans(otlp.span({"killcord.run.id": "a", "killcord.verified": True}, end=5))
    desk.spans(otlp.span({"killcord.run.id": "a", "killcord.verified": False}, end=2))
    assert desk.counter("verified_runs", "shop", "1.0") == 1


def test_past_its_limit_an_operation_takes_only_a_first_receipt(desk):
    extra = 5
    desk.spans(*(attempt("unknown") for _ in range(model.MAX_ENTRIES + extra)))
    assert desk.counter("dropped_reports") == extra
    desk.spans(attempt("confirmed", "L1", at=5))
    assert state(desk) == "confirmed"


def test_long_ids_stay_distinct(desk):
    desk.spans(*(attempt("unknown", id="x" * 3000 + end) for end in "ab"))
    ids = [each["id"] for each in desk.get("unknowns")["items"]]
    assert [state(desk, id) for id in set(ids)] == ["unknown", "unknown"]


@pytest.mark.parametrize("seed", range(8))
def test_any_order_batching_and_resending_give_the_same_ledger(desk, seed):
    chance = random.Random(seed)
    said = [
        ("unknown",),
        ("unknown",),
        ("retryable",),
        ("rejected",),
        ("confirmed",),
        *[("confirmed", r) for r in "AB"],
    ]
    stories = [
        [
            (lookup, chance.choice([("absent",), ("confirmed", "A")]), at)
            if chance.random() < 0.25
            else (attempt, chance.choice(said), at)
            for at in chance.sample(range(40), chance.randint(1, 5))
        ]
        for _ in range(15)
    ]

    def spans(prefix):
        return [make(*what, id=f"{prefix}{n}", at=at) for n, story in enumerate(stories) for make, what, at in story]

    desk.spans(*sorted(spans("tidy"), key=lambda span: span.end_time_unix_nano))
    tidy = Counter(desk.db.read(counters.totals))
    muddled = spans("muddled") * 2
    chance.shuffle(muddled)
    while muddled:
        desk.spans(*(muddled.pop() for _ in range(min(chance.randint(1, 4), len(muddled)))))

    assert +Counter(desk.db.read(counters.totals)) == tidy + tidy
    stored = {record.id: record for record in desk.history(records.OPERATIONS)}
    for n in range(len(stories)):
        for name in ("state", "receipts", "attempts", "unknown_since_ns", "recovery_ns", "duplicates_prevented"):
            assert getattr(stored[f"muddled{n}"], name) == getattr(stored[f"tidy{n}"], name)
    assert desk.counter("duplicate_side_effects") == sum(record.duplicates for record in stored.values())
    assert desk.counter("recovery_ns") == sum(record.recovery_ns or 0 for record in stored.values())
    assert desk.counter("operation_attempts") == len(desk.history(records.ATTEMPTS))
