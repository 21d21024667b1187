"""What the shim and the proxy add to a model call."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import openai

from benchmarks import clients
from benchmarks.compare import baseline, guarded_calls, peers
from benchmarks.compare.rows import Row, at_least, at_most
from benchmarks.gate import overhead, proxies
from benchmarks.gate.provider import mock_provider


@contextmanager
def _shim(provider_url: str, env: dict[str, str]) -> Iterator[Callable[[], float]]:
    """A program and its sidecar, of one release. Gives a function that takes a turn and returns the added time."""

    def turn() -> float:
        print(file=program.stdin, flush=True)
        bare, guarded = map(float, program.stdout.readline().split())
        return guarded - bare

    command = [sys.executable, "-P", guarded_calls.__file__, provider_url]
    with clients.sidecar(env=env) as running:
        env = os.environ | env | {"KILLCORD_URL": running.url}
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
            yield turn
        assert program.returncode == 0


def gate(seconds: float) -> Iterator[Row]:
    with ExitStack() as stack:
        start = stack.enter_context
        direct = openai.OpenAI(base_url=(url := f"{start(mock_provider(overhead.script))}/v1"), api_key="mock")
        litellm, today, first = map(start, (peers.litellm(url), _shim(url, {}), _shim(url, baseline.environment())))
        proxied = openai.OpenAI(base_url=litellm.url, api_key=peers.LITELLM_KEY)
        turns = [
            (today(), first(), guarded_calls.median(proxied) - guarded_calls.median(direct))
            for _ in range(max(int(seconds / 3), 2))
        ]
    ours, before, theirs = map(statistics.median, zip(*turns, strict=True))
    yield at_most("Added to an openai call by the shim, p50 ms", ours, ("LiteLLM", theirs), times=0.2)
    yield at_most("  The same", ours, (baseline.COMMIT, before), times=0.6)


def proxy(seconds: float) -> Iterator[Row]:
    added, rates = proxies.measure(seconds / 3)
    for name in ("a run's call", "a call with no run"):
        yield at_most(f"Added by the proxy to {name}, p50 ms", added[name], ("Portkey", added["Portkey"]), times=1)
        yield at_least("  Its calls/s, 32 clients", rates[name], ("Portkey", rates["Portkey"]), times=1)
