"""Usage that is reported apart, inside JSON, as a running total, or for something that is not a call."""

import json

import pytest

from killcord.collector.content import drop_content
from killcord.sidecar.cli.importing import signals
from tests.collector.test_captures import ARRIVALS
from tests.collector.test_counting import in_every_order
from tests.otlp import USAGE_CASES, agent, chat, request, run_id, span, usage

CASES = sorted(path.name.removesuffix(".expected.json") for path in USAGE_CASES.glob("*.expected.json"))
TOTAL, READ, THINKING = (
    f"gen_ai.usage.{key}" for key in ("total_tokens", "cache_read.input_tokens", "reasoning.output_tokens")
)
SPRING = "org.springframework.boot"


def counts(call):
    return call.input_tokens, call.output_tokens, call.cache_read_tokens, call.reasoning_tokens


@pytest.mark.parametrize("arrival", ["as sent", "single spans", "single spans reversed", "twice", "shuffled"])
@pytest.mark.parametrize("name", CASES)
def test_a_file_gives_its_true_totals(bench, name, arrival):
    expected = json.loads((USAGE_CASES / f"{name}.expected.json").read_text())
    (content,) = signals.read(json.loads((USAGE_CASES / f"{name}.json").read_text()))
    bench.send(*ARRIVALS[arrival]([content.traces.SerializeToString()]))

    calls = bench.calls()
    found = {key: sum(getattr(call, key) for call in calls) for key in ("input_tokens", "output_tokens")}
    assert found == {key: expected[key] for key in found}
    assert bench.counter("tokens") == sum(found.values())
    assert bench.counter("calls") == len(calls) == expected["steps"]
    if "usd" in expected:
        assert bench.counter("nano_usd") == round(expected["usd"] * 10**9)


@pytest.mark.parametrize(
    ("model", "more", "expected"),
    [
        ("gemini-2.5-flash", {TOTAL: 1400}, (1000, 400, None, 300)),
        ("gemini-2.5-flash", {TOTAL: 1400, READ: 200}, (1000, 400, 200, 300)),
        ("gemini-2.5-flash", {TOTAL: 1150, THINKING: 50}, (1000, 150, None, 50)),
        ("gemini-2.5-flash", {TOTAL: 1150, THINKING: 50, READ: 50}, (1000, 150, 50, 50)),
        ("gemini-2.5-flash", {TOTAL: 1170, THINKING: 50}, (1020, 150, None, 50)),
        ("gemini-2.5-flash", {THINKING: 300}, (1000, 400, None, 300)),
        ("gpt-5", {TOTAL: 1100, THINKING: 50}, (1000, 100, None, 50)),
        ("gpt-5", {TOTAL: 1350, THINKING: 50, READ: 200}, (1200, 150, 200, 50)),
        ("claude-sonnet-4-5", {TOTAL: 1400}, (1300, 100, None, None)),
    ],
)
def test_what_is_reported_apart_or_only_in_the_total_is_added(bench, model, more, expected):
    bench.send(request(chat(1000, 100, more, model=model)))
    assert [counts(call) for call in bench.calls()] == [expected]


def generation(details):
    text = details if isinstance(details, str) else json.dumps(details)
    names = {"type": "generation", "model.name": "claude-sonnet-4-5", "usage_details": text}
    return span({f"langfuse.observation.{key}": value for key, value in names.items()})


@pytest.mark.parametrize(
    "details",
    [
        {"input": 800, "input_cache_read": 200, "output": 70, "output_reasoning": 30},
        {"input": 1000, "input_cache_read": 200, "output": 100, "output_reasoning": 30, "total": 1100},
        {"input_tokens": 800, "cache_read_input_tokens": 200, "output_tokens": 100},
        {"prompt_tokens": 1000, "cache_read_input_tokens": 200, "completion_tokens": 100},
        {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 200}, "output_tokens": 100},
        {"inputTokens": 800, "cacheReadInputTokens": 200, "outputTokens": 100, "totalTokens": 1100},
        {"promptTokenCount": 1000, "cachedContentTokenCount": 200, "candidatesTokenCount": 70}
        | {"thoughtsTokenCount": 30, "totalTokenCount": 1100},
        "{'prompt_tokens': 1000, 'completion_tokens': 100, 'x': None, 'details': {'cached_tokens': 200}}",
    ],
)
def test_each_providers_usage_object_is_read(bench, details):
    bench.send(request(generation(details)))
    assert [counts(call)[:3] for call in bench.calls()] == [(1000, 100, 200)]


