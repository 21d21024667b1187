"""The types of history's columns, each as SQL and as Arrow. Only a process that asks for the second loads Arrow."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class ColumnType(NamedTuple):
    sql: str
    make: Callable[[Any], Any]
    """Given the pyarrow module, gives its type."""

    @property
    def arrow(self) -> Any:
        import pyarrow

        return self.make(pyarrow)


TEXT = ColumnType("VARCHAR", lambda pa: pa.string())
SHARED = ColumnType("VARCHAR", lambda pa: pa.dictionary(pa.int32(), pa.string()))
"""Text that a request gives once for many spans. It is held once, however long it is."""
JSON = ColumnType("JSON", lambda pa: pa.json_())
BOOLEAN = ColumnType("BOOLEAN", lambda pa: pa.bool_())
INT32 = ColumnType("INTEGER", lambda pa: pa.int32())
INT64 = ColumnType("BIGINT", lambda pa: pa.int64())
UINT32 = ColumnType("UINTEGER", lambda pa: pa.uint32())
UINT64 = ColumnType("UBIGINT", lambda pa: pa.uint64())
FLOAT = ColumnType("DOUBLE", lambda pa: pa.float64())
DATE = ColumnType("DATE", lambda pa: pa.date32())
TIME = ColumnType("TIMESTAMPTZ", lambda pa: pa.timestamp("us", tz="UTC"))


def list_of(item: ColumnType) -> ColumnType:
    return ColumnType(f"{item.sql}[]", lambda pa: pa.list_(item.arrow))


def map_of(key: ColumnType, value: ColumnType) -> ColumnType:
    return ColumnType(f"MAP({key.sql}, {value.sql})", lambda pa: pa.map_(key.arrow, value.arrow))


def struct_of(fields: Mapping[str, ColumnType]) -> ColumnType:
    sql = ", ".join(f'"{name}" {type.sql}' for name, type in fields.items())
    return ColumnType(f"STRUCT({sql})", lambda pa: pa.struct({name: type.arrow for name, type in fields.items()}))


def arrow_schema(columns: Mapping[str, ColumnType]) -> Any:
    import pyarrow

    return pyarrow.schema({name: type.arrow for name, type in columns.items()})
