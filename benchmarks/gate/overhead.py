"""The time that the gate adds to an openai call, how it grows with the prompt and the stream, and by HTTP library.

Run it with `python -m benchmarks.gate.overhead`. Guarded and bare calls take turns, so that both meet the same noise.
"""

import contextvars
import os
import secrets
import statistics
import time
import timeit
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import openai

import killcord
from benchmarks.gate.provider import mock_provider
from killcord.testing import MockProvider, Reply, Request, Sidecar
from tests.sdk.clients import Asker

SENTENCE = "The pump was replaced, and the customer was told. "
# Name, characters of prompt, chunks of stream, and rounds.
CASES = [
    ("small call", 200, 0, 1000),
    ("100 kB prompt", 100_000, 0, 40),
    ("1 MB prompt", 1_000_000, 0, 15),
    ("1,000 chunks", 200, 1_000, 15),
    ("10,000 chunks", 200, 10_000, 5),
]
LIBRARIES = {
    "httpx": "chat-httpx sync",
    "httpx, async": "chat-httpx async",
    "aiohttp": "chat-aiohttp async",
    "requests": "chat-requests sync",
    "urllib3": "chat-urllib3 sync",
    "http.client": "chat-http.client sync",
    "botocore": "converse sync",
    "aiobotocore": "converse async",
}


def script(request: Request) -> Reply:
    chunks = request.output_cap or 1
    return Reply("word " * chunks, chunks=chunks, output_tokens=chunks)


def milliseconds(client: openai.OpenAI, prompt: str, chunks: int) -> float:
    began = time.perf_counter()
    reply = client.chat.completions.create(
        model="gpt-4o-mini", messages=[{"role": "user", "content": prompt}], max_tokens=chunks or 20, stream=chunks > 0
    )
    for _ in reply if chunks else ():
        pass
    return (time.perf_counter() - began) * 1000


def new_prompt(characters: int) -> str:
    """Unlike any other from its start on, since the gate remembers the estimates of long texts."""
    sentence = f"{secrets.token_hex(2)} {SENTENCE}"
    return sentence * (characters // len(sentence))


def compare(name: str, rounds: int, timed: Callable[[], float]) -> None:
    outside = contextvars.copy_context()
    with killcord.run(name, steps=rounds, tokens=10**8, usd=100) as run:
        pairs = [(outside.run(timed), timed()) for _ in range(rounds)]
        assert run.used.steps == rounds, "the gate did not see exactly the guarded calls"
    bare, guarded = map(statistics.median, zip(*pairs, strict=True))
    print(f"{name:28}{bare:10.2f}{guarded:12.2f}{guarded - bare:10.2f}{guarded / bare:7.2f}", flush=True)


def main(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="mock")
    with MockProvider() as other:
        os.environ |= {name: value.replace(other.url, url) for name, value in other.environment.items()}
    with TemporaryDirectory() as folder, Sidecar(Path(folder, "data")) as sidecar:
        os.environ["KILLCORD_URL"] = sidecar.url
        print(f"{'':28}{'bare ms':>10}{'guarded ms':>12}{'added ms':>10}{'ratio':>7}")
        for name, characters, chunks, rounds in CASES:
            compare(
                name, rounds, partial(lambda n, chunks: milliseconds(client, new_prompt(n), chunks), characters, chunks)
            )
        compare("1 MB prompt, sent before", 15, partial(milliseconds, client, new_prompt(1_000_000), 0))
        for name, way in LIBRARIES.items():
            for shape, chunks, rounds in (("whole", 20, 100), ("streamed", 1000, 7)):
                with closing(Asker(f"{way} {shape}", cap=chunks)) as ask:
                    label = name if shape == "whole" else f"{name}, 1,000 chunks"
                    compare(label, rounds, partial(lambda call: timeit.timeit(call, number=1) * 1000, ask))


if __name__ == "__main__":
    with mock_provider(script) as provider_url:
        main(provider_url)
