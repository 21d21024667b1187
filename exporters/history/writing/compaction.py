"""Merges small files, expires old days, and deletes what no query can still be reading."""

import logging
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from itertools import groupby

from killcord.exporters.history.files.damage import DAMAGED, set_aside
from killcord.exporters.history.files.parts import Part, live, parse, series, spanning
from killcord.exporters.history.files.store import Damaged, Stat, Store
from killcord.exporters.history.files.tables import TABLES
from killcord.exporters.history.writing import apart
from killcord.exporters.history.writing.retention import Retention
from killcord.storage.database import DAY, SECOND, Clock
from killcord.storage.queues.batches import chunks
from killcord.storage.worker import WorkerProcess

log = logging.getLogger(__name__)

GRACE_SECONDS = 300
"""How long a replaced file stays, for the queries that began before it was replaced."""

REJECTED = "rejected"
FILE_BYTES = 64 * 2**20
_FEWEST, _MOST = 8, 64
_GROWTH = 4
_MOST_WRITTEN = 1000
_LARGE_ROWS = 10_000
_ROUND_SECONDS = 2
_MERGE_SECONDS = 150
_JUMP_SECONDS = 3600
_CHECK_FOOTER = apart.Named("killcord.exporters.history.files.parquet:check_footer")
_MERGED = apart.Named("killcord.exporters.history.writing.merging:merged")


