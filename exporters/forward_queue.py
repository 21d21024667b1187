"""Batches of OTLP requests that wait on this sidecar's disk, one file per batch, within a fixed size."""

import gzip
import re
import shutil
import threading
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from killcord.storage import disk

KEEP_FREE_BYTES = 256 * 2**20
"""The ledger may be on the same disk, and must not run out of room because another backend is down."""
_BLOCK = 4096
_NAME = re.compile(r"([0-9]{20})-([1-9][0-9]*)\.batch")


class ForwardBatch(msgspec.Struct, array_like=True):
    """Protobuf messages merge when joined, so the requests of a batch are also one request."""

    sizes: list[int]
    gzipped: bytes

    @classmethod
    def of(cls, requests: list[bytes]) -> Self:
        return cls([len(request) for request in requests], gzip.compress(b"".join(requests), compresslevel=1))

    def requests(self) -> list[bytes]:
        joined = gzip.decompress(self.gzipped)
        return [joined[start:end] for start, end in pairwise(accumulate(self.sizes, initial=0))]


class QueuedFile(NamedTuple):
    number: int
    requests: int

    @property
    def name(self) -> str:
        return f"{self.number:020}-{self.requests}.batch"


class ForwardQueue:
    """Safe for one thread that adds and another that takes. Whatever else is in the folder is left alone."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for draft in folder.glob("*.draft"):
            _delete(draft)
        self._folder = folder
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._sizes = {
            QueuedFile(*map(int, name.groups())): _on_disk(path.stat().st_size)
            for path in sorted(folder.iterdir())
            if (name := _NAME.fullmatch(path.name)) and path.is_file()
        }
        self._last = max((entry.number for entry in self._sizes), default=0)
        self.bytes = sum(self._sizes.values())

    def add(self, batch: ForwardBatch) -> int:
        """Keep the batch, and return how many requests were dropped, oldest first, for lack of room."""
        content = msgspec.msgpack.encode(batch)
        size = _on_disk(len(content))
        room = min(self._max_bytes, self.bytes + shutil.disk_usage(self._folder).free - KEEP_FREE_BYTES)
        if size > room:
            return len(batch.sizes)
        dropped = 0
        while self.bytes + size > room and (oldest := self.first()):
            dropped += oldest.requests if self.remove(oldest) else 0
        with self._lock:
            self._last += 1
            entry = QueuedFile(self._last, len(batch.sizes))
        draft = self._folder / f"{entry.number}.draft"
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                disk.sync(file.fileno())
            draft.replace(self._folder / entry.name)
        finally:
            _delete(draft)
        with self._lock:
            self._sizes[entry] = size
            self.bytes += size
        return dropped

    def first(self) -> QueuedFile | None:
        with self._lock:
            return next(iter(self._sizes), None)

    def read(self, entry: QueuedFile) -> ForwardBatch:
        return msgspec.msgpack.decode((self._folder / entry.name).read_bytes(), type=ForwardBatch)

    def send_to_back(self, entry: QueuedFile) -> None:
        with self._lock:
            if entry in self._sizes:
                self._sizes[entry] = self._sizes.pop(entry)

    def remove(self, entry: QueuedFile) -> bool:
        """False if it had already gone."""
        _delete(self._folder / entry.name)
        with self._lock:
            size = self._sizes.pop(entry, 0)
            self.bytes -= size
        return size > 0


def _delete(path: Path) -> None:
    """A file that cannot be deleted must not hold up the queue. At worst it is sent again after a restart."""
    with suppress(OSError):
        path.unlink()


def _on_disk(size: int) -> int:
    return (size // _BLOCK + 1) * _BLOCK
