"""Deliveries of runs that are known only from spans. Times are seconds, and a delivery takes five."""

import json
import random

import pytest

from killcord.recovery.records import DEAD_LETTERS
from killcord.storage.cleanup import expiry
from tests import otlp
from tests.collector.engine_spans import activity, graph, named, raising, sending, task, workflow_end
from tests.collector.jobs import fall_quiet, jobs, totals
from tests.collector.test_captures import shuffled
from tests.fixtures import empty
from tests.otlp import agent, chat, run_id, span
from tests.recovery.desk import Desk, attempt

DAY = 86_400
NO_ADDRESS = "ValueError: no address"
on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture
def desk(db):
    return Desk(db)


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "reversed"])
def test_a_run_that_fails_on_one_version_and_completes_on_another_counts_under_each(desk, order):
    for version, spans in [("1.1", named("r", 0, NO_ADDRESS, 2)), ("1.2", named("r", 60, calls=3))][::order]:
        desk.spans(*spans, version=version)

    job = jobs(desk)["r"]
    assert (job.state, job.version, job.calls, job.recoveries) == ("completed", "1.2", "..RR.", [60])
    assert job.deliveries == [("1.1", "failed", "failed"), ("1.2", "completed", "completed")]
    assert job.letters == [("1.1", NO_ADDRESS, None, False, True)]
    assert desk.counter("runs", "shop", "1.1", "failed") == desk.counter("runs", "shop", "1.2", "completed") == 1
    assert desk.counter("runs") == 2
    assert desk.counter("retry_nano_usd") == desk.counter("version_nano_usd", "shop", "1.1") > 0


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "reversed"])
def test_the_version_that_fails_last_is_blamed_though_another_began_later(desk, order):
    slow = [top := span({"killcord.run.id": "r"}, start=0, end=100, error=NO_ADDRESS), chat(parent=top)]
    for version, spans in [("1.2", named("r", 60)), ("1.1", slow)][::order]:
        desk.spans(*spans, version=version)

    job = jobs(desk)["r"]
    assert (job.state, job.version) == ("failed", "1.1")
    assert job.letters == [("1.1", NO_ADDRESS, None, True, True)]


@pytest.mark.parametrize("deliver", ["named", "task", "graph"])
def test_a_delivery_a_day_later_still_finds_its_run_and_what_it_repeats(desk, deliver, monkeypatch):
    monkeypatch.setattr(expiry, "ROOM", 0)
    first, second = {
        "named": (named("r", 0, NO_ADDRESS), named("r", DAY, calls=2)),
        "task": (tried := task("r", 0, "FAILURE"), task("r", DAY, calls=2, parent=tried[0])),
        "graph": (graph("t", 0, "a", "failed"), graph("t", DAY, "a", given="null", calls=2)),
    }[deliver]
    desk.spans(*first)
    desk.db.clock.advance(DAY)
    desk.expire()
    assert not desk.rows("traces")
    desk.spans(*second)
    desk.spans(*first)

    (job,) = jobs(desk).values()
    assert (job.endings, job.calls, job.recoveries) == ("failed completed", ".R.", [DAY])
    assert [letter[-2:] for letter in job.letters] == [(False, False)]


def test_a_retry_is_not_dead_until_nobody_has_taken_it_up_for_a_day(desk):
    reason = "Retry in 5s: ConnectionError('refused by redis://app:hunter2hunter2@cache')"
    desk.spans(*(spans := task("t", 0, "RETRY", more={"celery.retry.reason": reason})))
    fall_quiet(desk)
    assert (jobs(desk)["t"].state, desk.letters(), desk.counter("runs")) == ("will_retry", [], 0)

    desk.db.clock.advance(DAY)
    desk.sweep()
    desk.spans(*spans)
    assert jobs(desk)["t"].state == "failed"
    assert [letter["error"] for letter in desk.letters()] == ["ConnectionError: refused by redis://[key removed]@cache"]


def test_new_input_on_a_thread_is_a_new_job_and_the_same_thread_of_another_service_is_another(desk):
    desk.spans(*graph("t", 0, "a", "failed"), *graph("t", 10, "b", "paused"))
    desk.send(otlp.request(*graph("t", 20, "c", given="null"), resource={"service.name": "other"}))
    assert sorted(job.state for job in jobs(desk).values()) == ["completed", "failed", "paused"]
    assert len(desk.letters()) == 1


@pytest.mark.parametrize(("given", "task_id"), [("__REDACTED__", "a"), ("null", "edited")])
def test_either_its_input_or_its_task_shows_a_resumption(desk, given, task_id):
    """The job calls no model until it is resumed."""
    desk.spans(*(first := graph("t", 0, "a", "paused", calls=0)))
    desk.spans(*graph("t", 10, task_id, given=given))
    assert {key: job.endings for key, job in jobs(desk).items()} == {run_id(first[0]): "paused completed"}


