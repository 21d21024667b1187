"""Situations in which other products miscounted, and their kin."""

import random
from itertools import permutations

import pytest

from killcord.protocol import budget_api
from killcord.storage.database import DAY
from tests.otlp import NOW, agent, chat, request, run_id, span, tool, usage


def in_every_order(bench, build):
    """Sends each order of a new copy of some spans, given with their scopes, and yields that copy and its calls."""
    for order in permutations(range(len(build()))):
        spans = build()
        bench.send(*(request(spans[at][0], scope=spans[at][1]) for at in order))
        traces = {run_id(one) for one, _ in spans}
        yield spans[0][0], [call for call in bench.calls() if call.trace_id in traces]


CACHE = {"gen_ai.usage.cache_read.input_tokens": 90_000, "gen_ai.usage.cache_creation.input_tokens": 1200}


@pytest.mark.parametrize("reported", [7, 91_207])
def test_cached_input_has_one_total_and_one_price_under_either_convention(bench, reported):
    bench.send(request(chat(reported, 0, CACHE, model="claude-sonnet-4-5")))
    (call,) = bench.calls()
    assert (call.input_tokens, call.nano_usd) == (91_207, 7 * 3000 + 90_000 * 300 + 1200 * 3750)


def test_a_reported_total_shows_that_input_left_the_cache_out(bench):
    bench.send(request(chat(500, 10, {"gen_ai.usage.cache_read_input_tokens": 200, "gen_ai.usage.total_tokens": 710})))
    assert bench.calls()[0].input_tokens == 700


def test_a_long_input_and_a_one_hour_cache_write_have_their_own_prices(bench):
    hour = {
        "gen_ai.usage.cache_write.input_tokens": 1000,
        "anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 400,
    }
    bench.send(request(chat(250_000, 100, hour, model="claude-sonnet-4-5")))
    assert bench.calls()[0].nano_usd == 249_000 * 6000 + 600 * 7500 + 400 * 12_000 + 100 * 22_500


@pytest.mark.parametrize("operation", [None, "invoke_agent", "chat"])
def test_a_parent_that_repeats_its_childrens_usage_adds_nothing(bench, operation):
    def build():
        parent = span(usage(130, 0) | ({"gen_ai.operation.name": operation} if operation else {}), end=9)
        between = span(parent=parent, start=4, end=8)
        children = chat(60, 0, parent=parent, start=1, end=2), chat(70, 0, parent=between, start=5, end=6)
        return [(one, "app") for one in (parent, between, *children)]

    for root, calls in in_every_order(bench, build):
        assert sorted(call.input_tokens for call in calls) == [60, 70]
        assert bench.status(run_id(root)).used.tokens == 130


def test_usage_with_no_call_beneath_it_counts_until_calls_arrive(bench):
    hosted = agent("hosted", usage(500, 50))
    bench.send(request(hosted))
    assert [(call.input_tokens, call.unpriced) for call in bench.calls()] == [(500, True)]
    bench.send(request(chat(200, 20, parent=hosted), chat(100, 10, parent=hosted, start=2, end=3)))
    status = bench.status(run_id(hosted))
    # Tokens and cost both come from the calls, although the wrapper names no model.
    assert (status.used.steps, status.used.tokens, status.used.usd, status.unpriced_calls) == (2, 330, 0.00105, 0)


def test_a_batch_sent_twice_changes_nothing_and_is_stored_once(bench):
    root = agent("a")
    spans = [root, chat(parent=root), tool(parent=root)]
    bench.send(request(*spans, spans[1]))
    before = bench.status(run_id(root))
    bench.send(request(*spans))
    assert bench.status(run_id(root)) == before and before.used.steps == 1
    results = [bench.registry.get_sample_value("killcord_spans_total", {"result": r}) for r in ("stored", "resent")]
    assert results == [3, 4]


@pytest.mark.parametrize("value", [25, "25", 25.0, " 25.0 "])
def test_a_count_is_the_same_however_it_is_typed(bench, value):
    bench.send(request(chat(value, 0)))
    assert bench.calls()[0].input_tokens == 25


