"""The explicit guard, around clients that the gate cannot see."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

import killcord
from killcord.testing import Reply
from tests.sdk.clients import MESSAGES, chat, output, start_python
from tests.support import eventually

CALLERS = """
    import asyncio, os, sys, killcord
    from concurrent.futures import ThreadPoolExecutor
    from urllib.request import urlopen

    def spend():
        urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", b'{"model": "gpt-4o", "messages": []}').read()

    def caller():
        while True:
            with killcord.call("gpt-4o", usd=0.01) as call:
                spend()
                call.report(usd=0.01)

    async def async_caller():
        while True:
            async with killcord.call("gpt-4o", usd=0.01) as call:
                await asyncio.to_thread(spend)
                call.report(usd=0.01)

    async def main():
        await asyncio.gather(*(async_caller() for _ in range(8)), return_exceptions=True)

    try:
        with killcord.run("crowd", id="32-callers", usd=0.10), ThreadPoolExecutor(8) as pool:
            asyncio.run(main()) if sys.argv[1] == "async" else [pool.submit(caller) for _ in range(8)]
    except killcord.BudgetExceeded as error:
        print(error.reason)
"""


def post(provider, **options):
    body = {"model": "gpt-4o", "messages": MESSAGES} | options
    return requests.post(f"{provider.openai_url}/chat/completions", json=body).json()


def test_32_callers_in_4_processes_make_ten_calls_of_a_cent(provider, sidecar):
    provider.script = Reply(delay=0.5)
    processes = [start_python(CALLERS, mode) for mode in ("sync", "async") * 2]
    assert [output(process) for process in processes] == ["cost_budget_exceeded"] * 4
    assert len(provider.requests) == 10
    assert sidecar.status("32-callers").used.usd == pytest.approx(0.10)


def test_of_twenty_concurrent_calls_of_ten_cents_two_fit_a_quarter(provider, sidecar):
    def spend():
        with killcord.call(usd=0.10):
            post(provider)

    provider.script = Reply(delay=0.1)
    with pytest.raises(killcord.BudgetExceeded), killcord.run("burst", usd=0.25), ThreadPoolExecutor(20) as pool:
        for _ in range(20):
            pool.submit(spend)
    assert len(provider.requests) == 2


def test_callers_wait_while_holds_fill_the_budget_and_nobody_is_killed(sidecar):
    in_flight, most = set(), []

    async def spend(number):
        async with killcord.call(usd=0.5) as call:
            in_flight.add(number)
            most.append(len(in_flight))
            await asyncio.sleep(1.2 if number < 2 else 0.01)
            in_flight.remove(number)
            call.report(usd=0.01)

    async def main():
        async with killcord.run("queue", usd=1) as run:
            await asyncio.gather(*map(spend, range(10)))
        return run.used

    assert asyncio.run(main()).steps == 10
    assert max(most) == 2


def test_a_call_that_can_be_capped_is_told_its_cap(provider, sidecar):
    provider.script = Reply(output_tokens=5000)
    with (
        pytest.raises(killcord.BudgetExceeded),
        killcord.run("capped", tokens=300) as run,
        killcord.call("gpt-4o", prompt="Hello there, and welcome", min_output_tokens=10) as call,
    ):
        reply = post(provider, max_tokens=call.max_output_tokens)
        usage = reply["usage"]
        call.report(input_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"], truncated=True)
    assert 250 < run.used.tokens == provider.tokens <= 300


def test_a_released_call_is_free_and_a_failed_one_is_charged(sidecar):
    with killcord.run("outcomes") as run:
        with killcord.call(usd=0.3) as call:
            call.release()
        with pytest.raises(ValueError, match="input_tokens"), killcord.call(usd=0.2) as call:
            call.report(input_tokens=-1)
    assert (run.used.steps, run.used.usd, run.status().estimated_calls) == (1, 0.2, 1)


def test_a_gated_client_inside_an_explicit_call_counts_once(client):
    with killcord.run("both") as run, killcord.call("gpt-4o", prompt="Hello") as call:
        call.report(input_tokens=5, output_tokens=chat(client).usage.completion_tokens)
    assert (run.used.steps, run.used.tokens) == (1, 25)


@pytest.mark.timeout(30)
def test_a_deadline_interrupts_a_blocked_socket_and_the_clients_own_retries(provider, sidecar):
    provider.script = Reply(delay=3600)
    with pytest.raises(killcord.BudgetExceeded), killcord.run("hung", seconds=1), killcord.call(usd=0.01):
        for _ in range(5):
            with suppress(Exception):
                post(provider)
    assert len(provider.requests) == 1


@pytest.mark.timeout(30)
def test_a_kill_cancels_any_await_inside_an_async_call(sidecar):
    async def main():
        async with killcord.run("hung") as run, killcord.call(usd=0.01):
            threading.Timer(0.05, sidecar.kill_run, [run.id]).start()
            await asyncio.Event().wait()

    with pytest.raises(killcord.BudgetExceeded, match="operator"):
        asyncio.run(main())


@pytest.mark.slow
def test_a_hold_is_renewed_while_its_process_lives_and_charged_when_it_dies(sidecar):
    child = start_python("""
        import time, killcord
        with killcord.run("mortal", id="mortal"), killcord.call(usd=0.25, lease=1.5):
            time.sleep(3)
            print("outlived the lease", flush=True)
            time.sleep(60)
    """)
    try:
        assert child.stdout.readline()
        assert sidecar.status("mortal").held.usd == 0.25
    finally:
        child.kill()
        child.communicate()
    eventually(lambda: sidecar.status("mortal").estimated_calls)
    assert (sidecar.status("mortal").used.usd, sidecar.status("mortal").held.usd) == (0.25, 0)


def test_a_thread_that_outlives_an_explicit_call_is_gated_again(client):
    ended = threading.Event()
    with killcord.run("outlived") as run:
        with killcord.call(usd=0.01):
            thread = threading.Thread(target=lambda: ended.wait() and chat(client))
            thread.start()
        ended.set()
        thread.join()
    assert run.used.steps == 2


def test_a_call_with_no_worst_case_is_refused():
    with pytest.raises(TypeError, match="how much to hold"):
        killcord.call("gpt-4o")