def test_an_interrupt_pauses_the_request_around_it_unless_that_resumes_the_graph_itself(desk):
    waits, goes_on = span({"killcord.run.id": "waits"}, end=20), span({"killcord.run.id": "goes on"}, end=20)
    desk.spans(waits, *graph("1", 0, "a", "paused", parent=waits))
    desk.spans(goes_on, *graph("2", 0, "b", "paused", parent=goes_on), *graph("2", 10, "b", parent=goes_on))
    assert {key: job.state for key, job in jobs(desk).items()} == {"waits": "paused", "goes on": "completed"}


def test_a_delivery_whose_parent_is_in_a_silent_process_ends_after_a_quiet_minute(desk):
    spans = graph("t", 0, "a", "paused", parent=span())
    spans[0].kind = 2
    desk.spans(*spans)
    assert [job.state for job in jobs(desk).values()] == ["running"]
    desk.db.clock.advance(61)
    desk.sweep()
    assert [(job.state, job.endings) for job in jobs(desk).values()] == [("paused", "paused")]


def test_a_task_in_flight_never_makes_its_senders_trace_a_finished_run(desk):
    sent = sending("t", parent=(root := span()))
    top, call = task("t", 0, parent=sent)
    desk.spans(root, sent)
    desk.spans(call)
    assert desk.counter("runs") == 0
    desk.spans(top)
    assert list(jobs(desk)) == ["t"]


def test_a_task_takes_its_senders_tags_and_draws_on_their_budgets(desk):
    desk.budget("per: tenant, window: day, limits: {steps: 2}")
    sender = agent("front", {"killcord.tag.tenant": "acme"})
    sent = sending("t", parent=sender)
    desk.spans(sender, sent, chat(parent=sender))
    desk.spans(*task("t", 0, calls=2, parent=sent))
    assert {run.id: (run.state, run.tags) for run in desk.runs()} == {
        run_id(sender): ("completed", {"tenant": "acme"}),
        "t": ("killed", {"tenant": "acme"}),
    }


def test_a_long_workflow_counts_each_activity_once(desk):
    root = span()
    for number in range(40):
        desk.spans(*activity("w", number, 10 * number, calls=number % 2, parent=root))
    assert jobs(desk)["w"].state == "paused"
    desk.spans(*workflow_end("w", 400, parent=root))
    assert (desk.counter("deliveries"), desk.counter("runs"), len(jobs(desk)["w"].deliveries)) == (41, 1, 41)


def test_an_activity_that_is_reported_after_its_workflow_failed_raises_no_second_alarm(desk):
    root = span()
    desk.spans(*activity("w", 1, 0, parent=root), *workflow_end("w", 20, NO_ADDRESS, parent=root))
    desk.spans(*activity("w", 2, 10, NO_ADDRESS, parent=root))
    assert (len(desk.events("dead_letter.created")), desk.events("dead_letter.resolved")) == (1, [])


@pytest.mark.parametrize("own_id", ["t", "mine"])
def test_a_task_around_a_guarded_run_adds_no_run_delivery_or_dead_letter(desk, own_id):
    desk.open(own_id)
    desk.call(own_id)
    desk.end(own_id, error=NO_ADDRESS)
    (top,) = task("t", 0, "FAILURE", calls=0)
    desk.spans(top, span({"killcord.run.id": own_id}, parent=top, error=NO_ADDRESS))
    assert {key: (job.endings, len(job.letters)) for key, job in jobs(desk).items()} == {own_id: ("failed", 1)}


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "reversed"])
def test_an_agents_span_in_a_guarded_workflows_own_code_makes_no_second_run(desk, order):
    desk.open("w/x")
    desk.end("w/x", error=NO_ADDRESS)
    (end,) = workflow_end("w", 9, NO_ADDRESS)
    (tried,) = activity("w", 1, 0, calls=0, parent=(planner := agent("planner", parent=end)))
    for one in [end, planner, tried, span({"killcord.run.id": "w/x"}, parent=tried)][::order]:
        desk.spans(one)
    assert {key: (job.endings, len(job.letters)) for key, job in jobs(desk).items()} == {"w/x": ("failed", 1)}


def test_a_lone_call_that_names_its_run_is_no_delivery(desk):
    desk.spans(chat(more={"killcord.run.id": "r"}, error="Overloaded"))
    desk.spans(chat(more={"killcord.run.id": "r"}, start=5, end=6))
    assert (jobs(desk)["r"].endings, jobs(desk)["r"].recoveries) == ("completed", [])


