"""A second process for computations, so that they use another core, delay no decision and leave no memory behind.

It holds no state and writes no file. It starts when it is first needed, and ends when it is idle or its parent ends.
"""

import gc
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from io import BufferedRWPair, FileIO
from typing import TypeVar, cast

T = TypeVar("T")

log = logging.getLogger(__name__)

_IDLE_SECONDS = 20
# Not multiprocessing's own processes: their resource tracker is one more, which stays for as long as the parent.
_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _serve; _serve(*map(int, sys.argv[1:3]))"
_ENVIRONMENT = {
    # Otherwise each task's memory is given back, and the next task pays a fault for every page.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    # numpy would start a thread for each core, and each spins for a while.
    "OPENBLAS_NUM_THREADS": "1",
}


class WorkerProcess:
    """Does one thing at a time. If `brief`, it ends after so many idle seconds, unless it was missed the last time.

    `niceness` is added to the sidecar's own: the longer the work can wait, the more.
    """

    def __init__(self, brief: float | None = None, niceness: int = 0) -> None:
        self._running: tuple[subprocess.Popen[bytes], BufferedRWPair] | None = None
        self._lock, self._brief, self._niceness = threading.RLock(), brief, niceness
        self._used, self._missed = float("-inf"), False

    def call(self, work: Callable[[], T]) -> T:
        """`work` must pickle, and may be run twice: if the process fails, it is done in this one."""
        with self._lock:
            try:
                _, pipe = self._running = self._running or self._start()
                _send(pipe, work)
                result, error = pickle.load(pipe)
            except (OSError, EOFError, pickle.UnpicklingError) as failure:
                log.warning("A worker process failed (%r), so the sidecar does this piece of its work itself.", failure)
                self.stop()
                return work()
            except BaseException:
                # Its answer may be on the way, and must not be taken for the next one.
                self.stop()
                raise
            finally:
                self._used = time.monotonic()
        if error:
            raise error
        return cast(T, result)

    def stop_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                patience = _IDLE_SECONDS if self._brief is None or self._missed else self._brief
                if time.monotonic() > self._used + patience:
                    self.stop()
            finally:
                self._lock.release()

    def stop(self) -> None:
        with self._lock:
            if self._running:
                (process, pipe), self._running = self._running, None
                process.kill()
                process.wait()
                with suppress(OSError):
                    pipe.close()

    def _start(self) -> "tuple[subprocess.Popen[bytes], BufferedRWPair]":
        self._missed = time.monotonic() < self._used + _IDLE_SECONDS
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)
            theirs.setblocking(True)
            # In a group of its own, it does not get the terminal's Ctrl-C.
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), str(self._niceness), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_ENVIRONMENT | os.environ,
                process_group=0,
            )
            return process, _open(ours.detach())


def _open(descriptor: int) -> BufferedRWPair:
    """Pickle reads and writes large values in place on a file. A `multiprocessing` connection copies them thrice."""
    return BufferedRWPair(FileIO(descriptor, closefd=False), FileIO(descriptor, "w"))


def _send(pipe: BufferedRWPair, value: object) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _serve(descriptor: int, niceness: int) -> None:
    """Until the parent's end closes, as it does even if the parent is killed."""
    pipe = _open(descriptor)
    gc.set_threshold(50_000)
    os.nice(niceness)
    try:
        while True:
            _send(pipe, _outcome(pickle.load(pipe)))
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        pass


def _outcome(work: Callable[[], object]) -> tuple[object, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        return None, error
