"""Passes stored spans on to another OTLP/HTTP backend, which no decision ever waits for."""

import gzip
import logging
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from prometheus_client import CollectorRegistry, Counter, Gauge

from killcord.exporters.destination import Destination
from killcord.exporters.forward_queue import ForwardBatch, ForwardQueue, QueuedFile
from killcord.storage.database import Clock
from killcord.storage.queues.batches import chunks

log = logging.getLogger(__name__)

MAX_QUEUE_BYTES = 2**30
BATCH_BYTES = 2**20
_ROUND_SECONDS = 1
_HEADERS = {"Content-Type": "application/x-protobuf", "Content-Encoding": "gzip"}
_TOO_LARGE = 413
_REFUSED = (400, _TOO_LARGE, 422)
"""Statuses for which a retry cannot help. 401 and 404 are not here: a key or path can be fixed, so spans wait."""


class Forwarder:
    """Raises ValueError, with a message for the operator, if the URL or a header is malformed."""

    def __init__(
        self,
        folder: Path,
        url: str,
        headers: Mapping[str, str] | None,
        registry: CollectorRegistry,
        *,
        max_bytes: int = MAX_QUEUE_BYTES,
        clock: Clock = time.monotonic_ns,
    ) -> None:
        if (parts := urlsplit(url)).path in ("", "/"):
            url = parts._replace(path="/v1/traces").geturl()
        self._destination = Destination("forwarding backend", url, headers or {}, clock)
        self._queue = ForwardQueue(folder, max_bytes)
        requests = Counter(
            "killcord_forward_requests",
            "OTLP requests that left the forwarding queue: sent, refused in whole or part by the backend, or dropped.",
            ["result"],
            registry=registry,
        )
        self._sent, self._refused, self._dropped = map(requests.labels, ("sent", "refused", "dropped"))
        self._failures = Counter(
            "killcord_forward_failures", "Tries at forwarding that failed and will be made again.", registry=registry
        )
        waiting = Gauge("killcord_forward_queue_bytes", "Disk taken by spans waiting to go on.", registry=registry)
        waiting.set_function(lambda: self._queue.bytes)

    def enqueue(self, requests: list[bytes]) -> None:
        """Keep ExportTraceServiceRequests for `send`. A failing disk is counted, so that history goes on."""
        for group in chunks(filter(None, requests), len, BATCH_BYTES):
            self._keep(group)

    def _keep(self, requests: list[bytes]) -> None:
        try:
            self._dropped.inc(self._queue.add(ForwardBatch.of(requests)))
        except OSError as error:
            self._dropped.inc(len(requests))
            log.error("Spans could not be queued for forwarding: %s", error)

    def send(self) -> bool:
        """Send what waits, for about a second at most, and return whether more can go. Call it from one thread."""
        end = time.monotonic() + _ROUND_SECONDS
        while not self._destination.paused and (entry := self._queue.first()):
            if time.monotonic() > end:
                return True
            self._send(entry)
        return False

    def _send(self, entry: QueuedFile) -> None:
        try:
            batch = self._queue.read(entry)
        except (FileNotFoundError, msgspec.DecodeError):
            if self._queue.remove(entry):
                self._dropped.inc(entry.requests)
                log.error("The forwarding queue's file %s is missing or damaged, and was passed over.", entry.name)
            return
        except OSError:
            # It may be readable later. Meanwhile the others go first.
            self._queue.send_to_back(entry)
            raise
        answer = self._destination.post(batch.gzipped, _HEADERS)
        if answer.ok:
            (self._refused if _partly_refused(answer.body) else self._sent).inc(entry.requests)
        elif answer.status in _REFUSED:
            # Halving finds the one request at fault, or a size that the backend takes.
            halves = _halves(batch, within_request=answer.status == _TOO_LARGE)
            for half in halves:
                self._keep(half)
            if not halves:
                self._refused.inc(entry.requests)
        else:
            self._failures.inc()
            self._destination.pause(answer)
            if answer.status == 500:
                self._queue.send_to_back(entry)
            return
        self._queue.remove(entry)


def _partly_refused(reply: bytes) -> bool:
    try:
        return ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans > 0
    except DecodeError:
        return False


def _halves(batch: ForwardBatch, *, within_request: bool) -> list[list[bytes]]:
    """Nothing when the batch cannot be divided."""
    try:
        requests = batch.requests()
        if middle := len(requests) // 2:
            return [requests[:middle], requests[middle:]]
        return [[half] for half in _halve_request(requests[0])] if within_request else []
    except (DecodeError, gzip.BadGzipFile, zlib.error, EOFError):
        return []


def _halve_request(request: bytes) -> list[bytes]:
    first, second = ExportTraceServiceRequest.FromString(request), ExportTraceServiceRequest.FromString(request)
    mine, theirs = first.resource_spans, second.resource_spans
    for inner in ("scope_spans", "spans"):
        if len(mine) == 1 and inner in mine[0].DESCRIPTOR.fields_by_name:
            mine, theirs = getattr(mine[0], inner), getattr(theirs[0], inner)
    if not (middle := len(mine) // 2):
        return []
    del mine[middle:], theirs[:middle]
    return [first.SerializeToString(), second.SerializeToString()]
