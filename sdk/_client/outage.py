"""Remembers that the sidecar is missing, so that runs that may go on without it wait for it only once."""

import time
from collections.abc import Callable

from killcord._client.threads import BackgroundThread

_AT_ONCE = 0.02
_FORGOTTEN_AFTER = 600.0


class Outage:
    def __init__(self, answers: Callable[[], bool]) -> None:
        self._answers = answers
        self._on = False
        self._hangs = True
        self._needed_at = 0.0
        self._thread = BackgroundThread("probe", self._probe, self._is_watched, 0.2)

    def begin(self) -> None:
        self._on = self._hangs = True
        self._needed_at = time.monotonic()
        self._thread.wake()

    def goes_on(self) -> bool:
        """A closed port refuses at once, so it is tried here. A sidecar that hangs is tried in the background."""
        if self._on:
            self._needed_at = time.monotonic()
            self._thread.wake()
            if not self._hangs:
                self._probe()
        return self._on

    def _is_watched(self) -> bool:
        self._on &= time.monotonic() < self._needed_at + _FORGOTTEN_AFTER
        return self._on

    def _probe(self) -> None:
        began = time.monotonic()
        self._on = not self._answers()
        self._hangs = time.monotonic() - began > _AT_ONCE
