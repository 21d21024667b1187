"""Cuts a file of OTLP into its messages, as it is read. The layout is told by the content, never by the name.

A file is JSON values one after another, protobuf requests one after another, or frames that each have their length
in four bytes before them, as the Collector's file exporter writes. gzip or zstd may be around a file or a frame.
"""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

MAX_MESSAGE_BYTES = 256 << 20
"""For one JSON value, one frame, or one resource's part of a protobuf request."""

_READ_BYTES = 1 << 20
_HEAD_BYTES = 1024
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_RESOURCE_TAG = b"\n"
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_NEXT_VALUE = re.compile(r"\n(?=\{)")
_TOO_LARGE = f"is larger than {MAX_MESSAGE_BYTES >> 20} MiB. Write it as several requests, one a line"


class Message(NamedTuple):
    place: str
    content: Any
    """Protobuf as bytes, or a parsed JSON value."""


class Fault(NamedTuple):
    place: str
    cause: str


def messages(file: BinaryIO, advance: Callable[[int], object] = int) -> Iterator[Message | Fault]:
    """After a fault, reading goes on if the next message can be found. `advance` is told of the bytes read."""
    return _contents(_Source(file, advance), framed=False)


class _Source(io.RawIOBase):
    """A stream that can be peeked at, even if it is a pipe. On an error it ends, and keeps the cause."""

    def __init__(self, stream: Any, advance: Callable[[int], object] = int) -> None:
        self.failure: Exception | None = None
        self.head, self._position = b"", 0
        self._stream, self._advance = stream, advance
        while len(self.head) < _HEAD_BYTES and (more := self._next(_HEAD_BYTES - len(self.head))):
            self.head += more

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # A read that fails gives nothing, so small ones save the most from a file that is cut short.
        size = min(len(buffer), 1 << 16)
        data = self.head[self._position : self._position + size] or self._next(size)
        self._position += len(data)
        self._advance(len(data))
        buffer[: len(data)] = data
        return len(data)

    def _next(self, size: int) -> bytes:
        try:
            return b"" if self.failure else bytes(self._stream.read1(size))
        except (OSError, EOFError, zlib.error) as error:
            self.failure = error
            return b""


def _contents(raw: _Source, *, framed: bool) -> Iterator[Message | Fault]:
    inflated, place = raw, ""
    if raw.head.startswith(_GZIP):
        inflated = _Source(gzip.GzipFile(fileobj=io.BufferedReader(raw)))
    elif raw.head.startswith(_ZSTD):
        inflated = _Source(pa.input_stream(io.BufferedReader(raw), compression="zstd"))
    try:
        for found in _layout(inflated, framed=framed):
            place = f"after {found.place}"
            yield found
    except UnicodeError as error:
        yield Fault(place, f"is not text: {error}")
    if failure := raw.failure or inflated.failure:
        yield Fault(place, f"is damaged or cut short: {failure}")


def _layout(raw: _Source, *, framed: bool) -> Iterator[Message | Fault]:
    head, stream = raw.head, io.BufferedReader(raw)
    if head.startswith(_RESOURCE_TAG) and _BINARY.search(head):
        return _resources(stream)
    if not framed and len(head) >= 4 and head[0] < 9 and head[:3] != b"\0{\0":
        return _frames(stream)
    if head[:2] in (b"PK", b"BZ", b"\xfd7") or head[257:262] == b"ustar":
        return iter([Fault("", "is an archive. Unpack it, and import the folder")])
    return _Values(io.TextIOWrapper(stream, json.detect_encoding(head), "surrogateescape")).read()


def _frames(stream: BinaryIO) -> Iterator[Message | Fault]:
    offset = 0
    while prefix := stream.read(4):
        place, size = f"byte {offset}", int.from_bytes(prefix)
        if size > MAX_MESSAGE_BYTES or len(frame := stream.read(size)) < size or len(prefix) < 4:
            yield Fault(place, f"is cut short, or is not OTLP: a frame of {size:,} bytes should start here")
            return
        for found in _contents(_Source(io.BytesIO(frame)), framed=True):
            yield found._replace(place=place)
        offset += 4 + size


