"""Raising one account, and giving named tenants a plan."""

import pytest

from killcord.budgets.policy.file import PolicyError, parse_policy
from killcord.protocol.budget_api import OpenAndReserve, Opening

DAILY = "per: tenant, window: day, limits: {usd: 2}"


def allowed(desk, tenant="acme", tries=6):
    return sum(desk.job(tenant).decision == "continue" for _ in range(tries))


def test_an_unused_account_is_raised_for_its_window_and_no_other(desk, clock):
    desk.budget(DAILY)
    (before,) = desk.accounts(budget="b0", value="acme")
    foreseen = desk.raise_by(usd=2, dry_run=True)
    assert desk.accounts() == [] and desk.rows("decisions") == 0
    raised = desk.raise_by(usd=2, by="Dana", seen=before["revision"], starts_at=before["starts_at"])
    assert raised["decided"]["summary"] == (
        "The limit of budget 'b0' for tenant 'acme' this day rises from $2 to $4, until 2027-01-02 00:00 UTC. "
        "It has used nothing yet."
    )
    assert foreseen["decided"]["summary"] == raised["decided"]["summary"]
    assert (allowed(desk), allowed(desk, "bolt")) == (4, 2)
    clock.advance(86_400)
    assert "has reset since" in desk.raise_by(status=409, usd=1, seen=0, starts_at=before["starts_at"])["message"]
    assert allowed(desk) == 2


def test_the_first_raise_stands_and_one_sent_twice_adds_once(desk):
    desk.budget(DAILY)
    for _ in range(2):
        assert desk.raise_by(id="once", usd=1, by="Dana", seen=0)["limits"]["usd"] == 3
    for late in ({"seen": 0}, {}, {"id": "once"}):
        refusal = desk.raise_by(status=409, usd=5, by="Eli", **late)
        assert refusal["error"] == "already_decided" and "Dana decided first" in refusal["message"]
    assert desk.rows("decisions") == 1
    assert desk.raise_by(usd=5, by="Eli", seen=1)["limits"]["usd"] == 8


def test_a_raise_is_told_of_a_top_up_that_came_first(desk):
    desk.budget(DAILY)
    desk.job(usd=3, run="big")
    desk.top_up("big", usd=4)
    assert "to $6" in desk.raise_by(status=409, usd=4, seen=0)["message"]


def test_a_raise_that_would_do_nothing_is_refused(desk):
    desk.budget(DAILY, "per: run, limits: {usd: 1}")
    assert "no limit on steps" in desk.raise_by(status=409, steps=5)["message"]
    assert "above 0" in desk.raise_by(status=422, usd=0)["message"]
    desk.raise_by(status=422, usd=-1), desk.raise_by(status=404, budget="b1", usd=1)
    assert desk.accounts() == []


@pytest.mark.parametrize("how", ["raise", "plan", "reset"])
def test_stopped_runs_go_on_when_they_come_again_and_there_is_more(desk, clock, how):
    desk.budget(DAILY)
    desk.job(usd=2)
    for run in ("first", "second", "first", "second"):
        assert desk.job(run=run, resumable=True).decision == "kill"
    if how == "raise":
        assert "The 2 runs that it has stopped will not restart" in desk.raise_by(usd=2)["decided"]["summary"]
    elif how == "plan":
        desk.budget(DAILY + ", plans: {pro: {for: acme, limits: {usd: 4}}}")
    else:
        clock.advance(86_400)
    assert desk.status("second").state == "killed" and len(desk.letters()) == 1
    assert desk.db.read(lambda tx: desk.ledger.prospect(tx, "first")).killed_for == ()
    for run in ("first", "second"):
        assert desk.job(run=run, resumable=True).decision == "continue"
        assert desk.status(run).state == "completed"
    assert desk.letters() == []


