"""Times an integration's job, guarded and bare in turns, so that both meet the same noise."""

import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

import killcord

ROUNDS, SIZES, MODEL = 25, (1, 10), "gpt-4o-mini"
HEADING = f"{'':16}{'calls':>6}{'bare ms':>10}{'added ms':>10}"
Job = Callable[[int], Awaitable[object]]
"""Takes how many model calls to make."""


def look(at: int) -> str:
    """The agents' one tool."""
    return f"Nothing at {at}."


def _switch(guarded: bool) -> bool:
    (killcord.instrument if guarded else killcord.uninstrument)()
    return guarded


async def _milliseconds(job: Job, calls: int, guarded: bool) -> float:
    _switch(guarded)
    began = time.perf_counter()
    await job(calls)
    return (time.perf_counter() - began) * 1000


async def compare(stack: Callable[[bool], AbstractAsyncContextManager[Job]]) -> None:
    async with stack(_switch(False)) as bare, stack(_switch(True)) as guarded:
        for calls in SIZES:
            turns = [
                (await _milliseconds(bare, calls, False), await _milliseconds(guarded, calls, True))
                for _ in range(ROUNDS)
            ]
            without, with_it = map(statistics.median, zip(*turns, strict=True))
            print(f"{stack.__name__:16}{calls:6}{without:10.1f}{with_it - without:10.1f}", flush=True)
