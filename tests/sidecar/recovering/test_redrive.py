import asyncio
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import run
from unittest.mock import Mock

import openai
import pytest

import killcord
from killcord._runs import tracing
from killcord.durable import verify
from killcord.sidecar.cli.recovering.redriver import Redriver
from tests.sidecar.commands.stores import killcord as command


@pytest.fixture
def dead(sidecar, key):
    """Makes dead runs of a pattern that no other test has, and returns the options that choose them."""

    def make(count=1, job=lambda: None, **options):
        for number in range(count):
            with suppress(Exception), killcord.run("job", id=f"{key}/{number}", input={"n": number}, **options):
                job()
                raise ValueError("".join(chr(ord("g") + int(digit, 16)) for digit in key))
        letters = command("dead-letters", "list", "--run", f"{key}/0", "--format", "json").json
        return ["--fingerprint", letters[0]["fingerprint"]] if count > 1 else ["--run", f"{key}/0"]

    return make


@pytest.fixture
def letters(operator, key):
    return lambda number=0: operator.get("/v1/progress", run_id=f"{key}/{number}")["dead_letters"]


def outcomes(*arguments):
    done = command("redrive", "--format", "json", "--rate", 1000, *arguments)
    assert done.out, done.err
    return [each["outcome"] for each in json.loads(done.out)]


def ask():
    with openai.OpenAI(max_retries=0) as client:
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": str(time.time())}])


def with_its_id(job, run_id):
    with killcord.run("job", id=run_id):
        ask()


@killcord.run("job")
def with_no_id(job):
    ask()


def with_another_id(job, run_id):
    with killcord.run("job", id=f"new/{run_id}"):
        ask()


def with_no_run(job):
    ask()


def in_a_pool(job):
    with ThreadPoolExecutor() as pool:
        pool.submit(ask).result()


async def asynchronously(job):
    await asyncio.to_thread(ask)


async def asynchronously_in_a_run(job):
    async with killcord.run("job"):
        await asyncio.to_thread(ask)


def with_a_call_afterwards(job):
    with_no_id(job)
    ask()
    with_no_id(job)


@pytest.mark.parametrize(
    "function",
    [
        *(with_its_id, with_no_id, with_another_id, with_no_run, in_a_pool),
        *(asynchronously, asynchronously_in_a_run, with_a_call_afterwards),
    ],
)
def test_a_function_that_does_the_job_resumes_its_run(function, dead, app, provider, sidecar, letters, key):
    chosen, app.job = dead(2, tags={"tenant": "acme"}), function
    assert outcomes("app:job", *chosen, "--by", "ann") == ["closed"] * 2
    status, (letter,) = sidecar.status(f"{key}/0"), letters()
    assert (status.state, status.used.steps) == ("completed", 1)
    assert (letter["resolved_by"], letter["redriven_by"]) == ("killcord", "ann")
    assert outcomes("app:job", *chosen) == []


def test_a_job_that_is_put_on_a_queue_goes_once_and_closes_when_its_run_completes(dead, app, sidecar, letters, key):
    chosen, queue = dead(3), []

    def put_back(job, run_id):
        run(["true"], check=True)
        queue.append((run_id, job))

    app.put_back = put_back
    assert (outcomes("app:put_back", *chosen, "--dry-run"), queue) == (["ready"] * 3, [])
    assert outcomes("app:put_back", *chosen, "--limit", 1) == ["handed_over"]
    assert outcomes("app:put_back", *chosen) == ["already", "handed_over", "handed_over"]
    assert outcomes("app:put_back", *chosen, "--again", "1h") == ["already"] * 3
    assert queue == [(f"{key}/{number}", {"n": number}) for number in range(3)]
    assert (sidecar.status(f"{key}/0").state, letters()[0]["resolved_at"]) == ("failed", None)
    with killcord.run("job", id=f"{key}/0"):
        pass
    assert letters()[0]["resolved_at"]
    assert outcomes("app:put_back", *chosen, "--again", "0s") == ["handed_over"] * 2


