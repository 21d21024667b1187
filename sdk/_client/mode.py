"""One body of logic for sync and async callers.

The logic is written as coroutines, which are told the caller's `Mode`. In `SYNC` they block where they would have
suspended, so `run_sync` can take one to its end with no event loop.
"""

import time
from collections.abc import Coroutine
from enum import Enum
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Mode(Enum):
    SYNC = "sync"
    ASYNC = "async"

    def run(self, work: Coroutine[Any, Any, T]) -> T | Coroutine[Any, Any, T]:
        """The result for a sync caller, and something to await for an async one."""
        return work if self is ASYNC else run_sync(work)

    async def result(self, returned: Any) -> Any:
        """The result of a call to a function of the caller's kind."""
        return await returned if self is ASYNC else returned

    async def sleep(self, seconds: float) -> None:
        if self is SYNC:
            return time.sleep(seconds)
        import anyio

        return await anyio.sleep(seconds)


SYNC, ASYNC = Mode.SYNC, Mode.ASYNC


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a sync caller was suspended")
