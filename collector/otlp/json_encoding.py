"""OTLP's JSON as protobuf. It differs from protobuf's own JSON mapping, in which ids are base64 and not hex."""

import base64
import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from killcord.collector.otlp.errors import Malformed

Convert = Callable[[Any], Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
_BAD_VALUE = (TypeError, ValueError, AttributeError, KeyError, ArithmeticError)
_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
    FieldDescriptor.CPPTYPE_INT64: (-(2**63), 2**63 - 1),
    FieldDescriptor.CPPTYPE_UINT32: (0, 2**32 - 1),
    FieldDescriptor.CPPTYPE_UINT64: (0, 2**64 - 1),
}
UNREADABLE = "killcord.unreadable: "
"""An unreadable span is replaced by one with no id, whose name is this prefix and the reason."""


def to_protobuf(body: bytes, request_type: type[Message]) -> bytes:
    return _encode(lambda: json.loads(body), request_type)


def document_to_protobuf(document: object, request_type: type[Message]) -> bytes:
    """Of JSON that is already parsed."""
    return _encode(lambda: document, request_type)


def _encode(document: Callable[[], object], request_type: type[Message]) -> bytes:
    try:
        return request_type(**_message(request_type.DESCRIPTOR)(document())).SerializeToString()
    except (*_BAD_VALUE, RecursionError) as error:
        raise Malformed(f"The body is not OTLP JSON: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return _text(f"{'.'.join(reversed(getattr(error, '__notes__', [])))} {error}".strip()[:300])


@cache
def _message(descriptor: Descriptor) -> Convert:
    """Turns a JSON object into the arguments of this message's constructor, and ignores fields that it lacks."""
    fields: dict[str, tuple[str, Convert]] = {}

    def convert(value: dict[str, Any]) -> dict[str, Any]:
        if not fields:
            # Filled on first use, as message types contain each other.
            converters = [(field, _field(field)) for field in descriptor.fields]
            fields.update({key: (f.name, each) for f, each in converters for key in (f.name, f.json_name)})
        if type(value) is not dict:
            raise TypeError("is not an object")
        arguments = {}
        for key, item in value.items():
            if item is not None and key in fields:
                name, each = fields[key]
                try:
                    arguments[name] = each(item)
                except _BAD_VALUE as error:
                    error.add_note(key)
                    raise
        return arguments

    def convert_span(value: dict[str, Any]) -> dict[str, Any]:
        try:
            return convert(value)
        except _BAD_VALUE as error:
            return {"name": UNREADABLE + _explain(error)}

    return convert_span if descriptor.name == "Span" else convert


def _field(field: FieldDescriptor) -> Convert:
    each = _value(field)
    if field.default_value != []:
        return each

    def convert_list(items: list[Any]) -> list[Any]:
        if type(items) is not list:
            raise TypeError("is not an array")
        return list(map(each, items))

    return convert_list


def _value(field: FieldDescriptor) -> Convert:
    if field.message_type:
        return _message(field.message_type)
    if field.enum_type:
        names, number = field.enum_type.values_by_name, _integer(*_RANGES[field.CPPTYPE_INT32])
        return lambda value: names[value].number if value in names else number(value)
    if field.cpp_type in _RANGES:
        return _integer(*_RANGES[field.cpp_type])
    if field.type == field.TYPE_BYTES:
        return _hex if field.name.endswith("_id") else lambda value: base64.urlsafe_b64decode(value + "==")
    converters: dict[int, Convert] = {field.TYPE_STRING: _text, field.TYPE_BOOL: _boolean}
    return converters.get(field.type, float)


def _integer(least: int, most: int) -> Convert:
    def convert(value: Any) -> int:
        """A number out of range is brought into it: an absurd time or count must not cost the span."""
        try:
            number = int(value)
        except ValueError:
            number = int(min(max(Decimal(value), Decimal(least)), Decimal(most))) if _is_number(value) else int(value)
        return number if least <= number <= most else min(max(number, least), most)

    return convert


def _is_number(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?([eE][+-]?\d{1,4})?", value) is not None


def _text(value: str) -> str:
    if type(value) is not str:
        raise TypeError("is not a string")
    return value if value.isascii() else _SURROGATE.sub("\ufffd", value)


def _boolean(value: Any) -> bool:
    if type(value) is not bool:
        raise TypeError("is not true or false")
    return value


def _hex(value: str) -> bytes:
    try:
        return bytes.fromhex(value)
    except ValueError:
        raise ValueError("is not hex digits, which OTLP's JSON uses for ids where protobuf's uses base64") from None
