"""A second process for large pure computations, so that they use another core and delay no decision.

It holds no state and touches no file. It starts with the first large batch, and ends when they stop or its parent does.
"""

import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)

_IDLE_SECONDS = 20


class WorkerProcess:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._used = 0.0

    def call(self, work: Callable[[], T]) -> T:
        """`work` must pickle, and may be run twice: if the process fails, it is done in this one."""
        try:
            self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _follow_parent)
            return self._pool.submit(work).result()
        except (OSError, BrokenProcessPool) as error:
            log.warning("A worker process failed (%r), so the sidecar does this piece of its work itself.", error)
            self.stop()
            return work()
        finally:
            self._used = time.monotonic()

    def stop_if_idle(self) -> None:
        if time.monotonic() > self._used + _IDLE_SECONDS:
            self.stop()

    def stop(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.shutdown()


def _follow_parent() -> None:
    """Ignore the terminal's Ctrl-C, but end with the parent. A pool's process would outlive a parent that is killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    os.setsid()
    threading.Thread(target=wait, daemon=True).start()