def test_a_killed_run_that_goes_on_after_a_reset_stays_finished_while_it_is_paused(desk, clock):
    desk.budget(DAILY)
    desk.job(usd=2)
    desk.job(run="first", resumable=True)
    clock.advance(86_400)
    desk.post_run("first", resumable=True)
    desk.end("first", ending="paused")
    assert (desk.status("first").state, desk.counter("dead_lettered_runs"), desk.counter("runs")) == ("paused", 1, 2)


def test_a_re_drive_says_to_raise_the_shared_budget_that_killed_a_run(desk):
    desk.budget(DAILY)
    desk.job(usd=2)
    desk.job(run="first", resumable=True)
    (found,) = desk.post("redrives/preview", run_ids=["first"])
    assert found["verdict"] == "killed" and "'b0' killed it. Raise that with `killcord budgets raise`" in found["why"]


def test_a_run_through_the_proxy_goes_on_at_its_next_call(desk):
    desk.budget(DAILY)
    opening = Opening(name="chat", tags={"tenant": "acme"}, ends="when_quiet", resumable=True)

    def ask(call):
        return desk.do("reserve", OpenAndReserve(id=call, run_id="chat", model="gpt-4o", usd=3, opens=opening)).decision

    assert [ask("a"), ask("b")] == ["kill", "kill"]
    desk.raise_by(usd=1)
    assert (ask("c"), desk.status("chat").state) == ("continue", "running")


def test_a_raise_lifts_no_other_kill(desk):
    desk.budget(DAILY, "per: run, limits: {usd: 1}")
    desk.job(usd=1.5, run="own", resumable=True)
    desk.raise_by(usd=10)
    assert desk.post_run("own").kill.budget == "b1"


def test_named_tenants_get_their_plans_and_are_told_so(desk):
    plans = "plans: {pro: {for: [acme, 007, 'Bolt, Inc.'], limits: {usd: 5}}, trial: {for: cole, limits: {steps: 1}}}"
    desk.budget(f"{DAILY}, {plans}")
    assert [allowed(desk, tenant) for tenant in ("acme", "007", "Bolt, Inc.", "bolt", "cole")] == [5, 5, 5, 2, 1]
    assert "the limit of budget 'b0' on plan 'pro' is $5. Try again after 2027-01-02" in desk.job().kill.message
    assert desk.job("cole", usd=0).kill.reason == "step_budget_exceeded"


@pytest.mark.parametrize(
    ("line", "place", "said"),
    [
        ("plans: [acme]", "5:12", "plans must be `key: value` pairs"),
        ("plans: {pro: {limits: {usd: 1}}}", "5:18", "plan pro needs `for`"),
        ("plans: {pro: {for: a, limit: {usd: 1}}}", "5:27", "Did you mean 'limits'?"),
        ("plans: {pro: {for: a, limits: {seconds: 1}}}", "5:45", "seconds applies within one run"),
        ("plans: {pro: {for: a, limits: {usd: lots}}}", "5:41", "not an amount"),
        ("plans: {pro: {for: [a, 'b*'], limits: {usd: 1}}}", "5:28", "not one name"),
        ("plans: {p: {for: a, limits: {usd: 1}}, q: {for: [b, a], limits: {usd: 2}}}", "5:57", "already on plan 'p'"),
        ("plans: {pro: {for: 'a, b', limits: {usd: 1}}}", "5:24", "not one name"),
        ("warn_at: 80", "5:14", "Write it like 80% or 0.8"),
        ("warn_at: 0%", "5:14", "not a share above 0"),
    ],
)
def test_a_mistake_is_given_with_its_place(line, place, said):
    with pytest.raises(PolicyError, match=f"^policy:{place}: ") as refused:
        parse_policy(f"budgets:\n  - name: daily\n    per: tenant\n    limits: {{usd: 2}}\n    {line}")
    assert said in str(refused.value)


def test_only_a_shared_budget_has_plans():
    with pytest.raises(PolicyError, match="plans is for a budget that runs share"):
        parse_policy("budgets: [{name: b, per: run, limits: {usd: 1}, plans: {p: {for: a, limits: {usd: 2}}}}]")