@pytest.mark.parametrize("value", [-500, 2**63 - 1, 1e300, float("nan"), "many", "-5", True])
def test_a_count_that_cannot_be_true_is_unknown(bench, value):
    root = agent("a")
    bench.send(request(root, chat(100, 0, parent=root), chat(value, value, parent=root, start=2, end=3)))
    status = bench.status(run_id(root))
    assert (status.used.steps, status.used.tokens, status.unreported_calls) == (2, 100, 1)


def test_one_malformed_span_costs_only_itself(bench):
    bad, zero = chat(), chat(trace=bytes(16))
    bad.span_id = b"short"
    receipt = bench.send(request(chat(), bad, zero))
    assert (receipt.rejected, len(bench.calls())) == (2, 1)
    assert "span id must be 8 bytes" in receipt.why


def test_odd_text_and_times_are_kept(bench):
    odd = chat(more={"gen_ai.agent.name": "a\0b???", "killcord.run.id": "run\0"})
    odd.start_time_unix_nano, odd.end_time_unix_nano = 0, 2**64 - 1
    assert not bench.send(request(odd).replace(b"???", "\ud800".encode(errors="surrogatepass"))).rejected
    status = bench.status("run\ufffd")
    assert (status.decision, status.used.steps, [name[:3] for name in status.agents]) == ("continue", 1, ["a\ufffdb"])


def test_a_backfill_is_charged_to_the_window_in_which_it_happened(bench):
    bench.budget("per: service, window: day, limits: {tokens: 150}")
    old, older, today = chat(base=NOW - 7 * DAY), chat(start=5, end=6, base=NOW - 7 * DAY), chat()
    bench.send(request(old), request(today), request(older))
    assert [bench.status(run_id(one)).decision for one in (old, today, older)] == ["continue", "continue", "kill"]


def test_odd_ancestry_is_kept_and_nothing_loops(bench):
    first = chat(1)
    own_parent, left, right = (chat(tokens, trace=first.trace_id) for tokens in (2, 4, 4))
    own_parent.parent_span_id, left.parent_span_id, right.parent_span_id = (
        own_parent.span_id,
        right.span_id,
        left.span_id,
    )
    bench.send(request(first, chat(8, trace=first.trace_id), own_parent, left, right))
    assert sorted(call.input_tokens for call in bench.calls()) == [1, 2, 4, 8]


def test_a_trace_with_nothing_of_an_agent_is_not_a_run(bench):
    root = span({"http.route": "/"})
    bench.send(request(root, span(parent=root)))
    assert bench.runs() == []


def test_a_failed_call_is_not_a_step(bench):
    root = agent("a")
    bench.send(request(root, span({"gen_ai.operation.name": "chat"}, parent=root, error="429")))
    assert (bench.status(run_id(root)).used.steps, bench.status(run_id(root)).state) == (0, "completed")


def test_calls_move_to_the_run_and_tenant_that_a_late_root_names(bench):
    bench.budget("per: tenant, limits: {tokens: 150}")
    root = agent("a", {"killcord.run.id": "job-1", "killcord.tag.tenant": "acme"})
    bench.send(request(chat(parent=root), chat(200, parent=root, start=2, end=3)))
    assert bench.status(run_id(root)).used.steps == 2
    assert list(bench.send(request(root)).kills) == ["job-1"]
    assert bench.status(run_id(root)) is None
    assert [(run.id, run.steps, run.kill_budget) for run in bench.runs()] == [("job-1", 2, "b0")]
    assert bench.counter("tokens", "shop", "a") == bench.counter("tokens") == 320


def test_two_instrumentations_of_simultaneous_equal_calls_pair_off(bench):
    def build():
        root = span(end=20)
        outer = [chat(parent=root, start=start, end=end) for start, end in ((1, 9), (2, 7))]
        inner = [chat(start=start, end=end) for start, end in ((3, 6), (4, 8))]
        return [(one, "framework") for one in outer] + [(one, "client") for one in inner]

    for _, calls in in_every_order(bench, build):
        assert len(calls) == 2
        bench.db.transact(lambda tx: [tx.execute(f"DELETE FROM {table}") for table in ("sightings", "sighting_blocks")])


