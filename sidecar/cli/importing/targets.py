"""Where an import goes: to a running sidecar over HTTP or, when the folder has none, to one in this process."""

import asyncio
import os
import re
import time
from typing import Protocol

import httpx2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from killcord.collector.otlp.errors import RETRY_SECONDS, Malformed
from killcord.protocol import statuses
from killcord.sidecar.cli.operator import Operator
from killcord.sidecar.settings import Settings
from killcord.sidecar.terminal import CommandError
from killcord.storage.database import Unavailable

PATIENCE_SECONDS = 120
_CATCH_UP_SECONDS = 60
_LAG = re.compile(r"^killcord_history_lag_seconds (\S+)$", re.MULTILINE)


class Target(Protocol):
    def send(self, path: str, request: bytes) -> tuple[int, str]:
        """How many spans were refused, and why. Raises `Malformed` if the whole request is."""

    def close(self) -> None:
        """Return once history has what was sent."""


class RunningTarget:
    def __init__(self, operator: Operator, patience: float = PATIENCE_SECONDS) -> None:
        self._operator, self._patience = operator, patience
        self._last_sent: float | None = None

    def send(self, path: str, request: bytes) -> tuple[int, str]:
        reply = self._post(path, request)
        if reply.status_code in (400, 413):
            raise Malformed(f"was refused: {_message(reply)}")
        if not reply.is_success or "protobuf" not in reply.headers.get("content-type", ""):
            self._operator.read(reply)
            raise CommandError(f"{self._operator.url} does not answer as an OTLP receiver.")
        self._last_sent = time.monotonic()
        return _refused(ExportTraceServiceResponse.FromString(reply.content))

    def _post(self, path: str, request: bytes) -> httpx2.Response:
        """Waits out back-pressure and, once the sidecar has answered, a restart."""
        until = time.monotonic() + self._patience
        while True:
            try:
                headers = {"Content-Type": "application/x-protobuf"}
                reply = self._operator.send("POST", path, content=request, headers=headers)
            except CommandError:
                if self._last_sent is None or time.monotonic() > until:
                    raise
                time.sleep(RETRY_SECONDS)
                continue
            if reply.status_code not in statuses.UNAVAILABLE:
                return reply
            if time.monotonic() > until:
                raise CommandError(f"The sidecar has been busy for {self._patience:g} s: {_message(reply)}")
            wait = reply.headers.get("retry-after", "")
            time.sleep(min(int(wait), self._patience) if wait.isdecimal() else RETRY_SECONDS)

    def close(self) -> None:
        while self._last_sent and (waited := time.monotonic() - self._last_sent) < _CATCH_UP_SECONDS:
            try:
                lag = _LAG.search(self._operator.send("GET", "/metrics").text)
            except CommandError:
                return
            if not lag or float(lag[1]) < waited:
                return
            time.sleep(0.2)


class InProcessTarget:
    """It listens on no port and does no housekeeping, as the folder's usual policy and retention are not known here."""

    def __init__(self, settings: Settings) -> None:
        from killcord.sidecar.assembly import Assembly

        self._umask = os.umask(0o077)
        self._sidecar, self._runner = Assembly(settings), asyncio.Runner()
        self._signals = {signal.path: signal for signal in self._sidecar.receiver.signals}
        self._unflushed = 0

    def send(self, path: str, request: bytes) -> tuple[int, str]:
        sidecar = self._sidecar
        try:
            answer = self._runner.run(sidecar.receiver.export(self._signals[path], request))
            self._unflushed += len(request)
            if self._unflushed > 16 << 20:
                sidecar.history.flush()
                sidecar.db.maintain()
                self._unflushed = 0
        except Unavailable as error:
            raise CommandError(str(error)) from error
        return _refused(ExportTraceServiceResponse.FromString(answer.response.SerializeToString()))

    def close(self) -> None:
        self._runner.close()
        self._sidecar.close()
        os.umask(self._umask)


def _refused(response: ExportTraceServiceResponse) -> tuple[int, str]:
    """Every signal's response has the layout of this one. Lines after the first tell of kills."""
    return response.partial_success.rejected_spans, response.partial_success.error_message.partition("\n")[0]


def _message(reply: httpx2.Response) -> str:
    return statuses.otlp_message(reply.content) or reply.reason_phrase
