"""Reads the body of a request to the mock provider, however it was sent."""

import json
import zlib
from collections.abc import Mapping
from email import message_from_bytes
from email.message import Message
from io import BufferedIOBase
from typing import Any


def read(file: BufferedIOBase, headers: Mapping[str, str]) -> bytes:
    if "chunked" not in headers.get("transfer-encoding", "").lower():
        return _exactly(file, int(headers.get("content-length", 0)))
    chunks = []
    while size := _chunk_size(file):
        chunks.append(_exactly(file, size + 2)[:size])
    while file.readline().strip():  # trailers
        pass
    return b"".join(chunks)


def _chunk_size(file: BufferedIOBase) -> int:
    if not (line := file.readline()).endswith(b"\n"):
        raise ConnectionResetError
    return int(line.partition(b";")[0], 16)


def _exactly(file: BufferedIOBase, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise ConnectionResetError
    return data


def parse(data: bytes, headers: Mapping[str, str]) -> dict[str, Any]:
    """A JSON object, or the text fields of a multipart form. Anything else gives an empty dict."""
    try:
        if headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            data = zlib.decompress(data, wbits=47)  # either header
        if (content_type := headers.get("content-type", "")).lower().startswith("multipart/"):
            return _fields(message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + data))
        body = json.loads(data)
    except (ValueError, RecursionError, zlib.error):
        return {}
    return body if isinstance(body, dict) else {}


def _fields(form: Message) -> dict[str, Any]:
    fields = {}
    for part in form.walk():
        name, value = part.get_param("name", header="content-disposition"), part.get_payload(decode=True)
        if isinstance(name, str) and isinstance(value, bytes) and part.get_filename() is None:
            fields[name] = value.decode(errors="replace")
    return fields
