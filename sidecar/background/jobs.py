"""Background work: each job is a function that one thread calls again and again."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter

from killcord.storage.cleanup.sweeping import BadRows

log = logging.getLogger(__name__)

_BREATH = 0.002
_AFTER_FAILURE = 1.0


class Jobs:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._failures = Counter("killcord_job_failures", "Background work that failed.", ["work"], registry=registry)

    def every(self, seconds: float, name: str, *steps: Callable[[], object]) -> None:
        """A step returns True when more is due at once. One that fails does not keep the others from running."""
        self._failures.labels(name)
        self._threads.append(threading.Thread(target=self._repeat, args=(seconds, name, steps), name=name, daemon=True))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(15)

    def breathe(self) -> bool:
        """A pause between two slices of work. False when the sidecar is stopping."""
        return not self._stopping.wait(_BREATH)

    def _repeat(self, seconds: float, name: str, steps: Sequence[Callable[[], object]]) -> None:
        failing: dict[int, type[Exception]] = {}
        resting: dict[int, float] = {}
        pause = min(seconds, 1)
        while not self._stopping.wait(pause):
            pause = seconds
            for position, step in enumerate(steps):
                if time.monotonic() < resting.get(position, 0):
                    continue
                try:
                    if step() is True:
                        pause = _BREATH
                except Exception as error:
                    self._failures.labels(name).inc()
                    if isinstance(error, BadRows):
                        log.error("%s failed on %s. It goes on with the rest.", name, error)
                    else:
                        if type(error) is not failing.get(position):
                            log.error("%s failed, and will be tried again: %s", name, error)
                        failing[position], resting[position] = type(error), time.monotonic() + _AFTER_FAILURE
                    log.debug("The cause was:", exc_info=error)
                else:
                    if failing.pop(position, None) and not failing:
                        log.info("%s works again.", name)
