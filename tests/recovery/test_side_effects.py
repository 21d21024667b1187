"""Tools that the policy names as side effects: their spans are attempts."""

import json
import random
from collections import Counter

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from prometheus_client import CollectorRegistry

from killcord.budgets.policy.file import PolicyError, parse_policy
from killcord.collector.content import drop_content
from killcord.collector.dialects import batch, tools
from killcord.collector.ingest import Ingest
from killcord.recovery import records
from killcord.recovery.from_spans import side_effects
from killcord.storage.queues.spool import Spool
from tests import otlp
from tests.recovery.desk import attempt, lookup

ORDER = '{"order": "A-17", "cents": 900}'
TIMEOUT = "TimeoutError: no answer"
RUN = {"killcord.run.id": "r"}
COUNTERS = ("operations", "operation_attempts", "duplicate_side_effects", "possible_duplicates")
on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture
def desk(desk):
    desk.policy("side_effects: [refund, get_weather, weather]")
    return desk


def refund(arguments=ORDER, at=0, more=RUN, seconds=1, **where):
    return otlp.tool_use(arguments, more, start=at - 1000, end=at - 1000 + seconds, **where)


def counted(desk):
    """Operations, attempts, duplicates and possible duplicates, on which the counters and history must agree."""
    kept = desk.history(records.OPERATIONS)
    sums = [sum(getattr(each, name) for each in kept) for name in ("duplicates", "possible_duplicates")]
    in_history = (len(kept), len(desk.history(records.ATTEMPTS)), *sums)
    assert tuple(map(desk.counter, COUNTERS)) == in_history
    assert desk.rows("operations") == len(kept)
    return in_history


def read(request):
    return [span.effect for span in batch.read([request], otlp.NOW, frozenset({"refund"})).spans]


def test_a_timeout_is_unknown_and_a_blind_retry_is_a_possible_duplicate(desk):
    desk.spans(refund(error=TIMEOUT))
    assert desk.gauges().unknown_outcomes == {"shop": 1}
    desk.spans(refund(at=5))
    assert desk.gauges().unknown_outcomes == {}
    assert counted(desk) == (1, 2, 0, 1)
    assert desk.counter("recovery_ns") == 5 * 10**9


@on_sqlite
@pytest.mark.parametrize(
    ("story", "possible"),
    [
        ([attempt("unknown"), attempt("confirmed", "L1", at=5)], 1),
        ([attempt("unknown"), attempt("unknown", at=5)], 1),
        ([attempt("confirmed", "L1"), attempt("unknown", at=5)], 1),
        ([attempt("unknown"), attempt("rejected", at=5)], 0),
        ([attempt("unknown"), lookup("confirmed", "L1", at=3)], 0),
        ([attempt("unknown"), attempt("confirmed", "L1", at=5), lookup("absent", at=3)], 0),
        (
            [
                attempt("unknown", more={"idempotent": True}),
                attempt("confirmed", "L1", at=5, more={"idempotent": True}),
            ],
            0,
        ),
    ],
)
def test_an_operation_reported_by_spans_is_a_possible_duplicate_only_after_a_blind_retry(desk, story, possible):
    for span in story:
        desk.spans(span)
    assert counted(desk)[2:] == (0, possible)


def test_only_the_same_tool_and_arguments_in_the_same_run_are_a_duplicate(desk):
    desk.spans(refund(), refund('{"order": "A-18", "cents": 900}', 2), refund(at=4, more={"killcord.run.id": "other"}))
    desk.spans(refund(at=6, tool="weather"), refund(at=8, tool="search"), refund(at=10, tool="search"))
    assert counted(desk) == (4, 4, 0, 0)
    desk.spans(refund('{ "cents":900,\n"order":"A-17" }', 12))
    assert counted(desk) == (4, 5, 1, 0)
    for table in ("operations", "traces"):
        assert "A-17" not in repr(desk.db.read(lambda tx, table=table: tx.rows(f"SELECT state FROM {table}")))


@pytest.mark.parametrize(
    "written",
    [
        "{'cents': 900, 'order': 'A-17'}",
        f'{{"kwargs": {ORDER}}}',
        f'{{"args": [], "sanitize_inputs_outputs": false, "kwargs": {ORDER}}}',
        json.dumps({"input_str": ORDER, "tags": [], "metadata": {"langgraph_step": 4}}),
    ],
)
def test_arguments_are_the_same_however_an_instrumentation_writes_them(written):
    assert tools.arguments_digest(written) == tools.arguments_digest(ORDER) is not None


@on_sqlite
def test_calls_whose_arguments_are_not_all_there_are_never_duplicates(desk):
    hidden = [None, "{}", "__REDACTED__", "<redacted>", '{"card": "[Scrubbed due to card]"}', ORDER[:20], "word " * 40]
    desk.spans(*(refund(arguments, 2 * at) for at, arguments in enumerate(hidden * 2)))
    desk.send(drop_content(otlp.request(refund(at=50), refund(at=52))))
    assert counted(desk) == (16, 16, 0, 0)


