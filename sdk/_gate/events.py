"""Reading a stream of server-sent events as it passes, and keeping its end back until the call is settled."""

import re

from killcord._gate.reading import Reading
from killcord._gate.requests import ModelRequest
from killcord._gate.values import parse

_BLANK_LINE = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_NULL_USAGE = re.compile(rb',\s*"usage":\s*null(?=\s*(?:\}\s*$|,\s*"(?:obfuscation|choices)"))')


class EventReader:
    def __init__(self, request: ModelRequest, reading: Reading) -> None:
        self._request = request
        self._reading = reading
        self._partial = bytearray()
        self._ending = bytearray()

    def feed(self, data: bytes) -> bytes:
        """What the caller may see now: whole events, up to the one that finishes the reply."""
        searched = max(0, len(self._partial) - 3)
        self._partial += data
        ends = [match.end() for match in _BLANK_LINE.finditer(self._partial, searched)]
        passed = bytearray()
        start = 0
        for end in ends:
            event = self._read(bytes(self._partial[start:end]))
            finishing = self._reading.ended or self._reading.finished >= self._request.choices
            (self._ending if finishing else passed).extend(event)
            start = end
        del self._partial[:start]
        return bytes(passed)

    def rest(self) -> bytes:
        """All that was kept back. Call it when the reply has ended, or the stream has."""
        tail = bytes(self._partial)
        return bytes(self._ending) + (tail if self._reading.ended else self._read(tail))

    def _read(self, event: bytes) -> bytes:
        data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")).strip()
        if data == b"[DONE]":
            self._reading.ended = True
        elif data and isinstance(payload := parse(data), dict):
            self._request.api.read(self._reading, payload)
            if self._request.adds_usage and "usage" in payload:
                # The caller did not ask for usage, and may not expect a chunk with no choices.
                if payload["usage"] is None:
                    return _NULL_USAGE.sub(b"", event, 1)
                return event if payload.get("choices") else b""
        return event