def test_a_failure_to_queue_is_tried_again_but_a_job_that_fails_again_is_not(dead, app, letters):
    chosen = dead()
    app.broken = lambda job: 1 / 0
    app.failing = killcord.run("job")(app.broken)
    assert outcomes("app:broken", *chosen) == ["failed"]
    assert letters()[0]["redriven_at"] is None
    assert outcomes("app:failing", *chosen) == ["failed"]
    assert outcomes("app:failing", *chosen) == ["already"]
    assert [(letter["job_input"], letter["resolved_at"]) for letter in letters()] == [({"n": 0}, None)] * 2
    app.fixed = lambda job: None
    assert outcomes("app:fixed", *chosen, "--again", "0s", "--in-run") == ["closed"]


def test_it_stops_after_failures_in_a_row(dead, app):
    app.broken = lambda job: sys.exit(3)
    assert outcomes("app:broken", *dead(4), "--stop-after", 2) == ["failed"] * 2 + ["not_reached"] * 2


def test_it_keeps_to_its_rate(dead, app):
    chosen, began = dead(4), time.monotonic()
    times = []
    app.job = lambda job: times.append(time.monotonic())
    command("redrive", "app:job", *chosen, "--rate", 20, "--workers", 4)
    assert len(times) == 4 and max(times) - began >= 3 / 20


def test_workers_that_a_stalled_sidecar_answers_at_once_still_keep_to_the_rate(dead, app, monkeypatch):
    post, together, times = Redriver._post, threading.Barrier(4), []

    def stalled(redriver, step, **body):
        answer = post(redriver, step, **body)
        if step == "take":
            together.wait(30)
        return answer

    monkeypatch.setattr(Redriver, "_post", stalled)
    app.job = lambda job: times.append(time.monotonic())
    command("redrive", "app:job", *dead(4), "--rate", 4, "--workers", 4)
    assert len(times) == 4 and max(times) - min(times) >= 2 / 4


def test_a_run_with_several_letters_goes_once_and_all_close(dead, app, letters):
    def job():
        verify(lambda: False)
        killcord.stage("plan")(lambda: 1 / 0)()

    dead(job=job)
    calls = Mock()
    ids = [word for letter in letters() for word in ("--id", letter["id"])]
    app.job = lambda job: killcord.run("job")(lambda: calls(job))()
    assert (len(ids), outcomes("app:job", *ids), calls.call_count) == (4, ["closed"], 1)
    assert all(letter["resolved_at"] for letter in letters())


def test_what_goes_wrong_in_the_new_delivery_is_a_new_letter(dead, app, letters):
    chosen = dead(job=lambda: killcord.stage("plan")(lambda: 1 / 0)())
    app.crashes = lambda job: killcord.stage("plan")(lambda: 1)() / 0
    app.unverified = lambda job: verify(lambda: False)
    assert outcomes("app:crashes", *chosen) == ["failed"]
    for _ in range(2):
        assert outcomes("app:unverified", *chosen, "--again", "0s") == ["failed"]
    assert [(letter["kind"], bool(letter["resolved_at"])) for letter in letters()] == [
        *(("stage", True), ("failure", True), ("verification", True), ("verification", False))
    ]


def test_from_a_stage(dead, app):
    ran = []

    def job(given=None):
        for name in ("fetch", "judge", "write"):
            killcord.stage(name, omit=["name", "ran"])(lambda name=name: ran.append(name))()

    chosen, app.job = dead(job=job), job
    assert (
        "None of these runs has a stage 'jugde'" in command("redrive", "app:job", *chosen, "--from-stage", "jugde").err
    )
    assert outcomes("app:job", *chosen, "--from-stage", "judge") == ["closed"]
    assert ran == ["fetch", "judge", "write", "judge", "write"]


@pytest.mark.parametrize("of_agent", [False, True])
def test_a_killed_run_goes_only_with_a_top_up_of_the_limit_that_killed_it(of_agent, dead, app, provider, sidecar, key):
    def job(given=None):
        with killcord.agent("writer", steps=0 if of_agent else None):
            ask()

    chosen, app.job = dead(job=job, steps=None if of_agent else 0), job
    done = command("redrive", "app:job", *chosen, "--top-up", "usd=1")
    assert (done.status, "Add --top-up steps=AMOUNT" in done.out, provider.requests) == (1, True, [])
    assert outcomes("app:job", *chosen, "--top-up", "steps=1") == ["closed"]
    status = sidecar.status(f"{key}/0")
    assert (status.agents["writer"] if of_agent else status).limits.steps == 1


