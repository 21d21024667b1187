import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import httpx
import openai
import pytest
from pydantic import AfterValidator, BaseModel, TypeAdapter

import killcord
from killcord.durable import Gap, StageFailed, _failures, attempt
from killcord.testing import Reply

pytestmark = pytest.mark.usefixtures("sidecar")
GOOD = '{"covered": true, "months": 3}'


class Verdict(BaseModel):
    covered: bool
    months: int


@pytest.fixture
def warranty(provider):
    """Makes a stage that asks the provider, with any feedback and, when it escalates, a stronger model."""
    with openai.OpenAI(max_retries=0) as client:

        def ask(order):
            now = attempt()
            messages = [{"role": "user", "content": text} for text in (order, now.feedback) if text]
            reply = client.chat.completions.create(model="gpt-4o" if now.escalate else "gpt-4o-mini", messages=messages)
            return reply.choices[0].message.content

        yield lambda **options: killcord.stage("warranty", schema=Verdict, agent="docs", backoff=0.01, **options)(ask)


def prompts(provider):
    return [[message["content"] for message in request.body["messages"]] for request in provider.requests]


def test_a_resumed_run_gets_the_checkpoint_and_pays_for_no_call(warranty, provider, key):
    provider.script = [Reply(GOOD), Reply('{"covered": false, "months": 0}')]
    for _ in range(2):
        with killcord.run("job", id=key):
            assert warranty()("order") == Verdict(covered=True, months=3)
    assert len(provider.requests) == 1


def test_a_validation_failure_is_fed_back_and_the_last_attempt_escalates(warranty, provider, sidecar, key):
    provider.script = [Reply('{"covered": true}'), Reply('{"covered": true, "months": -1}'), Reply(GOOD)]
    judged = []
    with killcord.run("job", id=key):
        warranty(check=lambda verdict: verdict.months >= 0 or "months is negative", judge=judged.append)("order")
    assert prompts(provider) == [["order"], ["order", "months: Field required"], ["order", "months is negative"]]
    assert [request.model for request in provider.requests] == ["gpt-4o-mini", "gpt-4o-mini", "gpt-4o"]
    assert (len(judged), sidecar.status(key).used.retries) == (1, 2)


def test_a_mechanical_failure_retries_the_same_input_and_is_charged_once(warranty, provider, sidecar, key):
    provider.script = [Reply(status=429), Reply(status=503), Reply(GOOD)]
    with killcord.run("job", id=key):
        warranty()("order")
    assert [request.body for request in provider.requests] == [provider.requests[0].body] * 3
    assert sidecar.status(key).used.retries == 2


@pytest.mark.parametrize("status", [400, 401, 403])
def test_invalid_arguments_and_denied_permission_neither_retry_nor_degrade(warranty, provider, status):
    provider.script = Reply(status=status)
    with pytest.raises(StageFailed) as raised, killcord.run("job"):
        warranty(degrade="gap")("order")
    assert (raised.value.reason, raised.value.__cause__.status_code) == ("not_retryable", status)
    assert len(provider.requests) == 1


def test_a_dead_letter_has_the_input_each_output_and_the_producing_agent(warranty, provider, key, progress):
    provider.script = [Reply("Sure!"), Reply(GOOD)]
    earlier = killcord.stage("earlier")(lambda: 1)
    with pytest.raises(StageFailed), killcord.run("job", id=key), killcord.agent("coordinator"):
        earlier()
        warranty(attempts=2, judge=lambda verdict: "Not grounded")("order")
    (letter,) = progress()["dead_letters"]
    assert (letter["reason"], letter["agent"], letter["input"]) == ("validation_failed", "docs", {"order": "order"})
    assert [(each["gate"], each["output"]) for each in letter["attempts"]] == [("schema", "Sure!"), ("judge", GOOD)]
    assert [stage["state"] for stage in progress()["stages"]] == ["done", "failed"]
    with killcord.run("job", id=key):
        warranty()("order")
    assert progress()["dead_letters"][0]["resolved_by"] == "killcord"


