"""A run that gains its tenant late, and a run id that another tenant uses once the budget ledger has forgotten it."""

import pytest

ACME, BOLT = {"tenant": "acme"}, {"tenant": "bolt"}


def forget(desk):
    desk.db.transact(lambda tx: tx.execute("DELETE FROM runs"))


def reopen(desk, tags):
    forget(desk)
    desk.open(tags=tags)


def to_undo(desk):
    return desk.post("operations/undo", run_id="r")["original"]


@pytest.mark.parametrize("first", [ACME, {}])
def test_another_tenants_checkpoint_is_neither_returned_nor_replaced(desk, first):
    desk.open(tags=first)
    desk.stage("end", result='"private"')
    for tags in (ACME, {}):
        reopen(desk, tags)
        assert desk.stage("begin")["result"] == '"private"'
    reopen(desk, BOLT)
    for reply in (desk.stage("begin"), desk.stage("end", result="2"), desk.stage("end", result="2", replan="anew")):
        assert (reply["result"], "another tenant" in reply["conflict"]) == (None, True)


def test_another_tenants_operation_meets_no_requirement(desk):
    desk.open(tags=ACME)
    desk.confirm("reserve")
    assert "requires" in desk.claim(requires=["reserve"], tenant="bolt")["refusal"]
    reopen(desk, BOLT)
    assert "requires" in desk.claim(requires=["reserve"])["refusal"]
    desk.confirm("reserve", key="its own")
    assert desk.claim(requires=["reserve"])["next"] == "perform"


@pytest.mark.parametrize("forgotten", [False, True])
def test_compensation_undoes_the_tenants_own_operations_and_stops_at_anothers(desk, forgotten):
    desk.open(tags=ACME)
    theirs = desk.confirm(params="private")
    reopen(desk, BOLT)
    ours = desk.confirm(receipt="L2", tenant="a customer of bolt")
    if forgotten:
        forget(desk)
    desk.finish(desk.claim("undo", undoes=ours["id"], undoes_receipt="L2"), "confirmed", "V2")
    stopped = to_undo(desk)
    assert ("another tenant" in stopped["turn"]["refusal"], stopped["params"]) == (True, "null")
    assert "another tenant" in desk.claim("undo", undoes=theirs["id"], undoes_receipt="L1")["refusal"]


@pytest.mark.parametrize(("outcome", "then"), [("confirmed", "done"), ("unknown", "look"), (None, "wait")])
def test_an_operation_is_not_made_again_when_its_run_gains_a_tenant(desk, outcome, then):
    desk.open()
    first = desk.claim()
    if outcome:
        desk.finish(first, outcome, "L1" if outcome == "confirmed" else None)
    desk.open(tags=ACME)
    desk.open("another of acme's", tags=ACME)
    for again in (desk.claim(), desk.claim(tenant="acme"), desk.claim(run="another of acme's")):
        assert (again["next"], again["id"]) == (then, first["id"])
    reopen(desk, BOLT)
    assert desk.claim()["next"] == "perform"


def test_an_untagged_operation_is_not_that_of_any_other_run_with_a_tenant(desk):
    desk.open()
    desk.confirm()
    desk.open("other", tags=ACME)
    desk.open("replay", tags=ACME | {"replay_of": "r"})
    assert desk.claim(run="replay")["receipt"] == "L1"
    assert desk.claim(run="other")["next"] == desk.claim(tenant="bolt")["next"] == "perform"
