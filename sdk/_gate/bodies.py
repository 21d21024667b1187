"""Reading a body that is compressed, or is a form."""

import re
import zlib
from collections.abc import Callable
from functools import lru_cache

from killcord._gate.target import Headers
from killcord._gate.values import Json, parse

MAX_DECOMPRESSED = 256 << 20
_ZLIB = ("gzip", "x-gzip", "deflate")
_EITHER_HEADER = zlib.MAX_WBITS | 32
_FORM_FIELD = re.compile(rb'form-data; name="(\w{1,64})(?:\[\])?"(?:\r\n\r\n([^\r]{0,32000})\r)?')


class UnreadableBody(Exception):
    """The body is damaged or too large, or its coding is not one that can be read here."""


@lru_cache(64)
def readable(accept_encoding: str) -> str:
    """An Accept-Encoding header, less the codings in which the gate could not read a reply as it passes."""
    offered = accept_encoding.split(",")
    kept = [coding for coding in offered if coding.partition(";")[0].strip().lower() in (*_ZLIB, "identity")]
    return ",".join(kept).strip() or "identity"


def coding_of(headers: Headers) -> str:
    return headers.get("content-encoding", "").strip().lower().removeprefix("identity")


def decompressor(coding: str) -> Callable[[bytes], bytes]:
    """Takes a body's pieces in order."""
    state = zlib.decompressobj(_EITHER_HEADER)

    def decompress(piece: bytes) -> bytes:
        try:
            data = state.decompress(piece, MAX_DECOMPRESSED)
        except zlib.error as error:
            raise UnreadableBody(f"the body is not {coding}") from error
        if state.unconsumed_tail:
            raise UnreadableBody("the body is too large once it is decompressed")
        return data

    return decompress


def decompressed(data: bytes, headers: Headers) -> bytes:
    if not (coding := coding_of(headers)):
        return data
    if coding in _ZLIB:
        return decompressor(coding)(data)
    try:
        # The proxy has it, and needs it for Codex.
        import pyarrow

        stream = pyarrow.input_stream(pyarrow.py_buffer(data), coding.replace("br", "brotli"))
        plain: bytes = stream.read(MAX_DECOMPRESSED)
        if not stream.read(1):
            return plain
    except (ImportError, OSError, ValueError) as error:
        raise UnreadableBody(f"the body is not readable as {coding}") from error
    raise UnreadableBody("the body is too large once it is decompressed")


def form_fields(data: bytes) -> Json:
    """The first line of each field. A file is None."""
    fields = ((found[1].decode(), found[2]) for found in _FORM_FIELD.finditer(data))
    return {name: text and (parse(text) if text.isdigit() else text.decode(errors="replace")) for name, text in fields}
