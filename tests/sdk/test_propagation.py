"""One budget for a tree of tasks, threads, processes and services."""

import asyncio
import contextvars
import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import httpx2
import openai
import pytest
from opentelemetry import baggage, context as otel, propagate

import killcord
from killcord.services import headers, join
from tests.sdk.clients import MESSAGES, chat, output, start_python

ASK_FOR_EVER = """
import openai
client = openai.OpenAI()
while True:
    try:
        client.responses.create(model="gpt-4o", input="Hello")
    except Exception:
        pass
"""

POOLS = """
import multiprocessing, sys, killcord, httpx, os
from concurrent.futures import ProcessPoolExecutor

def ask(_=None):
    httpx.post(os.environ["OPENAI_BASE_URL"] + "/responses", json={"model": "gpt-4o", "input": "Hello"})

if __name__ == "__main__":
    processes = multiprocessing.get_context(sys.argv[1])
    with killcord.run("first") as first:
        executor, pool = ProcessPoolExecutor(1, processes), processes.Pool(1)
        executor.submit(ask).result()
        pool.map(ask, [1, 2])
        child = processes.Process(target=ask)
        child.start()
        child.join()
    executor.submit(ask).result()
    pool.apply(ask)
    try:
        with killcord.run("second", steps=1) as second:
            pool.apply(ask)
            print(type(executor.submit(ask).exception()).__name__)
            pool.apply(ask)
    except killcord.BudgetExceeded:
        print(first.used.steps, second.used.steps)
    executor.shutdown()
    pool.terminate()
"""


def test_a_thread_belongs_to_the_run_that_started_it(client):
    with killcord.run("threads") as run, killcord.agent("helper"):
        thread = threading.Thread(target=chat, args=[client])
        thread.start()
    thread.join()
    assert run.status().agents["helper"].used.steps == 1


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_pools_worker_does_not_keep_the_run_that_started_it(client, provider, kind):
    with killcord.run("first", steps=2) as run:
        pool = kind(1)
        list(pool.map(chat, [client] * 2))
    with pool:
        list(pool.map(chat, [client] * 2))
    assert (len(provider.requests), run.used.steps) == (4, 2)


@pytest.mark.timeout(30)
def test_a_pool_that_would_lose_its_worker_to_a_halt_does_not_hang(client):
    def deaf():
        while True:
            with suppress(Exception):
                chat(client)

    with pytest.raises(killcord.BudgetExceeded), killcord.run("deaf", steps=1), ThreadPool(1) as pool:
        pool.apply(deaf)


@pytest.mark.parametrize("seed", range(3))
def test_concurrent_runs_that_share_a_loop_a_pool_and_clients_never_mix(client, provider, seed):
    chance = random.Random(seed)
    limits = {f"mix-{seed}-{i}": chance.randint(0, 6) for i in range(8)}

    async def job(name, async_client, pool):
        ways = [
            lambda: chat(async_client, name),
            lambda: asyncio.to_thread(chat, client, name),
            lambda: asyncio.get_running_loop().run_in_executor(pool, chat, client, name),
        ]
        async with killcord.run(name, steps=limits[name]):
            await asyncio.gather(*(chance.choice(ways)() for _ in range(8)), return_exceptions=True)

    async def main():
        async_client = openai.AsyncOpenAI()
        with ThreadPoolExecutor(4) as pool:
            return await asyncio.gather(*(job(name, async_client, pool) for name in limits), return_exceptions=True)

    assert all(isinstance(result, killcord.BudgetExceeded) for result in asyncio.run(main()))
    asked = [request.body["messages"][0]["content"] for request in provider.requests]
    assert {name: asked.count(name) for name in limits} == limits


def test_a_subprocess_that_never_imports_killcord_draws_on_the_run(client, provider):
    with pytest.raises(killcord.BudgetExceeded), killcord.run("parent", steps=3) as run, killcord.agent("child"):
        chat(client)
        child = subprocess.run([sys.executable, "-c", ASK_FOR_EVER], capture_output=True, text=True, timeout=60)
    assert "3 steps" in child.stderr
    assert len(provider.requests) == run.status().agents["child"].used.steps == 3
    assert "KILLCORD_RUN" not in os.environ


def test_a_childs_own_sitecustomize_still_runs_and_a_scrubbed_environment_gets_no_token(sidecar, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    code = "import os; print('KILLCORD_RUN' in os.environ, 'KILLCORD_TOKEN' in os.environ)"
    with killcord.run("parent"):
        monkeypatch.setenv("KILLCORD_TOKEN", "secret")
        said = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONPATH": str(tmp_path)}, text=True)
    assert said.split() == ["theirs", "True", "False"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_a_worker_process_draws_on_the_run_of_each_job(provider, sidecar, tmp_path, method):
    (script := tmp_path / "pools.py").write_text(POOLS)
    child = subprocess.Popen(
        [sys.executable, script, method], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    assert output(child).split() == ["BudgetExceeded", "4", "1"]
    assert len(provider.requests) == 7


@pytest.mark.parametrize("entry", ["killcord.services.join(headers)", "attached(headers)"])
@pytest.mark.slow
def test_baggage_carries_the_run_to_another_service(provider, sidecar, entry):
    service = f"""
        import contextlib, json, sys, openai, killcord.services
        from opentelemetry import context, propagate

        killcord.services.install()
        headers = json.loads(sys.argv[1])

        @contextlib.contextmanager
        def attached(headers):
            context.attach(propagate.extract(headers))
            yield

        try:
            with {entry}:
                for _ in range(5):
                    openai.OpenAI().responses.create(model="gpt-4o", input="Hello")
        except killcord.BudgetExceeded as error:
            print(error.agent)
    """
    carrier = {}
    with (
        killcord.run("caller", id=f"ü, {entry}=;") as run,
        pytest.raises(killcord.BudgetExceeded),
        killcord.agent("far, away", steps=2),
    ):
        propagate.inject(carrier)
        assert carrier == headers()
        unrelated = contextvars.Context().run(start_python, service, json.dumps(carrier))
        assert output(unrelated) == "far, away"
    assert len(provider.requests) == run.used.steps == 2


@pytest.mark.parametrize("header", ["", "other=1", "killcord.run.id=", "killcord.run.id=a,killcord.agents=%5B1", "\0"])
def test_baggage_that_names_no_run_joins_none(client, header):
    with join({"Baggage": header}):
        assert headers() == {}
        assert chat(client).choices


def test_a_run_that_this_sidecar_has_not_heard_of_is_opened(client, sidecar):
    with join({"baggage": "killcord.run.id=from-elsewhere"}):
        chat(client)
    assert sidecar.status("from-elsewhere").used.steps == 1


def test_the_run_is_kept_from_providers_and_sent_to_named_services(client, provider, monkeypatch):
    monkeypatch.setenv("KILLCORD_PROPAGATE_TO", "example.invalid, 127.0.0.1")
    token = otel.attach(baggage.set_baggage("theirs", "1"))
    with killcord.run("private") as run, killcord.agent("helper"):
        chat(client, extra_headers=headers())
        with killcord.call(usd=0.01):
            httpx2.post(f"{provider.url}/converse", json={"messages": MESSAGES}, headers=headers())
        httpx2.get(f"{provider.url}/stock")
    otel.detach(token)
    *to_providers, to_service = provider.requests
    assert [request.headers["baggage"] for request in to_providers] == ["theirs=1"] * 2
    assert run.id not in repr(to_providers)
    assert f"killcord.run.id={run.id}" in to_service.headers["baggage"]
