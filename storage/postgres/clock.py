"""One time for a fleet: the server's, with no leaps. A step of its clock would otherwise fire every deadline at once.

The leader notices a step against its own ticks, and records it in the ledger. Every sidecar subtracts what is left of
the step from the server's time. That shrinks slowly, so the ledger's time comes back to the server's.
"""

import logging
import time
from typing import NamedTuple

from killcord.storage.database import SECOND
from killcord.storage.postgres.pool import Connection

log = logging.getLogger(__name__)

_TOLERANCE = SECOND
_SLEW = 100
"""How many seconds it takes to make up one second of a step."""
_WAIT_FOR_LEADER = 10 * SECOND
"""If no leader records a step within this time, this sidecar's own clock was the one that was off."""
_TICKS = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def ticks() -> int:
    """Unlike `time.monotonic_ns`, these go on while the machine sleeps."""
    return time.clock_gettime_ns(_TICKS)


class _Step(NamedTuple):
    ahead_ns: int = 0
    """How far the server's clock was ahead of the ledger's time."""
    at_ns: int = 0
    """When, by the server's clock."""

    def ledger_time(self, server_ns: int) -> int:
        left = max(0, abs(self.ahead_ns) - max(0, server_ns - self.at_ns) // _SLEW)
        return server_ns - (left if self.ahead_ns > 0 else -left)


class FleetClock:
    def __init__(self) -> None:
        self._offset = time.time_ns() - ticks()
        self._step: _Step | None = None
        self._off_since: int | None = None
        self._migrated = False

    def __call__(self) -> int:
        return ticks() + self._offset

    def set(self, session: Connection, *, leads: bool) -> None:
        """Set it by the server's. Call this every second or so, from one thread."""
        step, asked = self._recorded(session), ticks()
        ((server_ns,),) = session.execute("SELECT (extract(epoch FROM clock_timestamp()) * 1e9)::bigint").fetchall()
        now = step.ledger_time(server_ns)
        # The server read its clock between the asking and the answer: move ours no further than that shows it is off.
        move = min(max(self._offset, now - ticks()), now - asked) - self._offset
        if abs(move) > _TOLERANCE and step == self._step and self._migrated:
            if leads:
                self._record(session, _Step(server_ns - now + move, server_ns), move)
                return
            self._off_since = self._off_since or asked
            if asked - self._off_since < _WAIT_FOR_LEADER:
                return
        self._offset += move
        self._step, self._off_since = step, None

    def _recorded(self, session: Connection) -> _Step:
        if not self._migrated:
            table = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'ledger_clock'"
            self._migrated = bool(session.execute(table).fetchall())
        row = session.execute("SELECT ahead_ns, at_ns FROM ledger_clock").fetchone() if self._migrated else None
        return _Step(*row or ())

    def _record(self, session: Connection, step: _Step, jump: int) -> None:
        session.execute(
            "INSERT INTO ledger_clock VALUES (1, $1, $2) ON CONFLICT (id) DO UPDATE SET ahead_ns = $1, at_ns = $2", step
        )
        self._step, self._off_since = step, None
        log.warning(
            "PostgreSQL's clock has jumped by %+.0f s. Live runs keep the time that they had left, and the ledger's "
            "time will meet the server's in %.0f minutes.",
            jump / SECOND,
            abs(step.ahead_ns) * _SLEW / SECOND / 60,
        )