def test_equal_calls_of_different_services_are_not_one(bench):
    bench.send(
        request(chat(end=9), scope="a"), request(chat(start=1, end=2), scope="b", resource={"service.name": "x"})
    )
    assert len(bench.calls()) == 2


def test_a_server_that_reuses_a_response_id_still_has_each_call_counted(bench):
    root = span(end=99)
    same_id = {"gen_ai.response.id": "chatcmpl-1"}
    bench.send(request(root, *(chat(100 + n, 1, same_id, parent=root, start=n, end=n + 0.5) for n in range(20))))
    assert len(bench.calls()) == 20


@pytest.mark.parametrize("seed", range(4))
def test_a_large_trace_has_the_same_totals_in_any_order(bench, seed):
    rng = random.Random(seed)
    spans, expected = [(root := agent("lead", end=999), "app")], {}
    parents = [(root, "lead")]
    for n in range(300):
        parent, name = rng.choice(parents)
        where = {"parent": parent, "start": n, "end": n + 0.9}
        if rng.random() < 0.4:
            name = rng.choice([name, f"agent-{n % 7}"])
            parents.append((agent(name, usage(9999), **where), name))
            spans.append((parent := parents[-1][0], "app"))
        spans.append((outer := chat(100 + n, **where | {"parent": parent}), "app"))
        if rng.random() < 0.5:
            spans.append(
                (chat(100 + n, parent=rng.choice([outer, parent, None]), start=n + 0.1, end=n + 0.8), "client")
            )
        expected[name] = expected.get(name, 0) + 110 + n
    spans += rng.sample(spans, 50)
    rng.shuffle(spans)
    singles = [request(one, scope=scope) for one, scope in spans]
    bench.send(*(b"".join(singles[at : at + 25]) for at in range(0, len(singles), 25)))
    status = bench.status(run_id(root))
    assert {name: found.used.tokens for name, found in status.agents.items() if found.used.tokens} == expected
    assert (status.used.steps, len(bench.calls()), len(bench.runs())) == (300, 300, 1)


class TestKills:
    def test_a_run_is_killed_by_the_span_that_puts_it_over(self, bench):
        bench.budget("per: run, limits: {steps: 2}")
        root = agent("a")
        calls = [request(chat(parent=root, start=n, end=n + 0.5)) for n in range(3)]
        assert [list(bench.send(one).kills) for one in [*calls, calls[0]]] == [[], [], [run_id(root)], [run_id(root)]]
        bench.send(request(root))
        assert bench.status(run_id(root)).state == "killed"

    def test_its_wall_clock_goes_by_its_spans(self, bench, clock):
        bench.budget("per: run, limits: {seconds: 60}")
        root = agent("a")
        bench.send(request(chat(parent=root)))
        clock.advance(3600)
        bench.sweep()
        assert (bench.status(run_id(root)).state, bench.counter("kills")) == ("abandoned", 0)
        assert (
            bench.send(request(chat(parent=root, start=60, end=61))).kills[run_id(root)].reason
            == budget_api.Reason.WALL_CLOCK
        )

    @pytest.mark.parametrize("caller_reports", [False, True])
    def test_a_run_called_from_another_process_ends_with_that_caller_or_when_quiet(self, bench, clock, caller_reports):
        caller = span(end=9)
        served = agent("a", parent=caller, start=1, end=5, error="OSError: no")
        served.flags = 0x301
        bench.send(request(served, chat(parent=served, start=2, end=3)))
        assert bench.status(run_id(caller)).state == "running"
        if caller_reports:
            bench.send(request(caller))
        clock.advance(60)
        bench.sweep()
        assert (bench.status(run_id(caller)).state, bench.counter("runs")) == (
            "completed" if caller_reports else "failed",
            1,
        )

    def test_an_agent_over_its_budget_takes_the_run_with_it(self, bench):
        bench.budget("per: agent, limits: {tool_calls: 1}")
        root = agent("busy")
        kill = bench.send(request(root, tool(parent=root), tool(parent=root))).kills[run_id(root)]
        assert "agent 'busy' has used 2 tool calls" in kill.message

    def test_an_unhandled_error_is_laid_at_the_agent_that_raised_it(self, bench):
        root = agent("lead", error="KeyError: sku", end=9)
        bench.send(request(root, agent("picker", parent=root, start=1, error="KeyError: sku")))
        assert [(run.state, run.error) for run in bench.runs()] == [("failed", "KeyError: sku")]


