"""What goes on between this process and a sidecar in the background: kills come in; leases and spans go out."""

import atexit
import os
import time
from contextlib import suppress
from itertools import count, islice
from typing import TYPE_CHECKING
from urllib.parse import quote

from killcord._client.client import Ask, Client, Flow, ask_status
from killcord._client.threads import Worker, log
from killcord._gate import interruption
from killcord._runs.scope import Scope
from killcord.errors import KillcordError, SidecarRefused, SidecarUnavailable
from killcord.protocol.budget_api import Changes, Decision, EndAgent, EndRun, Renew, Settle

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

    from killcord._gate.reservation import Hold

MAX_WAITING_SPANS = 20_000
_BATCH = 256
_LONG_POLL = 35.0
_FLUSH_TIMEOUT = 2.0
_numbers = count()


class Link:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._scopes: set[Scope] = set()
        self._holds: set[Hold] = set()
        # Both are kept until they are acknowledged. Two threads may send the same one, which does no harm.
        self._letters: dict[int, tuple[str, Settle | EndAgent | EndRun, float]] = {}
        self._spans: dict[int, tuple[str, ReadableSpan]] = {}
        self._cursor = ""
        self._overflowed = False
        self._listener = Worker("kills", self._listen, lambda: self._scopes or self._holds, 0.001)
        self._courier = Worker("courier", self._deliver, lambda: self._holds or self._letters or self._spans, 0.2)

    def watch(self, scope: Scope) -> None:
        self._scopes.add(scope)
        self._listener.wake()

    def unwatch(self, scope: Scope) -> None:
        self._scopes.discard(scope)

    def keep(self, hold: "Hold") -> None:
        self._holds.add(hold)
        self._listener.wake()
        self._courier.wake()

    def drop(self, hold: "Hold") -> None:
        self._holds.discard(hold)

    def send_later(self, path: str, request: Settle | EndAgent | EndRun, repeat_for: float = 0) -> None:
        self._letters[next(_numbers)] = path, request, time.monotonic() + repeat_for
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
        letters = self._letters.copy()
        while batch := dict(islice(waiting, _BATCH)):
            yield from self._send_spans(list(batch.values()), patience)
            for key in batch:
                self._spans.pop(key, None)
        for key, (path, request, repeat_until) in letters.items():
            if run_id in (None, request.run_id):
                with suppress(SidecarRefused):
                    yield Ask(path, request, Decision, patience, _FLUSH_TIMEOUT)
                if time.monotonic() >= repeat_until:
                    self._letters.pop(key, None)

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
        due = [hold for hold in list(self._holds) if now >= hold.renew_at][:10_000]
        for lease in {hold.request.lease_seconds for hold in due}:
            holds = [hold for hold in due if hold.request.lease_seconds == lease]
            renew = Renew(ids=[hold.request.id for hold in holds], lease_seconds=lease)
            self._client.send(Ask("/v1/calls/renew", renew, patience=0))
            for hold in holds:
                hold.renew_at = now + lease / 3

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
        for inner in [*self._scopes.copy(), *(hold.scope for hold in self._holds.copy())]:
            for scope in reversed(list(inner.outwards())):
                if changed is None or scope.run_id in changed:
                    runs.setdefault(scope.run_id, {})[scope] = None
        for run_id, scopes in runs.items():
            with suppress(SidecarRefused):
                status = self._client.send(ask_status(run_id, patience=0))
                for scope in scopes:
                    scope.learn(status)
                interruption.pull_stopped()

    def leave(self, *, exiting: bool) -> None:
        """Make one attempt to send what is waiting, for a process that may be about to end."""
        if exiting:
            for hold in list(self._holds):
                hold.abandon()
        with suppress(KillcordError):
            self._client.drive(self.flush())

    def forget_parent(self) -> None:
        for inherited in (self._holds, self._letters, self._spans):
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