def test_the_end_of_the_retry_budget_is_a_kill_whose_dead_letter_has_the_attempts(warranty, provider, key, progress):
    with pytest.raises(killcord.BudgetExceeded) as raised, killcord.run("job", id=key, retries=1):
        warranty(attempts=5)("order")
    (letter,) = progress()["dead_letters"]
    assert raised.value.reason == letter["reason"] == "retry_budget_exceeded"
    assert (letter["stage"], len(letter["attempts"]), len(provider.requests)) == ("warranty", 2, 2)


def test_a_kill_in_mid_stage_is_not_retried(warranty, provider, key, progress):
    with pytest.raises(killcord.BudgetExceeded), killcord.run("job", id=key, steps=1):
        warranty(degrade="gap")("order")
    (letter,) = progress()["dead_letters"]
    assert (letter["input"], letter["attempts"][0]["output"]) == ({"order": "order"}, "Done.")


@pytest.mark.parametrize("budget", [{}, {"retries": 0}])
@pytest.mark.parametrize("degrade", ["gap", lambda order: {"covered": False, "months": 0}])
def test_a_stage_may_degrade_and_a_restart_does_not_decide_again(warranty, provider, key, progress, budget, degrade):
    results = []
    for _ in range(2):
        with killcord.run("job", id=key, **budget):
            results.append(warranty(degrade=degrade)("order"))
        provider.script = Reply(GOOD)
    assert results[0] == results[1]
    assert isinstance(results[0], Gap if degrade == "gap" else Verdict)
    assert (progress()["degraded"], progress()["dead_letters"]) == (True, [])


def test_a_stage_degrades_when_its_agents_own_budget_runs_out(provider, key):
    @killcord.stage(degrade="gap")
    @killcord.agent("writer", steps=0)
    def draft():
        with killcord.call("gpt-4o", usd=0.01):
            return "text"

    with killcord.run("job", id=key):
        assert "writer" in draft().reason


def test_the_last_good_result_is_only_for_the_same_input_and_tenant(warranty, provider, key):
    provider.script = [Reply(GOOD), Reply(status=503)]
    stage = warranty(degrade="last_good", attempts=1)
    for _ in range(2):
        with killcord.run("job", tags={"tenant": "a"}):
            assert stage(key).months == 3
    for tenant, order in (("b", key), ("a", "another order")):
        with pytest.raises(StageFailed), killcord.run("job", tags={"tenant": tenant}):
            stage(order)


def test_racing_workers_get_the_same_result(key):
    together, numbers = threading.Barrier(4, timeout=30), itertools.count()

    @killcord.stage()
    def choose() -> int:
        together.wait()
        return next(numbers)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: killcord.run("job", id=key)(choose)(), range(4)))) == 1


def test_another_input_needs_a_key():
    plain, keyed = killcord.stage("plain")(lambda n: n * 2), killcord.stage("keyed", key=str)(lambda n: n * 2)
    with killcord.run("job"):
        assert [keyed(1), keyed(2), plain(1)] == [2, 4, 2]
        with pytest.raises(killcord.Conflict, match="`key`"):
            plain(2)


def test_replanning_makes_one_new_version_and_stale_writes_conflict(key, progress):
    numbers = itertools.count(1)
    plan = killcord.stage("plan")(lambda avoid=None: next(numbers))
    act = killcord.stage("act")(lambda chosen: f"did {chosen}")

    @killcord.run("job", id=key)
    def replanner():
        return plan(), act(plan.replan("out of stock", avoid="A"))

    with ThreadPoolExecutor(1) as pool:
        go = threading.Event()
        other = pool.submit(lambda: go.wait(30) and replanner())
        with killcord.run("job", id=key):
            assert act(plan()) == "did 1"
            go.set()
            assert other.result() == (1, "did 2")
            for write in (lambda: act(1), lambda: killcord.operation("ship", key=key, perform=pytest.fail)):
                with pytest.raises(killcord.Conflict, match="version 1 of the plan"):
                    write()
    assert replanner() == (2, "did 2")
    assert sorted((stage["name"], stage["plan"], stage["state"]) for stage in progress()["stages"]) == [
        ("act", 1, "superseded"),
        ("act", 2, "done"),
        ("plan", 1, "superseded"),
        ("plan", 2, "done"),
    ]


