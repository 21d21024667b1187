"""The time of day, without jumps. A system clock that jumps ahead would otherwise fire every deadline at once."""

import time

from killcord.storage.database import MINUTE, SECOND, Clock

_TOLERANCE = SECOND
_PATIENCE = MINUTE
"""How long the system clock must keep to its new time before it is believed."""


class SteadyClock:
    def __init__(self, wall: Clock = time.time_ns, ticks: Clock = time.monotonic_ns) -> None:
        self._wall, self._ticks = wall, ticks
        self._offset = wall() - ticks()
        self._gap, self._gap_since = 0, ticks()

    def __call__(self) -> int:
        return self._ticks() + self._offset

    def lasting_jump(self) -> int:
        """How far the system clock has moved away, once it has stayed there; until then 0. Ask every second or so."""
        gap = self._wall() - self()
        if abs(gap - self._gap) > _TOLERANCE:
            self._gap, self._gap_since = gap, self._ticks()
        return gap if abs(gap) > _TOLERANCE and self._ticks() - self._gap_since >= _PATIENCE else 0

    def follow(self, jump: int) -> None:
        self._offset += jump