def _resources(stream: BinaryIO) -> Iterator[Message | Fault]:
    """Every OTLP request is a list of resources in field 1, and each resource on its own is a request too."""
    offset = 0
    while header := stream.read(2):
        place = f"byte {offset}"
        while header[-1] > 127 and len(header) < 6 and (more := stream.read(1)):
            header += more
        size = sum((byte & 127) << 7 * position for position, byte in enumerate(header[1:]))
        if not header.startswith(_RESOURCE_TAG) or len(header) < 2 or header[-1] > 127:
            yield Fault(place, "is not OTLP protobuf from here on")
            return
        if size > MAX_MESSAGE_BYTES:
            yield Fault(place, _TOO_LARGE)
            return
        if len(body := stream.read(size)) < size:
            yield Fault(place, f"is cut short: it has {len(body):,} of the {size:,} bytes of a resource")
            return
        yield Message(place, header + body)
        offset += len(header) + size


class _Values:
    """JSON values one after another, whether each has one line or many. A value that is an array gives its items."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream, self._decode = stream, json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def read(self) -> Iterator[Message | Fault]:
        while self._advance(_NOT_SPACE):
            place = f"line {self._line}"
            try:
                value = self._value()
            except json.JSONDecodeError as error:
                yield self._explain(error)
            except RecursionError:
                yield Fault(place, "is nested too deeply")
            except OverflowError:
                yield Fault(place, _TOO_LARGE)
            except UnicodeDecodeError:
                raise
            except UnicodeEncodeError as error:
                line = self._line + error.object.count("\n", 0, error.start)
                near = error.object[max(error.start - 15, 0) : error.start + 15].encode(errors="surrogateescape")
                yield Fault(f"line {line}", f"is not UTF-8, at {near!r}. Save the file as UTF-8")
            except ValueError:
                yield Fault(place, "has a number with thousands of digits")
            else:
                if isinstance(value, list):
                    yield from map(Message, (f"{place}, item {n}" for n in itertools.count(1)), value)
                else:
                    yield Message(place, value)
                continue
            self._advance(_NEXT_VALUE)

    def _value(self) -> Any:
        """Bytes that were not UTF-8 raise `UnicodeEncodeError`, which costs only their own value."""
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token holds a line break, so only an error on the last line can be for want of more text.
                if self._text.find("\n", error.pos) >= 0:
                    raise
                if len(self._text) - self._at > MAX_MESSAGE_BYTES:
                    raise OverflowError from None
                if not self._more():
                    raise
            else:
                if not self._text.isascii():
                    self._text[self._at : end].encode()
                self._move(end)
                return value

    def _explain(self, error: json.JSONDecodeError) -> Fault:
        line = self._line + self._text.count("\n", self._at, error.pos)
        place, found = f"line {line}, column {error.colno}", self._text[error.pos : error.pos + 20]
        if error.pos == self._at:
            return Fault(place, f"is not OTLP, as JSON or as protobuf: it starts {found!r}")
        if found[:1] in ("", "\n") or error.msg.startswith("Unterminated"):
            return Fault(place, f"is cut short: the JSON that starts on line {self._line} does not end")
        start = f" (in the value that starts on line {self._line})" * (line != self._line)
        return Fault(place, f"is not valid JSON{start}: {error.msg.removesuffix(' at')}, at {found!r}")

    def _advance(self, to: re.Pattern[str]) -> bool:
        while not (found := to.search(self._text, self._at)):
            self._move(max(len(self._text) - 1, self._at))
            if not self._more():
                self._move(len(self._text))
                return False
        self._move(found.start())
        return True

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _more(self) -> bool:
        """Read three times as much again, so that a large value is parsed only a few times."""
        pending = len(self._text) - self._at
        if more := self._stream.read(max(min(3 * pending, MAX_MESSAGE_BYTES - pending), _READ_BYTES)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
