"""OTLP attributes as JSON text, made a column at a time. Each value keeps its type."""

import base64
import json
from functools import cache
from typing import Any

import numpy as np
import ptars
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import message_factory

from killcord.collector.otlp import decoding

_POOL: Any = decoding.LenientRequest.DESCRIPTOR.file.pool
_Array, _Map = (
    message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"opentelemetry.proto.common.v1.{name}"))
    for name in ("ArrayValue", "KeyValueList")
)
_handler = ptars.HandlerPool([decoding.FLAT_ATTRIBUTE.file]).get_for_message(decoding.FLAT_ATTRIBUTE)
_BACKSLASH, _QUOTE = b'\\"'
_ESCAPES = [json.dumps(chr(byte))[1:-1].encode() for byte in range(_BACKSLASH + 1)]
_GROWTH = np.array([len(escape) - 1 for escape in _ESCAPES])
_ESCAPE_BYTES = 2**19
_ENDS = pa.array(["}", "{}"], pa.string())
_QUOTES = pa.array(["", '"'], pa.string())


@cache
def constant(text: str | None) -> pa.Scalar:
    """pyarrow takes longer to infer the type of a Python value than to run most kernels."""
    return pa.scalar(text, pa.string())


def join(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*(constant(part) if isinstance(part, str) else part for part in (*parts, "")))


def offsets(column: pa.Array) -> np.ndarray:
    """Where each value of a list, string or binary column starts, and where the last one ends."""
    return np.frombuffer(column.buffers()[1], np.int32, len(column) + 1, column.offset * 4)


def relist(lists: pa.ListArray, values: pa.Array) -> pa.ListArray:
    """`values` grouped as the flattened elements of `lists` were."""
    bounds = offsets(lists)
    return pa.ListArray.from_arrays(bounds - bounds[0], values)


class AttributeColumn:
    """A list of encoded attributes for each row. Most repeat exactly, and each distinct one is decoded once."""

    def __init__(self, lists: pa.ListArray) -> None:
        self.rows, self.bounds = len(lists), offsets(lists) - offsets(lists)[0]
        encoded = lists.flatten().dictionary_encode()
        self.places: np.ndarray = encoded.indices.to_numpy()
        """Of each attribute among `keys` and `values`."""
        if len(self.places):
            pairs = _handler.array_to_record_batch(encoded.dictionary)
            self.keys, self.values = pairs.column("key").dictionary_encode(), pairs.column("value")


def objects(attributes: AttributeColumn) -> pa.Array:
    """A JSON object for each row. One `take` lays the texts of all the pairs end to end."""
    if not len(attributes.places):
        return pa.repeat(constant("{}"), attributes.rows)
    pairs, bounds = _pairs(attributes), attributes.bounds
    is_empty = bounds[1:] == bounds[:-1]
    pieces = np.insert(attributes.places, bounds[1:], len(pairs) + is_empty)
    laid = pa.concat_arrays([pairs, _ENDS]).take(pieces)
    rows, data = offsets(laid)[bounds + np.arange(len(bounds))], laid.buffers()[2]
    np.frombuffer(data, np.uint8)[rows[:-1]] = ord("{")  # In place of the first pair's comma.
    return pa.StringArray.from_buffers(attributes.rows, pa.py_buffer(rows), data)


def _pairs(attributes: AttributeColumn) -> pa.Array:
    """Each distinct attribute as `,"key":value`. Strings are most of the bytes, so they are copied only once."""
    keys, values = attributes.keys, attributes.values
    text = values.field("string_value")
    is_string = text.is_valid().cast(pa.int32()).to_numpy()
    others, other_at = [pa.array(["null", ""], pa.string())], is_string.copy()
    for field, convert in _CONVERTERS.items():
        column = values.field(field)
        if column.null_count < len(column):
            places = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
            other_at[places] = sum(map(len, others)) + np.arange(len(places))
            others.append(convert(column.take(places)))
    names, quotes = join(",", strings(keys.dictionary), ":").take(keys.indices), _QUOTES.take(is_string)
    parts = names, quotes, _escaped(text), quotes, pa.concat_arrays(others).take(other_at)
    return pc.binary_join_element_wise(*parts, constant(""), null_handling="replace")


