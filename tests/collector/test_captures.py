"""Captures of real agent frameworks give the totals that their mock provider served."""

import random
from collections import Counter

import pytest

from tests.fixtures import empty, ledger
from tests.otlp import CAPTURES, capture, single_spans
from tests.support import FakeClock

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")


def shuffled(seed):
    def arrange(requests):
        rng = random.Random(seed)
        singles = single_spans(requests) * 2
        rng.shuffle(singles)
        cuts = sorted(rng.sample(range(len(singles)), len(singles) // 2))
        return [b"".join(singles[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    return arrange


ARRIVALS = {
    "as sent": list,
    "reversed": lambda requests: requests[::-1],
    "single spans": single_spans,
    "single spans reversed": lambda requests: single_spans(requests)[::-1],
    "twice": lambda requests: requests * 2,
    "in one request": lambda requests: [b"".join(requests)],
    "shuffled": shuffled(1),
    "shuffled again": shuffled(2),
}


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shared_db(request, tmp_path_factory):
    with ledger(request, tmp_path_factory.mktemp("captures"), FakeClock()) as database:
        yield database


@pytest.fixture
def db(shared_db):
    """Emptied after each test, since making its tables takes longer than the test does."""
    yield shared_db
    empty(shared_db)


def test_every_capture_is_here():
    assert len(CAPTURES) == 51


@pytest.mark.parametrize("arrival", ARRIVALS)
@pytest.mark.parametrize("folder", CAPTURES, ids=lambda folder: folder.name)
def test_a_capture_gives_its_true_totals(bench, folder, arrival):
    requests, expected = capture(folder)
    bench.send(*ARRIVALS[arrival](requests))

    calls, runs = bench.calls(), bench.runs()
    unknowable = {*expected["not_in_telemetry"], *expected["misreported"]}
    found = {name: sum(getattr(call, name) or 0 for call in calls) for name in _TOKENS}
    found |= {"llm_calls": len(calls), "tool_calls": sum(run.tool_calls for run in runs)}
    assert {name: total for name, total in found.items() if name not in unknowable} == {
        name: expected[name] for name in found if name not in unknowable
    }
    if "input_tokens" in expected["not_in_telemetry"]:
        assert all(call.input_tokens is None and call.nano_usd is None for call in calls)
    if "models" not in unknowable:
        assert {call.model.removeprefix("openai/") for call in calls} <= {
            *expected["models"],
            *expected["response_models"],
        }
        assert not any(call.unpriced for call in calls)
    if not unknowable & {"agents", "input_tokens", "output_tokens"}:
        agents = {}
        for call in (call for call in calls if call.agent):
            used = {"llm_calls": 1, "input_tokens": call.input_tokens, "output_tokens": call.output_tokens}
            agents.setdefault(call.agent, Counter()).update(used)
        assert agents == expected["agents"]

    # With no span above them, nothing shows that the calls of that one capture belong together.
    assert len(runs) == (len(calls) if folder.name == "openai-otel-v2-no-root" else expected["runs"])
    assert {run.state for run in runs} == {"completed"}
    tokens = found["input_tokens"] + found["output_tokens"]
    assert sum(bench.status(run.id).used.tokens for run in runs) == tokens == bench.counter("tokens")
    assert sum(run.steps for run in runs) == len(calls) == bench.counter("calls")
    assert sum(run.nano_usd for run in runs) == sum(call.nano_usd or 0 for call in calls) == bench.counter("nano_usd")
    assert bench.counter("runs") == len(runs)
