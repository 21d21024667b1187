"""A transaction on PostgreSQL. It makes a round trip only when it needs an answer."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from killcord.storage.database import Lock, Row, Tx
from killcord.storage.postgres.pipeline import Pipeline

_BRIEFLY = ("SET LOCAL lock_timeout = '250ms'", "SET LOCAL plan_cache_mode = force_generic_plan")
"""Brief work finds its rows by their keys. The server would plan each search of a few keys anew, to no gain."""


@lru_cache(maxsize=4096)
def lock_key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


class PostgresTx(Tx):
    def __init__(self, pipeline: Pipeline, space: str, now: int) -> None:
        super().__init__(now)
        self._pipeline, self._space = pipeline, space
        self._held: set[int] = set()
        self._waits_briefly = False

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        return self._pipeline.result(self._pipeline.add(sql, params)).command_tuples or 0

    def write(self, sql: str, params: Sequence[Any] = ()) -> None:
        self._pipeline.add(sql, params, typed=False)

    def many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        for row in rows:
            self._pipeline.add(sql, row)

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Row]:
        return self.ask(sql, params)()

    def rows_in(self, sql: str, values: Iterable[Any], params: Sequence[Any] = ()) -> list[Row]:
        return self.ask_in(sql, list(values), params)()

    def ask(self, sql: str, params: Sequence[Any] = ()) -> Callable[[], list[Row]]:
        return partial(self._pipeline.rows, self._pipeline.add(sql, params))

    def ask_in(self, sql: str, values: Collection[Any], params: Sequence[Any] = ()) -> Callable[[], list[Row]]:
        """With an array, one plan serves any number of values."""
        return self.ask(sql.replace("IN ({})", "= ANY(?)"), [*params, list(values)]) if values else list

    def lock(self, kind: Lock, keys: Collection[str] = ("",)) -> None:
        if wanted := {lock_key(self._space, kind.value, key) for key in keys} - self._held:
            self._held |= wanted
            listed = "{" + ",".join(map(str, sorted(wanted))) + "}"
            self.write("SELECT count(pg_advisory_xact_lock(key)) FROM unnest(?::bigint[]) AS key", (listed,))

    def share(self, kind: Lock) -> None:
        self.write("SELECT pg_advisory_xact_lock_shared(?::bigint)", (lock_key(self._space, kind.value, ""),))

    def try_lock(self, kind: Lock, keys: Collection[str]) -> bool:
        listed = "{" + ",".join(str(lock_key(self._space, kind.value, key)) for key in keys) + "}"
        return not self.rows(
            "SELECT 1 FROM unnest(?::bigint[]) AS key WHERE NOT pg_try_advisory_xact_lock(key)", (listed,)
        )

    def wait_briefly(self) -> None:
        self._waits_briefly = True
        for setting in _BRIEFLY:
            self.write(setting)

    def start_over(self) -> None:
        for done in (self._held, self.counts, self.notices, self.after_commit):
            done.clear()
        self.write("ROLLBACK AND CHAIN")
        if self._waits_briefly:
            self.wait_briefly()
