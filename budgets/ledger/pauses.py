"""The time of a run that is known only from spans: from its first to its last, less the long gaps between them.

The result is the same in any order of arrival.
"""

from collections.abc import Iterable

from killcord.budgets.ledger.accounts import StoredRun
from killcord.storage.database import MINUTE

QUIET = 15 * MINUTE
"""A run known only from spans, or from the proxy, is paused or over after this long without one."""
_MOST = 256


def add_periods(run: StoredRun, periods: Iterable[tuple[int, int]]) -> None:
    """Note times, as start and end, in which the run was at work."""
    for start, end in periods:
        if not run.last_span_ns:
            run.started_ns, run.last_span_ns = start, end
        if run.pauses or end < run.started_ns - QUIET or start > run.last_span_ns + QUIET:
            gaps = [(end, run.started_ns), *run.pauses, (run.last_span_ns, start)]
            pieces = (
                piece for since, until in gaps for piece in ((since, min(until, start)), (max(since, end), until))
            )
            run.pauses = [(since, until) for since, until in pieces if until - since > QUIET]
        run.started_ns, run.last_span_ns = min(run.started_ns, start), max(run.last_span_ns, end)
    while len(run.pauses) > _MOST:
        since, until = run.pauses.pop(0)
        run.paused_ns += until - since
    paused = run.paused_ns + sum(until - since for since, until in run.pauses)
    run.account.elapsed_ns = max(run.last_span_ns - run.started_ns - paused, 0)