def test_an_operators_kill_needs_a_top_up_by_hand(dead, app, sidecar, key):
    chosen, app.job = dead(), killcord.run("job")(lambda job: None)
    sidecar.kill_run(f"{key}/0")
    assert outcomes("app:job", *chosen, "--top-up", "steps=1") == ["killed"]
    sidecar.top_up(f"{key}/0")
    assert outcomes("app:job", *chosen) == ["closed"]


def test_a_run_of_a_frozen_version_goes_on_under_another(app, sidecar, operator, key, monkeypatch):
    def version(number):
        monkeypatch.setattr(tracing, "service", lambda: (key, number))

    version("1.1")
    with suppress(killcord.BudgetExceeded), killcord.run("job", id=key, input=1):
        assert command("freeze", "--service", key, "--version", "1.1").status == 0
    app.job = killcord.run("job")(lambda job: None)
    assert outcomes("app:job", "--run", key) == ["failed"]
    version("1.2")
    assert outcomes("app:job", "--run", key) == ["closed"]


def test_a_run_that_somebody_is_working_on_is_left(dead, app, key):
    chosen, app.job = dead(), lambda job: pytest.fail("called")
    with killcord.run("job", id=f"{key}/0"):
        assert outcomes("app:job", *chosen) == ["running"]


def test_a_command_gets_the_input_and_no_shell(dead, tmp_path, key):
    script = "import os, sys; open(sys.argv[1], 'a').write(f'{os.environ[\"KILLCORD_RUN_ID\"]} {sys.stdin.read()}')"
    chosen, file = dead(), tmp_path / "$HOME; *"
    assert outcomes(*chosen, "--", "false") == ["failed"]
    assert outcomes(*chosen, "--", sys.executable, "-Sc", script, file) == ["handed_over"]
    assert file.read_text() == f'{key}/0 {{"n": 0}}\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["--", sys.executable, "-c", "import killcord\nwith killcord.run('job'): pass"],
        ["--", sys.executable, "-m", "killcord.sidecar", "run", "--", "grep", "-q", '"n": 0'],
        ["--in-run", "--", "true"],
    ],
    ids=["its own run", "killcord run", "in-run"],
)
def test_a_command_that_does_the_job_closes_its_letter(dead, words):
    assert outcomes(*dead(), *words) == ["closed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["app:job"], "Choose dead letters"),
        (["app:job", "--all", "--", "true"], "Name either your function"),
        (["app:two", "--all"], "must take the input as one argument"),
        (["app:job", "--all", "--input", "none"], "must take no input"),
        (["app:__name__", "--all"], "must be a function"),
        (["app:job", "--id", "nothing"], "has no dead letter 'nothing'"),
        (["app:job", "--all", "--top-up", "money=1"], "Write --top-up like"),
        (["app:job", "--all", "--top-up", "usd=lots"], "--top-up usd: 'lots' is not"),
    ],
)
def test_mistakes_are_named(app, sidecar, arguments, message):
    app.job, app.two = lambda job: None, lambda job, other: None
    done = command("redrive", *arguments)
    assert (done.status, message in done.err) == (1, True)


def test_runs_are_chosen_by_several_ids_or_by_name_and_an_inner_one_goes_only_if_it_is_named(provider, sidecar, key):
    with (
        suppress(ValueError),
        killcord.run(f"task {key}", id=f"{key}/0", input=0),
        killcord.run(f"graph {key}", id=f"{key}/1", input=1),
    ):
        raise ValueError("no")
    handler, both = f"{__name__}:with_its_id", ["--name", f"task {key}", "--name", f"graph {key}"]
    assert outcomes(handler, "--dry-run", "--run", f"{key}/0", "--run", f"{key}/1") == ["ready", "ready"]
    assert outcomes(handler, "--name", f"graph {key}") == ["covered"]
    assert sorted(outcomes(handler, *both)) == ["closed", "covered"]
    assert outcomes(handler, "--dry-run", "--run", f"{key}/1") == ["ready"]
    done = command("redrive", handler, "--dry-run", "--run", f"{key}/0", "--run", f"{key}/1")
    assert f"No open dead letter matches --run {key}/0." in done.err
