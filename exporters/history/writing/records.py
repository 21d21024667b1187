"""Converts ledger records to columns, and picks each record's latest state."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from hashlib import blake2b
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple

from killcord.exporters.history.files.tables import REPEATS, Table
from killcord.storage.queues.batches import chunks
from killcord.storage.tables import columns as types

STANDING = ["_key", "received_at", "_deleted"]
"""The columns that `standing` reads."""

TIME = types.TIME.arrow
_DECODE_BYTES = 2**19
_INT64 = np.iinfo(np.int64)
_KEY = blake2b(digest_size=8)


def record_table(table: Table, blobs: Sequence[bytes], batch: int, blank: Collection[str] = ()) -> pa.Table:
    """Every state in these outbox rows, in order, with the fields in `blank` left null."""
    decode = _decoder(table).decode
    pieces = []
    for group in chunks(blobs, len, _DECODE_BYTES):
        records = [astuple(record) for blob in group for record in decode(blob)]
        if not (count := len(records)):
            continue
        fields = list(zip(*records, strict=True))
        columns = {
            name: pa.nulls(count, type) if field in blank else _array(values, type)
            for (field, name, _), type, values in zip(table.columns, table.schema.types, fields, strict=False)
        }
        if "started_at" in columns:
            days = columns["started_at"].to_numpy(zero_copy_only=False).astype("datetime64[D]")
            columns["day"] = pa.array(days, from_pandas=True)
        columns |= {
            "_key": _keys(fields[0]),
            "_batch": np.full(count, batch),
            "_revises": np.ones(count, bool),
        }
        pieces.append(pa.record_batch(columns, schema=table.schema))
    return pa.Table.from_batches(pieces, table.schema)


def standing(rows: pa.Table, watermark: int) -> np.ndarray:
    """Which rows to keep, given oldest first: the last state of each record.

    A deletion is dropped if the record was received after `watermark`, since no earlier file has that record.
    """
    keys, received = rows["_key"].to_numpy(), received_us(rows)
    # Most records have one state, and a plain sort is twenty times as quick as one that gives positions.
    in_order = np.sort(keys)
    is_repeated = pc.is_in(rows["_key"], pa.array(in_order[1:][in_order[1:] == in_order[:-1]]))
    repeated = np.flatnonzero(is_repeated.to_numpy())
    order = repeated[np.lexsort((keys[repeated], received[repeated]))]
    keys, times = keys[order], received[order]
    keep = np.ones(len(rows), bool)
    keep[order[:-1]] = (keys[1:] != keys[:-1]) | (times[1:] != times[:-1])
    keep &= (received <= watermark) | ~rows["_deleted"].to_numpy()
    return keep


def flag_revisions(rows: pa.Table, watermark: int) -> pa.Table:
    """Mark the rows that may supersede one in an earlier file, so that a query need compare only those."""
    flags = pa.array(received_us(rows) <= watermark)
    if REPEATS in rows.schema.names:
        flags = pc.or_(flags, rows[REPEATS].fill_null(False))
    return rows.set_column(rows.schema.get_field_index("_revises"), "_revises", flags)


def received_us(rows: pa.Table) -> np.ndarray:
    times: np.ndarray = rows["received_at"].to_numpy().view(np.int64)
    return times


@cache
def _decoder(table: Table) -> msgspec.msgpack.Decoder[list[Any]]:
    return msgspec.msgpack.Decoder(list[table.record])  # type: ignore[name-defined]


def _keys(ids: Iterable[str]) -> np.ndarray:
    digests = []
    for record_id in ids:
        (digest := _KEY.copy()).update(record_id.encode())
        digests.append(digest.digest())
    return np.frombuffer(b"".join(digests), "<i8")


def _array(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    if values[0] is None and values.count(None) == len(values):
        return pa.nulls(len(values), type)
    try:
        if type == TIME:
            return pa.array(values, pa.timestamp("ns", "UTC")).cast(TIME, safe=False)
        return pa.array(values, type)
    except OverflowError:
        unit = 1000 if type == TIME else 1
        return pa.array([None if value is None else min(value // unit, _INT64.max) for value in values], type)