def test_async_stages_run_side_by_side_each_with_its_own_attempt(key):
    @killcord.stage(key=str, check=lambda result: result == attempt().input["n"] * 10, backoff=0)
    async def tenfold(n: int) -> int:
        await asyncio.sleep(0.01)
        return n * 10 if attempt().number == n else 0

    async def job():
        async with killcord.run("job", id=key):
            return await asyncio.gather(*map(tenfold, (1, 2, 3)))

    assert asyncio.run(job()) == [10, 20, 30]


@pytest.mark.slow
def test_a_stage_is_a_node_of_a_langgraph_graph(key):
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        n: int

    calls = []

    @killcord.stage()
    async def double(state: State) -> dict[str, int]:
        calls.append(state)
        return {"n": state["n"] * 2}

    graph = StateGraph(State).add_node(double).add_edge(START, "double").compile()

    @killcord.run("job", id=key)
    async def job():
        return await graph.ainvoke({"n": 2})

    assert [asyncio.run(job()), asyncio.run(job()), calls] == [{"n": 4}, {"n": 4}, [{"n": 2}]]


def test_values_are_json_and_never_pickles():
    takes, gives = (
        killcord.stage("takes", omit=["client"])(lambda n, client=None: n),
        killcord.stage("gives")(lambda: object()),
    )
    with killcord.run("job"):
        with pytest.raises(TypeError, match="`omit`"):
            takes(object())
        with pytest.raises(ValueError, match="limit is 1,000,000"):
            takes("x" * 1_000_000)
        assert takes("nul \0 and 雪", client=object()) == "nul \0 and 雪"
        with pytest.raises(StageFailed, match="JSON"):
            gives()


def test_a_retry_after_header_is_respected_and_backoff_is_jittered():
    request = httpx.Request("GET", "http://127.0.0.1/")
    error = httpx.HTTPStatusError("", request=request, response=httpx.Response(429, headers={"Retry-After": "7"}))
    assert (_failures.is_mechanical(error), _failures.pause(0.5, 1, error)) == (True, 7)
    pauses = {_failures.pause(0.5, 3) for _ in range(20)}
    assert len(pauses) > 1
    assert all(1 <= pause <= 2 for pause in pauses)


@pytest.mark.parametrize(
    "message",
    ["for url 'https://h/v1?alt=sse&key=s3cr3tvalue'", "Incorrect key: sk-proj-s3cr3tvalue.", "https://me:s3cr3t@h/"],
)
def test_a_key_in_an_error_is_not_recorded(message, key, progress):
    @killcord.stage()
    def leak():
        raise PermissionError(message)

    with pytest.raises(StageFailed), killcord.run("job", id=key):
        leak()
    assert "[key removed]" in progress()["dead_letters"][0]["error"]
    assert "s3cr3t" not in str(progress())


def refuse(_):
    raise ValueError("refused by https://h/?password=s3cr3t")


@pytest.mark.parametrize(
    "options",
    [
        {"check": refuse},
        {"judge": lambda _: "refused by https://h/?password=s3cr3t"},
        {"schema": Annotated[str, AfterValidator(refuse)]},
    ],
)
def test_a_gates_message_is_redacted_wherever_it_is_kept_but_is_whole_as_feedback(options, key, progress):
    feedback = []

    def ask():
        feedback.append(attempt().feedback)
        return "text"

    with killcord.run("job", id=key):
        gap = killcord.stage("optional", degrade="gap", attempts=2, **options)(ask)()
        with pytest.raises(StageFailed) as raised:
            killcord.stage("needed", attempts=1, **options)(ask)()
        kept = [gap.reason, str(raised.value), str(raised.value.__cause__), str(progress())]
    assert [("password=[key removed]" in text, "s3cr3t" in text) for text in kept] == [(True, False)] * 4
    assert feedback[1].endswith("password=s3cr3t")


def test_a_validation_error_in_a_stage_or_an_operation_is_redacted(key, progress):
    def parse(*_):
        TypeAdapter(Annotated[str, AfterValidator(refuse)]).validate_python("text")

    with killcord.run("job", id=key):
        with pytest.raises(StageFailed):
            killcord.stage(attempts=1)(parse)()
        with pytest.raises(killcord.OutcomeUnknown):
            killcord.operation("send", key=key, perform=parse)
    shown = progress()
    for error in (shown["stages"][0]["error"], shown["operations"][0]["history"][0]["error"]):
        assert error.endswith("password=[key removed]")
