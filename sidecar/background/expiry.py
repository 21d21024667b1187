"""Moves what is finished out of the ledger's live tables, and in the end out of its archive."""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from killcord.budgets.ledger.stored.archiving import archive_holds, archive_runs
from killcord.collector.counting import sighting_index
from killcord.collector.counting.archiving import archive_traces
from killcord.storage.cleanup import archive, expiry
from killcord.storage.cleanup.sweeping import SLICE, sweep
from killcord.storage.database import Database, Tx

_Archiver = Callable[[Tx, Collection[Any], int], None]
_ARCHIVED: dict[str, _Archiver] = {"traces": archive_traces, "runs": archive_runs, "holds": archive_holds}
_KEPT_FOR_THEIR_TIME = ("accounts", "traced", "metric_usage", "fingerprints", "decisions")
_KEPT_WHILE_THERE_IS_ROOM = ("applied", "metric_streams", "graph_threads")
BRIEF_SLICE = 25
"""The most rows that are archived at once while the ledger also makes decisions, each of which may have to wait."""
_PATIENCE = 15
"""After so many seconds on one table, keeping up matters more."""


def steps(db: Database, breathe: Callable[[], bool]) -> list[Callable[[], None]]:
    """One for each table, so that trouble with one holds up no other. `breathe` is False when it is time to stop."""

    def repeat(one_slice: Callable[[], bool]) -> None:
        while one_slice() and breathe():
            pass

    def move(table: str, work: _Archiver) -> None:
        until, hurry_at = db.read(partial(expiry.horizon, table=table)), time.monotonic() + _PATIENCE

        def one_slice() -> bool:
            most = BRIEF_SLICE if db.is_shared and time.monotonic() < hurry_at else SLICE
            return sweep(db, table, "keep_until_ns", lambda tx, ids: work(tx, ids, until), until, most)

        repeat(one_slice)

    def delete(table: str) -> None:
        before = db.clock() if table in _KEPT_FOR_THEIR_TIME else db.read(partial(expiry.horizon, table=table))
        repeat(lambda: expiry.forget(db, table, before))

    def make_room() -> None:
        until = db.read(archive.horizon)
        repeat(lambda: sweep(db, "archive_blocks", "created_ns", archive.drop, until, most=2))

    return [
        lambda: repeat(lambda: db.transact(sighting_index.forget)),
        *(partial(move, table, work) for table, work in _ARCHIVED.items()),
        *(partial(delete, table) for table in (*_KEPT_WHILE_THERE_IS_ROOM, *_KEPT_FOR_THEIR_TIME)),
        make_room,
    ]