def strings(column: pa.Array) -> pa.Array:
    """A JSON string for each binary value."""
    return join('"', _escaped(column), '"')


def _escaped(column: pa.Array) -> pa.Array:
    """Binary values as the insides of JSON strings. The escaping runs over all their bytes at once."""
    text = as_text(column)
    bounds, data = offsets(text), memoryview(text.buffers()[2] or b"")
    grown, parts, growth = bounds.astype(np.int64), [], np.zeros(len(bounds) + 1, np.int64)
    for start in range(0, bounds[-1], _ESCAPE_BYTES):
        part = bytes(data[start : start + _ESCAPE_BYTES])
        codes = np.frombuffer(part, np.uint8)
        places = np.flatnonzero((codes < 32) | (codes == _QUOTE) | (codes == _BACKSLASH))
        if len(places):
            found = codes[places]
            # The backslash comes first, since the others' escapes contain it.
            for byte in np.flatnonzero(np.bincount(found))[::-1]:
                part = part.replace(bytes([byte]), _ESCAPES[byte])
            low, high = np.searchsorted(bounds, (start, start + len(codes)))
            added = np.concatenate([[0], np.cumsum(_GROWTH[found])])
            grown[low:high] += added[np.searchsorted(places, bounds[low:high] - start)]
            growth[high] += added[-1]
        parts.append(part)
    if not growth.any():
        return text
    grown += np.cumsum(growth[:-1])
    return pa.LargeStringArray.from_buffers(len(text), pa.py_buffer(grown), pa.py_buffer(b"".join(parts))).cast(
        text.type
    )


def _doubles(column: pa.Array) -> pa.Array:
    text = column.cast(pa.string())
    whole = pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))
    text = pc.if_else(whole, join(text, ".0"), text)
    if np.isfinite(column.to_numpy()).all():
        return text
    return pc.replace_substring(pc.if_else(pc.is_nan(column), constant("NaN"), text), "inf", "Infinity")


def _each_distinct(column: pa.Array, parse: Any) -> pa.Array:
    """Arrays, maps and bytes are few and mostly repeat, so Python converts each distinct one."""
    encoded = column.dictionary_encode()
    texts = [_encode(parse(value)) for value in encoded.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(encoded.indices)


def _plain(value: Any) -> Any:
    kind = value.WhichOneof("value")
    return _PLAIN[kind](getattr(value, kind)) if kind in _PLAIN else None


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _bytes(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}


def _array(array: Any) -> list[Any]:
    return [_plain(value) for value in array.values]


def _map(pairs: Any) -> dict[str, Any]:
    return {_text(pair.key): _plain(pair.value) for pair in pairs.values}


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_PLAIN: dict[str, Any] = {
    "string_value": _text,
    "bool_value": bool,
    "int_value": int,
    "double_value": float,
    "bytes_value": _bytes,
    "array_value": _array,
    "kvlist_value": _map,
}
_CONVERTERS: dict[str, Any] = {
    "bool_value": lambda column: column.cast(pa.string()),
    "int_value": lambda column: column.cast(pa.string()),
    "double_value": _doubles,
    "bytes_value": lambda column: _each_distinct(column, _bytes),
    "array_value": lambda column: _each_distinct(column, lambda data: _array(_Array.FromString(data))),
    "kvlist_value": lambda column: _each_distinct(column, lambda data: _map(_Map.FromString(data))),
}


def as_text(column: pa.Array) -> pa.Array:
    """A binary column as strings, with U+FFFD for bytes that are not UTF-8."""
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        values = column.to_pylist()
        return pa.array([None if value is None else value.decode(errors="replace") for value in values], pa.string())
