"""What goes on between this process and a sidecar in the background: kills come in; leases and spans go out."""

import atexit
import os
import time
from contextlib import suppress
from itertools import count, islice
from typing import TYPE_CHECKING
from urllib.parse import quote

from killcord._client.client import Ask, Client, Flow, ask_status
from killcord._client.threads import BackgroundThread, log
from killcord._gate import interruption
from killcord._runs.scope import Scope
from killcord.errors import KillcordError, SidecarRefused, SidecarUnavailable
from killcord.protocol.budget_api import Changes, Decision, EndAgent, EndRun, Renew, Settle

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

    from killcord._gate.reservation import Reservation

MAX_WAITING_SPANS = 20_000
_BATCH = 256
_LONG_POLL = 35.0
_FLUSH_TIMEOUT = 2.0
_numbers = count()


class Link:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._scopes: set[Scope] = set()
        self._reservations: set[Reservation] = set()
        # Both are kept until they are acknowledged. Two threads may send the same one, which does no harm.
        self._unsent: dict[int, tuple[str, Settle | EndAgent | EndRun, float]] = {}
        self._spans: dict[int, tuple[str, ReadableSpan]] = {}
        self._cursor = ""
        self._overflowed = False
        self._listener = BackgroundThread("kills", self._listen, lambda: self._scopes or self._reservations, 0.001)
        self._courier = BackgroundThread(
            "courier", self._deliver, lambda: self._reservations or self._unsent or self._spans, 0.2
        )

    def watch(self, scope: Scope) -> None:
        self._scopes.add(scope)
        self._listener.wake()

    def unwatch(self, scope: Scope) -> None:
        self._scopes.discard(scope)

    def keep(self, reservation: "Reservation") -> None:
        self._reservations.add(reservation)
        self._listener.wake()
        self._courier.wake()

    def drop(self, reservation: "Reservation") -> None:
        self._reservations.discard(reservation)

    def send_later(self, path: str, request: Settle | EndAgent | EndRun, repeat_for: float = 0) -> None:
        self._unsent[next(_numbers)] = path, request, time.monotonic() + repeat_for
        self._courier.wake()

    def export(self, run_id: str, span: "ReadableSpan") -> None:
        if len(self._spans) < MAX_WAITING_SPANS:
            self._spans[next(_numbers)] = run_id, span
            self._courier.wake()
        elif not self._overflowed:
            self._overflowed = True
            log.warning("%d spans are waiting for %s, so newer ones are dropped", len(self._spans), self._client.url)

    def flush(self, run_id: str | None = None, patience: float | None = 0) -> Flow[None]:
        """Send what is waiting, for one run or for all. Whatever the sidecar could not take stays for the next time."""
        waiting = ((key, span) for key, (run, span) in self._spans.copy().items() if run_id in (None, run))
        unsent = self._unsent.copy()
        while batch := dict(islice(waiting, _BATCH)):
            yield from self._send_spans(list(batch.values()), patience)
            for key in batch:
                self._spans.pop(key, None)
        for key, (path, request, repeat_until) in unsent.items():
            if run_id in (None, request.run_id):
                with suppress(SidecarRefused):
                    yield Ask(path, request, Decision, patience, _FLUSH_TIMEOUT)
                if time.monotonic() >= repeat_until:
                    self._unsent.pop(key, None)

    def _send_spans(self, spans: "list[ReadableSpan]", patience: float | None) -> Flow[None]:
        from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

        try:
            yield Ask("/v1/traces", encode_spans(spans).SerializeToString(), None, patience, _FLUSH_TIMEOUT)
        except SidecarUnavailable:
            raise
        except Exception as error:
            # One span that is too large, or cannot be encoded, must not take the others with it.
            if len(spans) > 1 and not (isinstance(error, SidecarRefused) and error.status != 413):
                yield from self._send_spans(spans[: len(spans) // 2], patience)
                yield from self._send_spans(spans[len(spans) // 2 :], patience)
            else:
                log.warning("%d spans could not be sent to %s: %s", len(spans), self._client.url, error)

    def _deliver(self) -> None:
        try:
            self._renew()
            self._client.drive(self.flush())
        except KillcordError:
            time.sleep(1)

    def _renew(self) -> None:
        now = time.monotonic()
        due = [reservation for reservation in list(self._reservations) if now >= reservation.renew_at][:10_000]
        for lease in {reservation.request.lease_seconds for reservation in due}:
            reservations = [reservation for reservation in due if reservation.request.lease_seconds == lease]
            renew = Renew(ids=[reservation.request.id for reservation in reservations], lease_seconds=lease)
            self._client.send(Ask("/v1/calls/renew", renew, patience=0))
            for reservation in reservations:
                reservation.renew_at = now + lease / 3

    def _listen(self) -> None:
        path = f"/v1/kills?after={quote(self._cursor, safe='')}" if self._cursor else "/v1/kills"
        try:
            changes: Changes = self._client.send(Ask(path, None, Changes, patience=0, timeout=_LONG_POLL))
            self._catch_up(None if changes.missed else set(changes.runs))
        except KillcordError:
            time.sleep(0.25)
            return
        if changes.cursor == self._cursor:
            time.sleep(0.02)
        self._cursor = changes.cursor

    def _catch_up(self, changed: set[str] | None) -> None:
        runs: dict[str, dict[Scope, None]] = {}
        for inner in [*self._scopes.copy(), *(reservation.scope for reservation in self._reservations.copy())]:
            for scope in reversed(list(inner.outwards())):
                if changed is None or scope.run_id in changed:
                    runs.setdefault(scope.run_id, {})[scope] = None
        for run_id, scopes in runs.items():
            with suppress(SidecarRefused):
                status = self._client.send(ask_status(run_id, patience=0))
                for scope in scopes:
                    scope.learn(status)
                interruption.interrupt_stopped()

    def leave(self, *, exiting: bool) -> None:
        """Make one attempt to send what is waiting, for a process that may be about to end."""
        if exiting:
            for reservation in list(self._reservations):
                reservation.abandon()
        with suppress(KillcordError):
            self._client.drive(self.flush())

    def forget_parent(self) -> None:
        for inherited in (self._reservations, self._unsent, self._spans):
            inherited.clear()


_links: dict[Client, Link] = {}


def to(client: Client) -> Link:
    return _links.get(client) or _links.setdefault(client, Link(client))


def flush_all(*, exiting: bool = False) -> None:
    for link in list(_links.values()):
        link.leave(exiting=exiting)


def _after_fork() -> None:
    for link in _links.values():
        link.forget_parent()


atexit.register(flush_all, exiting=True)
os.register_at_fork(after_in_child=_after_fork)