def test_a_run_id_on_the_workers_resource_keeps_its_tasks_together(desk):
    desk.send(otlp.request(*task("a", 0), *task("b", 10), resource={"killcord.run.id": "whole"}))
    assert list(jobs(desk)) == ["whole"]


def test_an_operations_span_beside_a_graph_is_no_run(desk):
    desk.spans(*graph("t", 0, "a"), attempt("confirmed", "L1"))
    assert len(jobs(desk)) == 1


def test_the_nodes_of_a_prebuilt_agent_are_not_agents(desk):
    spans = graph("t", 0, "a", node="model")
    spans[1].attributes[0].value.string_value = json.dumps(
        {"ls_integration": "langchain_create_agent", "langgraph_checkpoint_ns": "model:a"}
    )
    desk.spans(*spans)
    assert [job.agents for job in jobs(desk).values()] == [set()]


def test_an_agents_name_loses_stray_white_space(desk):
    desk.spans(top := agent(" Senior  Researcher\n"), chat(parent=top))
    assert [call.agent for call in desk.calls()] == ["Senior Researcher"]


@on_sqlite
@pytest.mark.parametrize(
    "odd",
    [
        {"metadata": "{"},
        {"metadata": "[" * 5000},
        {"metadata": '{"thread_id": [1], "langgraph_checkpoint_ns": 2}'},
        {"metadata": '{"thread_id": "\\u0000", "langgraph_checkpoint_ns": "\\u0000:\\u0000|"}'},
        {"metadata": '{"thread_id": "\\ud800", "ls_integration": "langgraph"}'},
        {"celery.action": "run"},
        {"celery.action": "run", "messaging.message.id": "x" * 5000, "celery.state": 7},
        {"temporalWorkflowID": 7, "temporalRunID": True},
    ],
    ids=range(8),
)
def test_an_engines_attributes_that_make_no_sense_lose_no_call(desk, odd):
    top = raising(span(odd, name="CompleteWorkflow"), "temporalio.exceptions.ActivityError", "")
    desk.spans(top, chat(more=odd if "metadata" in odd else (), parent=top))
    assert [job.calls for job in jobs(desk).values()] == ["."]


def _random_job(rng, job):
    """Its deliveries, each as a version and spans, and the state that they leave it in."""
    kind, root, times = rng.choice(["named", "task", "workflow", "graph"]), span(), range(0, 10 * rng.randint(1, 4), 10)
    made, state, parent = [[root]], None, root
    for at in times:
        calls, good = rng.randint(1, 3), rng.random() < 0.4
        if kind == "named":
            spans, state = named(job, at, None if good else f"Error: {at}", calls), "completed" if good else "failed"
        elif kind == "task":
            celery, state = (
                ("SUCCESS", "completed") if good else rng.choice([("RETRY", "will_retry"), ("FAILURE", "failed")])
            )
            sent = sending(job, parent=parent)
            spans = [sent, *task(job, at, celery, calls, parent=rng.choice([sent, None]))]
            # A graph inside the task, with no checkpoints
            spans += graph(None, at, at, parent=spans[1]) if rng.random() < 0.3 else []
            parent = spans[1]
        elif kind == "workflow":
            spans = activity(job, at // 20, at, None if good else NO_ADDRESS, calls, parent=root)
            if at == times[-1]:
                spans += workflow_end(job, at + 6, None if good else NO_ADDRESS, parent=root)
            state = "completed" if good else "failed"
        else:
            ending = "completed" if good else rng.choice(["failed", "paused", "lost"])
            spans = graph(job, at, "a", ending, given="null" if at else "an order", calls=calls)
            state = "abandoned" if ending == "lost" else ending
        made.append(spans)
    return [otlp.request(*spans, resource={"service.version": rng.choice("12")}) for spans in made], state


@on_sqlite
@pytest.mark.parametrize("seed", range(3))
def test_any_order_batching_and_resending_of_random_jobs_gives_the_same_result(desk, seed):
    rng = random.Random(seed)
    made = [_random_job(rng, f"job-{number}") for number in range(8)]
    requests = [request for its, _ in made for request in its]

    def result(arrival):
        empty(desk.db)
        desk.db.clock.now = otlp.NOW
        (fresh := Desk(desk.db)).send(*arrival)
        fall_quiet(fresh)
        return jobs(fresh), totals(fresh), sorted(letter.fingerprint for letter in fresh.history(DEAD_LETTERS))

    wanted = result(requests)
    assert sorted(job.state for job in wanted[0].values()) == sorted(state for _, state in made)
    for arrival in ([b"".join(requests)], otlp.single_spans(requests)[::-1], shuffled(seed)(requests)):
        assert result(arrival) == wanted