@pytest.mark.parametrize(
    "text", ["To card ****4242.", "***Important***", "New total (removed the fee)", "<div hidden>", "[Hidden Valley]"]
)
def test_ordinary_text_hides_no_duplicate(text):
    assert tools.arguments_digest(json.dumps({"body": text})) is not None


@pytest.mark.parametrize(
    "text", ["***", "To [REDACTED_EMAIL]", "[Filtered]", "So... (900 chars truncated)", "[key removed]", "<omitted: 2>"]
)
def test_a_placeholder_is_no_argument(text):
    assert tools.arguments_digest(json.dumps({"body": text})) is None


def test_unknown_outcomes_are_measured_only_for_a_service_that_has_reported_an_operation(desk):
    assert desk.get("unknowns")["measured"] is False
    desk.spans(refund())
    filters = [{}, {"service": "shop"}, {"service": "sho"}]
    assert [desk.get("unknowns", **only)["measured"] for only in filters] == [True, True, False]


@on_sqlite
def test_a_sidecar_that_drops_content_still_tells_calls_apart(desk):
    desk.ingest = Ingest(desk.db, desk.ledger, Spool(), CollectorRegistry(), drop_content=True)
    desk.spans(refund(error="TimeoutError: order A-17"), refund(at=2), refund('{"order": "A-18"}', 4))
    assert counted(desk) == (2, 3, 0, 1)
    assert "A-17" not in repr(desk.history(records.ATTEMPTS))


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ("ReadTimeout: validation service timed out", "unknown"),
        ("KeyError: 'id'", "unknown"),
        ("Error code: 502", "unknown"),
        ("ValidationError: 1 error for RefundResponse", "unknown"),
        ("Error code: 429", "retryable"),
        ("ValidationError: cents is missing", "rejected"),
        ("HTTP 403", "rejected"),
        ("ConnectError: All connection attempts failed", "retryable"),
        ('Denied\nTraceback:\n  File "timeout.py", line 1, in run\n    response = send()\nDenied', "rejected"),
        ('KeyError\nTraceback:\n  File "validation.py", line 1, in run\n    rate_limit()\nKeyError', "unknown"),
        ('Denied\nTraceback:\n  File "a.py", line 1, in run\nTimeoutError\nDuring handling of it', "unknown"),
        ("Error: no id\n    at validation (/app/tool.js:3:1)", "unknown"),
    ],
)
def test_only_a_clear_refusal_shows_that_nothing_happened(error, outcome):
    in_event = refund()
    in_event.events.append(Span.Event(name="exception", attributes=otlp.pairs({"exception.message": error})))
    assert [use.outcome for use in read(otlp.request(refund(error=error), in_event))] == [outcome, outcome]


def test_nothing_more_is_read_of_a_tool_that_is_not_named_or_reports_its_own_operation():
    own = refund(more={"killcord.operation.id": "op"})
    assert read(otlp.request(refund(tool="search"), own)) == [None, None]


def weather_calls(folder):
    spans = batch.read(otlp.capture(folder)[0], otlp.NOW).spans
    return sum(span.name in ("get_weather", "weather") for span in spans if span.kind.name == "TOOL")


@on_sqlite
@pytest.mark.parametrize("folder", list(filter(weather_calls, otlp.CAPTURES)), ids=lambda folder: folder.name)
def test_each_captured_call_is_one_attempt_even_if_a_second_instrumentation_sees_it(desk, folder):
    requests, made = otlp.capture(folder)[0], weather_calls(folder)
    desk.send(*requests)
    assert counted(desk)[1:] == (made, 0, 0)
    again = otlp.ExportTraceServiceRequest.FromString(b"".join(requests))
    for scope in (scope for resource in again.resource_spans for scope in resource.scope_spans):
        scope.scope.name += ".second"
        for span in scope.spans:
            span.span_id = span.span_id[::-1]
    desk.send(again.SerializeToString())
    assert counted(desk)[1:] == (made, 0, 0)


@pytest.mark.parametrize(
    "name", ["crewai-openinference", "llamaindex-openinference", "openlit-langgraph", "pydantic-ai-single"]
)
def test_dialects_agree_on_the_arguments_of_a_captured_call(name):
    requests, _ = otlp.capture(otlp.CAPTURES[0].parent / name)
    spans = batch.read(requests, otlp.NOW, frozenset({"get_weather"})).spans
    assert {span.effect.arguments for span in spans if span.effect} == {tools.arguments_digest('{"city":"Paris"}')}


def test_a_span_around_retries_is_no_further_attempt(desk):
    outer = refund(seconds=10)
    desk.spans(refund(at=1, parent=outer, error=TIMEOUT), refund(at=5, parent=outer))
    desk.spans(outer)
    assert counted(desk) == (1, 2, 0, 1)


