"""A second process for large pure computations, so that they use another core and keep no decision waiting.

It holds no state and touches no file. It starts with the first large batch, and ends when they stop or its parent does.
"""

import logging
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

T = TypeVar("T")

log = logging.getLogger(__name__)

_IDLE_SECONDS = 20


class WorkerProcess:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._used = 0.0

    def call(self, work: Callable[[], T]) -> T:
        """`work` must pickle, and may be run twice: if the process fails, it is done in this one."""
        try:
            self._process = process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            pickle.dump(work, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return cast(T, pickle.load(process.stdout))
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            log.warning("A worker process failed (%r), so the sidecar does this piece of its work itself.", error)
            self.stop()
            return work()
        finally:
            self._used = time.monotonic()

    def stop_if_idle(self) -> None:
        if time.monotonic() > self._used + _IDLE_SECONDS:
            self.stop()

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(pickle.load(sys.stdin.buffer)(), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.flush()
    os._exit(0)