class TestGuardedCalls:
    IN_RUN = (("killcord.run.id", "r"),)

    def guarded_call(self, bench, settle=True, **fields):
        bench.open()
        bench.reserve("c", input_tokens=500, started_ns=NOW + 5 * 10**8, **fields)
        if settle:
            bench.settle("c", 100, 10, response_id="resp-1")

    @pytest.mark.parametrize("settled_first", [True, False])
    @pytest.mark.parametrize(
        "attributes",
        [{"killcord.call.id": "c"}, {"gen_ai.response.id": "resp-1"}, {}],
        ids=["call id", "response id", "only time and usage"],
    )
    def test_its_spans_add_nothing(self, bench, attributes, settled_first):
        self.guarded_call(bench, settled_first)
        bench.send(request(chat(more=dict(self.IN_RUN) | attributes)))
        bench.settle("c", 100, 10)
        assert (bench.status().used.steps, bench.status().used.tokens, len(bench.calls())) == (1, 110, 1)

    def test_a_span_outside_its_run_is_known_by_the_response_id(self, bench):
        self.guarded_call(bench)
        bench.send(request(chat(more={"gen_ai.response.id": "resp-1"})))
        assert [run.id for run in bench.runs()] == ["r"]

    def test_a_simultaneous_call_that_the_gate_did_not_see_still_counts(self, bench):
        self.guarded_call(bench)
        bench.send(request(chat(777, 7, self.IN_RUN)))
        assert (bench.status().used.steps, bench.status().used.tokens) == (2, 894)

    @pytest.mark.parametrize("when", ["held", "estimated", "settled"])
    @pytest.mark.parametrize(
        ("model", "tokens", "total"),
        [
            ("gpt-4o", 100, 110),
            ("openai/gpt-4o-2024-08-06", 100, 110),
            ("my-alias", 100, 110),
            ("gpt-4o", 90_000, 90_120),
            ("gpt-4o-mini", 100, 220),
            ("gpt-4", 90_000, 90_120),
        ],
    )
    def test_the_total_is_the_same_whenever_a_span_with_no_ids_comes(self, bench, when, model, tokens, total):
        self.guarded_call(bench, settle=False)
        for stage in ("held", "estimated", "settled"):
            if stage != "held":
                bench.settle("c", 100 if stage == "settled" else None, 10)
            if stage == when:
                bench.send(request(chat(tokens, 10, self.IN_RUN, model=model)))
            bench.sweep()
        assert bench.status().used.tokens == sum(c.input_tokens + c.output_tokens for c in bench.calls()) == total

    def test_a_span_taken_for_a_call_that_the_provider_then_refuses_counts(self, bench):
        self.guarded_call(bench, settle=False)
        bench.send(request(chat(777, 7, self.IN_RUN)))
        bench.settle("c", None, answered=False)
        bench.sweep()
        assert bench.status().used.tokens == 784

    def test_it_takes_its_agent_from_its_spans(self, bench):
        self.guarded_call(bench)
        root = agent("planner", dict(self.IN_RUN) | usage(100, 10))
        bench.send(request(chat(more=self.IN_RUN, parent=root)), request(root))
        assert [(call.agent, call.guarded) for call in bench.calls()] == [("planner", True)]
        assert (bench.status().agents["planner"].used.tokens, bench.status().state) == (110, "running")

    def test_tool_calls_count_once_when_both_the_reply_and_a_span_show_them(self, bench):
        bench.open()
        bench.call(tool_calls=["a", "b"])
        root = span(self.IN_RUN)
        bench.send(request(root, tool(parent=root), tool(parent=root)))
        assert bench.status().used.tool_calls == 2