def test_a_late_ancestor_moves_an_operation_with_its_id_and_a_persons_decision(desk, monkeypatch):
    monkeypatch.setattr(side_effects, "RECENT", 2)
    root = otlp.agent("clerk", RUN)
    desk.spans(refund(None, more=(), parent=root, error=TIMEOUT))
    (unknown,) = desk.events("operation.unknown")
    desk.post("operations/settle", id=unknown["id"], not_done=True, attempts=1)
    for at in (2, 4, 6):
        desk.spans(refund(f'{{"order": {at}}}', at, more=(), parent=root))
    desk.spans(root)
    moved = desk.get("operations", id=unknown["id"])
    assert (moved["run_id"], moved["agent"], moved["state"]) == ("r", "clerk", "not_done")
    assert counted(desk) == (4, 4, 0, 0)
    desk.spans(*(refund(f'{{"order": {at}}}', 10 + at) for at in (2, 4, 6)))
    assert counted(desk) == (4, 7, 3, 0)
    assert len(desk.events("operation.unknown")) == 1


def test_a_duplicate_that_two_instrumentations_write_differently_is_one_event(desk):
    for scope, arguments in (("b", ORDER), ("a", "A-17")):
        for at in (0, 5):
            desk.send(otlp.request(refund(arguments, at), scope=scope))
    assert counted(desk) == (1, 2, 1, 0)
    assert len(desk.events("operation.duplicated")) == 1


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (*range(1, 10), 98, 120))])
def test_any_order_resending_and_second_instrumentation_give_what_truly_happened(desk, seed):
    chance, requests, truth, across_traces = random.Random(seed), [], Counter(), seed % 2
    for run in "rs":
        roots = [otlp.agent("clerk", {"killcord.run.id": run}) for _ in range(2)]
        requests += map(otlp.request, roots)
        second = chance.choice([lambda order: None, str, lambda order: f"{{'order': {order}}}"])
        for at in range(0, 40, 4):
            order, error = chance.randrange(4), chance.choice([None, None, TIMEOUT, "HTTP 403"])
            truth[run, order, error] += 1
            root = chance.choice(roots)
            first = refund(f'{{"order": {order}}}', at, (), 2, parent=root, error=error)
            requests.append(otlp.request(first, scope="one"))
            if chance.random() < 0.7:
                parent = chance.choice(roots if across_traces else [first, root])
                twin = refund(second(order), at + 0.5, (), 1, parent=parent, error=error)
                requests.append(otlp.request(twin, scope="two"))
    requests += chance.sample(requests, 10)
    chance.shuffle(requests)
    desk.send(*(b"".join(requests[start : start + 2]) for start in range(0, len(requests), 2)))

    ends = [(truth[*subject, None], truth[*subject, TIMEOUT]) for subject in {key[:2] for key in truth}]
    duplicates = sum(max(done - 1, 0) for done, _ in ends)
    possible = sum(max(done + lost - 1, 0) for done, lost in ends) - duplicates
    assert counted(desk) == (len(ends), 20, duplicates, possible)
    assert desk.rows("run_operations") == len(ends)
    # Until its root comes a trace is a run, so a duplicate that two traces show can be announced for each.
    assert bool(duplicates) <= len(desk.events("operation.duplicated")) <= duplicates * (2 if across_traces else 1)
    assert sum(desk.gauges().unknown_outcomes.values()) == sum(lost > 0 and not done for done, lost in ends)


@on_sqlite
def test_an_operation_past_its_limit_takes_no_more_spans(desk, monkeypatch):
    monkeypatch.setattr(side_effects, "MAX_ENTRIES", 3)
    for at in range(0, 10, 2):
        desk.spans(refund(at=at))
    assert (counted(desk), desk.counter("dropped_reports")) == ((1, 3, 2, 0), 2)


def test_operations_that_turn_out_to_be_one_keep_a_persons_decision(desk):
    roots = [otlp.agent("clerk", RUN) for _ in range(2)]
    desk.spans(*(refund(at=5 * n, more=(), parent=root, error=TIMEOUT) for n, root in enumerate(roots)))
    for unknown in desk.events("operation.unknown"):
        desk.post("operations/settle", id=unknown["id"], not_done=True, attempts=1)
    desk.spans(*roots)
    assert counted(desk) == (1, 2, 0, 0)
    assert [each["state"] for each in desk.get("progress", run_id="r")["operations"]] == ["not_done"]


def test_an_operation_span_with_no_parent_is_not_a_run(desk):
    desk.spans(attempt("confirmed", "L1"), otlp.agent("clerk"))
    desk.sweep()
    assert (len(desk.runs()), desk.counter("runs"), desk.counter("operations")) == (1, 1, 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("side_effects: refund", "policy:2:15: side_effects must be a list"),
        ("side_effects:\n  - refund\n  - send_*", "policy:4:5: side_effects has 'send_"),
        ("side_effects:\n  - name: refund", "policy:3:5: a tool in side_effects must be a single value"),
        ("side_effect: [refund]", "policy:2:1: .* Did you mean 'side_effects'"),
    ],
)
def test_a_mistake_in_the_list_names_its_line(text, expected):
    with pytest.raises(PolicyError, match=expected):
        parse_policy(f"budgets: []\n{text}")