def test_a_cache_lifetime_in_json_has_its_price(bench):
    written = {"cache_creation": 0, "ephemeral_5m_input_tokens": 600, "ephemeral_1h_input_tokens": 400}
    bench.send(request(generation({"input_tokens": 1000, "output_tokens": 0, "input_token_details": written})))
    assert bench.calls()[0].nano_usd == 600 * 3750 + 400 * 6000


@pytest.mark.parametrize(
    "text", ['{"input": 5', "[1]", "[" * 9999, '{"input": -1}', f'{{"input": {"9" * 400}}}'], ids=len
)
def test_json_that_cannot_be_read_is_a_step_of_unknown_cost(bench, text):
    genkit = span({"genkit:metadata:subtype": "model", "genkit:name": "openai/gpt-4o", "genkit:output": text})
    bench.send(request(generation(text), genkit))
    assert [(call.input_tokens, call.nano_usd) for call in bench.calls()] == [(None, None)] * 2


NAMES_A_MODEL = {"gen_ai.system": "openai", "gen_ai.request.model": "gpt-4o"}


@pytest.mark.parametrize(
    ("more", "costs"),
    [
        ({}, [None]),
        ({"gen_ai.operation.name": "image_generation"}, [None]),
        ({"gen_ai.operation.name": "create_agent"}, []),
        ({"gen_ai.operation.name": "chat", "langsmith.span.kind": "prompt"}, []),
        ({"gen_ai.operation.name": "fetch_response"}, []),
        ({"gen_ai.operation.name": "fetch_response", **usage()}, []),
    ],
)
def test_a_span_that_names_a_model_is_a_step_unless_it_says_otherwise(bench, more, costs):
    bench.send(request(span(NAMES_A_MODEL | more)))
    assert [call.nano_usd for call in bench.calls()] == costs


@pytest.mark.parametrize("place", ["above a call", "beneath a call", "beneath an agent's total"])
def test_a_span_that_only_looks_like_a_call_adds_nothing_to_one_with_usage(bench, place):
    def build():
        if place == "above a call":
            outer = span(NAMES_A_MODEL)
            return [(outer, "app"), (chat(parent=outer), "app")]
        outer = chat() if place == "beneath a call" else agent("a", usage())
        return [(outer, "app"), (span(NAMES_A_MODEL, parent=outer), "app")]

    for _, calls in in_every_order(bench, build):
        assert [call.input_tokens for call in calls] == [100]


def test_a_call_replaces_an_agents_total_through_a_span_that_only_looks_like_a_call(bench):
    def build():
        outer = agent("a", usage(500))
        between = span(NAMES_A_MODEL, parent=outer)
        return [(one, "app") for one in (outer, between, chat(parent=between))]

    for _, calls in in_every_order(bench, build):
        assert [call.input_tokens for call in calls] == [100]


def test_genkits_usage_outlives_its_reply(bench):
    (content,) = signals.read(json.loads((USAGE_CASES / "genkit.json").read_text()))
    whole = content.traces.SerializeToString()
    assert b"Done." in whole and b"Done." not in drop_content(whole)
    bench.send(drop_content(whole))
    assert sorted(counts(call)[:3] for call in bench.calls()) == [(3000, 400, 2000), (3500, 410, 2000)]


@pytest.mark.parametrize(
    ("reported", "finish", "own"),
    [
        ([1000, 2200, 3600], "TOOL_CALLS", [1000, 1200, 1400]),
        ([1000, 1200, 1400], "TOOL_CALLS", [1000, 1200, 1400]),
        ([1000, 2200, 3600], "STOP", [1000, 2200, 3600]),
    ],
)
def test_only_a_tool_loop_whose_counts_accumulate_has_running_totals(bench, reported, finish, own):
    def build():
        root, more = span(end=9), {"gen_ai.response.finish_reasons": f'["{finish}"]'}
        return [(chat(n, 0, more, parent=root, start=2 * at, end=2 * at + 1), SPRING) for at, n in enumerate(reported)]

    for first, calls in in_every_order(bench, build):
        assert sorted(call.input_tokens for call in calls) == own
        assert bench.status(run_id(first)).used.tokens == sum(own)


def test_a_tool_between_two_calls_shows_a_loop_whatever_the_finish_reason(bench):
    def build():
        root = span(end=9)
        tool = span({"spring.ai.kind": "tool_call"}, parent=root, start=2, end=3)
        calls = chat(1000, 10, parent=root), chat(2200, 30, parent=root, start=4, end=5)
        return [(one, SPRING) for one in (tool, *calls)]

    for first, _ in in_every_order(bench, build):
        assert bench.status(run_id(first)).used.tokens == 2230
