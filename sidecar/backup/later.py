"""Reads what history got after a given batch, as the records that the ledger wrote."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from killcord.exporters.history import views
from killcord.exporters.history.files.parts import Part, readable
from killcord.exporters.history.files.store import Store
from killcord.exporters.history.files.tables import TABLES
from killcord.exporters.history.reader import open_files, path_list
from killcord.storage.database import Row
from killcord.storage.tables.columns import TIME

SLICE = 500
"""How many rows one transaction brings back."""


class Later:
    """Reads one ledger's rows, or with `others` those of all the rest. `every`, `changed` and `among` return SQL."""

    def __init__(self, store: Store, stream: str, after: int, scratch: Path, *, others: bool = False) -> None:
        self._store, self._stream, self._after, self._others = store, stream, after, others
        self._connection, self._root = open_files(store)
        self._connection.execute(f"SET TimeZone = 'UTC'; SET temp_directory = {views.literal(str(scratch))}")
        self._listed: dict[str, list[Part]] = {}

    def close(self) -> None:
        self._connection.close()

    def _parts(self, table: str) -> list[Part]:
        if table not in self._listed:
            every = readable(self._store.names(table))
            self._listed[table] = [part for part in every if (part.stream != self._stream) == self._others]
        return self._listed[table]

    def _newer(self, table: str) -> list[Part]:
        return [part for part in self._parts(table) if part.last > self._after]

    def first_day(self, table: str) -> str:
        """The earliest day on which a row arrived that has changed since."""
        return min((part.day for part in self._newer(table)), default="9999-12-31")

    def _standing(self, table: str, parts: list[Part]) -> str:
        sql = views.rows(TABLES[table], path_list(self._root, parts)) if parts else views.no_rows(TABLES[table])
        return f"({sql})"

    def every(self, table: str, since: str = "") -> str:
        """All rows, changed or not, that arrived on this day or later."""
        return self._standing(table, [part for part in self._parts(table) if part.day >= since])

    def _keys(self, table: str) -> str:
        paths = path_list(self._root, self._newer(table))
        scan = f"read_parquet({paths}, union_by_name = true, hive_partitioning = false)"
        return f"(SELECT {TABLES[table].id_column}, received_at FROM {scan} WHERE _batch > {self._after})"

    def changed(self, table: str) -> str:
        """The rows that have changed since, each in its last state."""
        rows = self._standing(table, parts := self._newer(table))
        if not parts:
            return rows
        return f"(FROM {rows} SEMI JOIN {self._keys(table)} USING ({TABLES[table].id_column}, received_at))"

    def among(self, ids: Collection[str]) -> str:
        """For `IN`. It stands until the next call."""
        self._connection.register("wanted", pa.table({"id": pa.array(list(ids), pa.string())}))
        return "(FROM wanted)"

    def keys(self, table: str, ids: Collection[str]) -> set[tuple[str, int]]:
        """Those of these rows that have changed or been deleted since, each with its arrival in microseconds."""
        if not self._newer(table):
            return set()
        column = TABLES[table].id_column
        sql = f"SELECT {column}, epoch_us(received_at) FROM {self._keys(table)} WHERE {column} IN {self.among(ids)}"
        return {row for rows in self.slices(sql) for row in rows}

    def slices(self, sql: str) -> Iterator[list[Row]]:
        result = self._connection.execute(sql)
        while rows := result.fetchmany(SLICE):
            yield rows


def packed(table: str) -> str:
    """SQL for a row as one value, which `unpack` turns into its record."""
    columns = (
        "false" if field == "deleted" else f'epoch_us("{name}") * 1000' if type == TIME else f'"{name}"'
        for field, name, type in TABLES[table].columns
    )
    return f"row({', '.join(columns)})"


def unpack(table: str, values: Sequence[Any]) -> Any:
    kind, defaults = _shape(table)
    record = kind(*values)
    # A column that was added after the file was written is null.
    for name, default in defaults:
        if getattr(record, name) is None:
            setattr(record, name, default)
    return record


@cache
def _shape(table: str) -> tuple[Any, list[tuple[str, Any]]]:
    kind: Any = TABLES[table].record
    fields = msgspec.structs.fields(kind)
    blank = kind(*(None for field in fields if field.required))
    return kind, [(field.name, default) for field in fields if (default := getattr(blank, field.name)) is not None]
