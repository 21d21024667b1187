"""Whose a checkpoint is, and secrets in comparisons. A request with no `maker` or `seal` is one of release 0.1.0."""

import msgspec
import pytest

from killcord.recovery.operations.model import Intent
from killcord.recovery.stages.checkpoints import StoredStage

DAY = 86_400


@pytest.fixture(autouse=True)
def run(desk):
    desk.open()


def by(name="run", home="writer.run", code="1"):
    formerly = ["run", ""] if name != "run" else None
    return {"name": name, "maker": {"name": name, "key": "", "home": home, "code": code}, "formerly": formerly}


def test_a_function_that_was_edited_or_moved_keeps_its_checkpoint_and_another_gets_its_own(desk):
    other = by(home="reviewer.run", code="9")
    assert desk.stage("begin", **by())["result"] is desk.stage("begin", **other)["result"] is None
    assert [desk.stage("end", result=text, **who)["result"] for text, who in (("2", other), ("1", by()))] == ["2", "1"]
    for deployed in (by(code="2"), by(home="moved.run", code="2"), by(home="moved.run", code="3"), by(home="")):
        assert desk.stage("begin", **deployed)["result"] == "1"
    assert desk.stage("begin", **other)["result"] == "2"


def test_a_bare_name_goes_to_the_first_method_that_brings_its_input(desk):
    desk.stage("end", "run", result='"draft"')
    assert desk.stage("begin", input=2, **by("Editor.run"))["result"] is None
    for _ in range(2):
        assert desk.stage("begin", **by("Writer.run"))["result"] == desk.stage("begin", "run")["result"] == '"draft"'
        assert desk.stage("begin", **by("Reviewer.run"))["result"] is desk.stage("begin", **by())["result"] is None


def test_a_dead_letter_under_a_bare_name_is_resolved_by_its_method(desk):
    desk.stage("end", "run", reason="not_retryable")
    desk.stage("end", result="1", **by("Writer.run"))
    assert (desk.letters(), len(desk.letters(resolved=True))) == ([], 1)


def test_a_last_good_result_is_that_of_the_same_function_and_secret(desk):
    desk.stage("end", result="1", seal="aa", **by())
    askers = [("aa", by(code="2")), ("bb", by()), ("aa", by(home="reviewer.run", code="9"))]
    results = []
    for number, (seal, who) in enumerate(askers):
        desk.open(run := f"later-{number}")
        results.append(desk.stage("end", run=run, degraded_to="last_good", seal=seal, **who)["result"])
    assert results == ["1", None, None]


@pytest.mark.parametrize(("stored", "asked"), [("aa", "aa"), (None, "aa"), ("aa", None), ("aa", "bb"), ("", "aa")])
def test_only_two_seals_that_differ_conflict(desk, stored, asked):
    desk.confirm(seal=stored)
    desk.stage("end", result="1", seal=stored)
    turn, checkpoint = desk.claim(seal=asked), desk.stage("begin", seal=asked)
    if None in (stored, asked) or stored == asked:
        assert (turn["receipt"], checkpoint["result"]) == ("L1", "1")
    else:
        assert "secret" in turn["conflict"] and "secret" in checkpoint["conflict"]


def test_a_secret_that_was_rejected_may_be_renewed(desk):
    desk.finish(desk.claim(seal="aa"), "rejected")
    desk.confirm(seal="bb")
    assert (desk.claim(seal="bb")["receipt"], bool(desk.claim(seal="aa")["conflict"])) == ("L1", True)


@pytest.mark.parametrize(("granted_for", "then"), [("aa", "perform"), (None, "perform"), ("bb", "ask")])
def test_an_approval_covers_the_secret_too(desk, granted_for, then):
    asked = desk.claim(seal=granted_for, approval={"scope": "passwords"})
    desk.post("approvals/decide", id=asked["approval"], grant=True)
    assert desk.claim(seal="aa")["next"] == then


def test_rows_without_the_newer_fields_match_any_secret(desk):
    desk.stage("end", result="1", seal="aa", **by())
    (state,) = desk.db.read(lambda tx: tx.row("SELECT state FROM stages"))
    stage = msgspec.convert(msgspec.msgpack.decode(state)[:9], StoredStage)
    intent = msgspec.convert(["k", None, "d", "null", None, False, None, None, None, False, [], 0, []], Intent)
    assert (stage.has_seal("bb"), stage.maker, intent.seal) == (True, None, None)


def test_a_compensation_does_not_pass_for_an_operation_of_the_same_name(desk):
    first = desk.confirm()
    desk.finish(desk.claim("undo_create_label", undoes=first["id"], undoes_receipt="L1"), "confirmed", "V1")
    assert "requires" in desk.claim("next", requires=["undo_create_label"])["refusal"]
    assert desk.claim("undo_create_label")["next"] == "perform"


def test_a_run_delivered_again_after_its_parameters_were_let_go_can_undo_with_them(desk, clock):
    desk.confirm(params={"sku": 7})
    desk.end()
    clock.advance(100 * DAY)
    desk.sweep_all()
    desk.open()
    desk.claim(params={"sku": 7})
    assert desk.post("operations/undo", run_id="r")["original"]["params"] == '{"sku": 7}'
