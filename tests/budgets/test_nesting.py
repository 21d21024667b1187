"""A shared budget binds everything inside what it matches, and a run stays with the tags that it has."""

import itertools
import json
import random

import pytest

from killcord.errors import Conflict
from killcord.protocol import budget_api
from tests.otlp import agent, chat, request, run_id, span

DAILY = "window: day, limits: {steps: 3}"


def open_run(bench, run, name, outer=None, outer_agents=(), **tags):
    bench.do(
        "open_run", budget_api.OpenRun(id=run, name=name, outer_run_id=outer, outer_agents=outer_agents, tags=tags)
    )


def answered(bench, run, agents=()):
    return sum(bench.call(run, agents=agents).decision == "continue" for _ in range(6))


def steps(bench):
    rows = bench.db.read(lambda tx: tx.rows("SELECT id, steps FROM accounts WHERE steps > 0"))
    return {json.loads(account)[2]: used for account, used in rows}


@pytest.mark.parametrize(
    "budget",
    [
        "per: tenant, match: {run: triage}",
        "per: tenant",
        "per: tenant, match: {agent: researcher}",
        "per: tenant, match: {run: triage, agent: reader}",
        "per: agent, match: {agent: researcher}",
        "per: agent, match: {agent: summariser}",
        "per: agent, match: {run: triage}",
    ],
)
def test_calls_in_nested_runs_and_agents_are_held_and_charged_once(bench, budget):
    bench.budget(f"{budget}, {DAILY}")
    for delivery, expected in (("first", 3), ("second", 0)):
        open_run(bench, delivery, "triage", tenant="acme")
        open_run(bench, f"{delivery}-inner", "summarise", delivery, ["researcher"])
        assert answered(bench, f"{delivery}-inner", ["summariser", "reader"]) == expected
    assert set(steps(bench).values()) == {3}


def test_calls_beside_what_it_matches_are_free(bench):
    bench.budget(f"per: tenant, match: {{run: triage}}, {DAILY}", f"per: agent, match: {{agent: researcher}}, {DAILY}")
    open_run(bench, "outer", "report", tenant="acme")
    open_run(bench, "inner", "triage", "outer")
    assert (answered(bench, "outer", ["writer"]), steps(bench)) == (6, {})


def test_a_tag_that_comes_late_brings_nested_spend_with_it(bench):
    bench.budget("per: tenant, match: {agent: researcher}, limits: {steps: 100}")
    open_run(bench, "r", "job")
    bench.call(agents=["researcher", "reader"])
    bench.call(agents=["writer"])
    open_run(bench, "r", "job", tenant="acme")
    assert steps(bench) == {"acme": 1}


def test_spans_of_nested_agents_and_runs_are_charged_the_same_in_any_order(bench):
    bench.budget(
        "per: agent, match: {agent: researcher}, window: day, limits: {steps: 1000}",
        "per: tenant, match: {run: triage}, limits: {steps: 1000}",
    )
    chance = random.Random(0)
    for total in range(2, 42, 2):
        root = span({"killcord.run.id": f"outer-{total}", "killcord.tag.tenant": "acme"}, name="triage")
        researcher = agent("researcher", parent=root)
        inner = span({"killcord.run.id": f"inner-{total}"}, name="summarise", parent=researcher)
        reader = agent("reader", parent=inner)
        spans = [root, researcher, inner, reader, chat(1, parent=reader), chat(2, parent=researcher)]
        bench.send(*map(request, chance.sample(spans, len(spans))))
        assert steps(bench) == {"researcher": total, "acme": total}


def test_a_span_that_puts_an_outer_agents_budget_over_kills(bench):
    bench.budget("per: agent, match: {agent: researcher}, window: day, limits: {steps: 1}")
    reader = agent("reader", parent=(root := agent("researcher")))
    assert not bench.send(request(reader, chat(1, parent=reader), chat(2, parent=reader))).kills
    assert "agent 'researcher' this day" in bench.send(request(root)).kills[run_id(root)].message


class TestIdentity:
    def test_joining_with_a_tag_that_contradicts_is_a_conflict_that_changes_nothing(self, bench):
        open_run(bench, "order-17", "refund", tenant="acme", region="eu")
        bench.end("order-17")
        before = bench.status("order-17")
        for tag, value in (("tenant", "bolt"), ("region", "us")):
            with pytest.raises(Conflict, match=f"{tag}={before.tags[tag]!r}.*{tag}={value!r}"):
                open_run(bench, "order-17", "refund", **{tag: value})
        assert bench.status("order-17") == before

    def test_so_is_one_taken_from_the_run_around_it(self, bench):
        open_run(bench, "order-17", "refund", tenant="acme")
        open_run(bench, "request", "serve", tenant="bolt")
        with pytest.raises(Conflict, match="from the run around it"):
            open_run(bench, "order-17", "refund", "request")

    def test_the_same_tags_fewer_or_more_may_join(self, bench):
        for tags in ({"tenant": "acme"}, {"tenant": "acme"}, {}, {"plan": "gold"}):
            open_run(bench, "order-17", "refund", **tags)
        assert bench.status("order-17").tags == {"tenant": "acme", "plan": "gold"}

    @pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
    def test_another_tenants_spans_are_a_run_of_their_own(self, bench, order):
        bench.budget("per: tenant, limits: {steps: 100}")
        open_run(bench, "order-17", "refund", tenant="acme")
        bench.call("order-17")
        named = {"killcord.run.id": "order-17"}
        root = span(named | {"killcord.tag.tenant": "bolt"}, start=5, end=9)
        spans = [root, chat(1, parent=root, start=6, end=7), chat(2, more=named, parent=root, start=6, end=7)]
        warnings = set().union(*(bench.send(request(spans[position])).warnings for position in order))
        assert steps(bench) == {"acme": 1, "bolt": 2}
        assert [bench.status(run).used.steps for run in ("order-17", "order-17 (tenant bolt)")] == [1, 2]
        assert ["'acme'" in warning and "'bolt'" in warning for warning in warnings] == [True]

    def test_an_id_of_a_request_in_one_run_does_not_answer_for_another(self, bench):
        for run in "ab":
            bench.open(run)
            bench.do("charge", budget_api.Charge(id="1", run_id=run, kind="retry"))
            assert bench.status(run).used.retries == 1
        bench.reserve("call-1", "a")
        with pytest.raises(Conflict, match="belongs to another run"):
            bench.reserve("call-1", "b")