class Compactor:
    def __init__(
        self, store: Store, clock: Clock, grace_seconds: float, damaged: Callable[[], None], worker: WorkerProcess
    ) -> None:
        """`worker` is shared with the writer. Large merges have one of their own, so that they delay no batch."""
        self._worker, self._own_worker = worker, WorkerProcess(brief=0, niceness=10)
        self._written: deque[tuple[str, Stat]] = deque(maxlen=_MOST_WRITTEN)
        self._store, self._clock, self._damaged = store, clock, damaged
        self._retention = Retention()
        self._grace = grace_seconds
        self._sound: dict[str, Stat] = {}
        self._gaps: list[Part] = []
        self._sifted: set[Part] = set()
        self._offset = self._clock_offset()
        self._expire_after = 0.0

    def wrote(self, path: str) -> None:
        """Spare a file that was just written its check, which would start a process. Any thread may call this."""
        if not apart.has_arrow() and (stat := self._store.stat(path)):
            self._written.append((path, stat))

    def run(self, retention: Retention) -> bool:
        """Work for a short while. Returns whether more is due."""
        self._retention = retention
        self._watch_clock()
        end = time.monotonic() + _ROUND_SECONDS
        self._own_worker.stop_if_idle()
        stats = self._store.stats()
        self._sound = {path: stat for path, stat in self._sound.items() if path in stats}
        self._gaps = [gap for path in stats if path.endswith(DAMAGED) and (gap := parse(path[: -len(DAMAGED)]))]
        self._delete_strays(stats)
        more, failure = False, None
        # The longest series first, so that under load none starves.
        for parts in sorted(series(stats), key=lambda parts: -len(live(parts))):
            if time.monotonic() > end:
                return True
            try:
                more |= parts[0].table in TABLES and self._tend(parts, stats)
            except Damaged as damage:
                set_aside(self._store, damage)
                self._damaged()
                more = True
            except Exception as error:
                failure = error
        if failure:
            raise failure
        return more

    def _tend(self, parts: list[Part], stats: dict[str, Stat]) -> bool:
        current = live(parts)
        for part in current:
            self._check(part, stats)
        self._delete_replaced(parts, current, stats)
        if self._expired(parts[0].table, parts[0].day):
            return self._expire(current, stats)
        quiet = all(self._settled(stats[part.path]) for part in current if not part.generation)
        # No merge reaches across a damaged file's place, so that it counts again if it is restored.
        edges = sorted(edge for gap in self._gaps if gap[:3] == parts[0][:3] for edge in (gap.first, gap.last + 1))
        for _, stretch in groupby(current, lambda part: bisect(edges, part.first)):
            files = [part for part in stretch if part.kind == "parquet"]
            if window := plan([stats[part.path].size for part in files], quiet=quiet):
                return self._merge(files[window.start : window.stop], stats)
        return False

    def _check(self, part: Part, stats: dict[str, Stat]) -> None:
        while self._written:
            self._sound.update([self._written.popleft()])
        if part.kind == "parquet" and self._sound.get(part.path) != stats[part.path]:
            apart.call(self._worker, partial(_CHECK_FOOTER, self._store, part.path))
            self._sound[part.path] = stats[part.path]

    def _settled(self, stat: Stat) -> bool:
        return time.time() - stat.modified >= self._grace

    def _delete_replaced(self, parts: list[Part], current: list[Part], stats: dict[str, Stat]) -> None:
        covers = [part for part in parts if part.generation and self._settled(stats[part.path])]
        for part in set(parts).difference(current):
            if any(cover.covers(part) for cover in covers):
                self._store.delete(part.path)
        for marker in covers:
            if marker.kind == "expired" and not any(map(marker.covers, parts)):
                self._store.delete(marker.path)

    def _delete_strays(self, stats: dict[str, Stat]) -> None:
        """Drafts that a crash left behind, and what was set aside once its day has expired."""
        for path, stat in stats.items():
            if path.endswith(".draft") and time.time() - stat.modified > GRACE_SECONDS:
                self._store.delete(path)
            elif (path.startswith(f"{REJECTED}/") or path.endswith(DAMAGED)) and path.count("/") == 2:
                folder, day, name = path.split("/")
                if self._expired(table := name.partition("-")[0] if folder == REJECTED else folder, day):
                    self._store.delete(path)
                    self._log_deletion(path, table)

    def _clock_offset(self) -> float:
        return self._clock() / SECOND - time.monotonic()

    def _watch_clock(self) -> None:
        """After the clock has leapt ahead, every day is kept until someone can put it right."""
        before, self._offset = self._offset, self._clock_offset()
        if self._offset - before > _JUMP_SECONDS:
            self._expire_after = time.monotonic() + _JUMP_SECONDS
            log.warning("The clock leapt ahead by %.0f s. No history expires for an hour.", self._offset - before)

    def _expired(self, table: str, day: str) -> bool:
        if not (days := self._retention.days(table)) or time.monotonic() < self._expire_after:
            return False
        return day < f"{datetime.fromtimestamp(max(0, self._clock() - days * DAY) // SECOND, UTC):%Y-%m-%d}"

    def _log_deletion(self, what: str, table: str) -> None:
        log.info("Deleted %s from history: its retention is %d days.", what, self._retention.days(table))

    def _expire(self, current: list[Part], stats: dict[str, Stat]) -> bool:
        files = [part for part in current if part.kind == "parquet"]
        if not files or (len(files) == 1 and files[0] in self._sifted):
            return False
        if TABLES[files[0].table].unresolved:
            # From the oldest on, a file's worth at a time: a row's earlier states must go no later than it does.
            first = current.index(files[0]) + (files[0] in self._sifted)
            more = next(chunks(current[first:], lambda part: stats[part.path].size, FILE_BYTES, _MOST))
            return self._merge(current[:first] + more, stats, sift=True)
        self._store.write(spanning(current, "expired").path, b"")
        self._log_deletion(f"the {files[0].table} that arrived on {files[0].day}", files[0].table)
        return True

    def _merge(self, parts: list[Part], stats: dict[str, Stat], *, sift: bool = False) -> bool:
        began = time.monotonic()
        # A listing made while files were being added may have missed one, though never one older than it showed.
        target, folder = spanning(parts), f"{parts[0].table}/{parts[0].day}"
        again = (part for each in series(self._store.names(folder)) for part in live(each))
        if [p for p in again if p.stream == target.stream and target.first <= p.first <= target.last] != parts:
            return False
        files = [part.path for part in parts if part.kind == "parquet"]
        large = sum(stats[path].size for path in files) > apart.LARGE_BYTES
        unresolved = TABLES[target.table].unresolved if sift else None
        work = partial(_MERGED, self._store, files, unresolved, _LARGE_ROWS)
        content, dropped = apart.call(self._own_worker if large else self._worker, work)
        if unresolved:
            self._sifted.add(target)
        if dropped:
            self._log_deletion(f"the finished {target.table} that arrived on {target.day}", target.table)
        if content is None:
            self._store.write(spanning(parts, "expired").path, b"")
            return True
        # After so long another leader may have deleted files that a reader of this one would fall back on.
        if time.monotonic() - began < _MERGE_SECONDS:
            self._store.write(target.path, content)
            self.wrote(target.path)
        return True


def plan(sizes: list[int], *, quiet: bool) -> range:
    """Which consecutive files to merge next, if any.

    While a series grows, a merge must be several times the size of its largest file, so that a row is rewritten only
    a few times. Once it is quiet, any neighbours that fit in one file are merged.
    """
    best = range(0)
    for start in range(len(sizes)):
        total = largest = 0
        for stop, size in enumerate(sizes[start : start + _MOST], start + 1):
            total, largest = total + size, max(largest, size)
            if total > FILE_BYTES:
                break
            worth = stop - start >= 2 if quiet else stop - start >= _FEWEST and total >= largest * _GROWTH
            if worth and stop - start > len(best):
                best = range(start, stop)
        if len(best) == _MOST:
            break
    return best
