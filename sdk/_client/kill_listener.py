"""Waits, in the background, for the sidecar to announce a kill of a run that this process is in."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol
from urllib.parse import quote

from killcord._client.client import Ask, Client, ask_status
from killcord._client.threads import BackgroundThread
from killcord.errors import KillcordError, SidecarRefused
from killcord.protocol.budget_api import Changes, RunStatus

_LONG_POLL = 35.0


class Watched(Protocol):
    run_id: str

    def outwards(self) -> Iterator["Watched"]: ...

    def learn(self, status: RunStatus) -> None: ...


class KillListener:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._watched: dict[object, Watched] = {}
        self._cursor = ""
        self._thread = BackgroundThread("kills", self._listen, lambda: self._watched, 0.001)

    def watch(self, scope: Watched, owner: object) -> None:
        """Tell the scope, and those around it, of their kills until `owner` calls `unwatch`."""
        self._watched[owner] = scope
        self._thread.wake()

    def unwatch(self, owner: object) -> None:
        self._watched.pop(owner, None)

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
        runs: dict[str, dict[Watched, None]] = {}
        for inner in self._watched.copy().values():
            for scope in reversed(list(inner.outwards())):
                if changed is None or scope.run_id in changed:
                    runs.setdefault(scope.run_id, {})[scope] = None
        for run_id, scopes in runs.items():
            with suppress(SidecarRefused):
                status = self._client.send(ask_status(run_id, patience=0))
                for scope in scopes:
                    scope.learn(status)


_listeners: dict[Client, KillListener] = {}


def of(client: Client) -> KillListener:
    return _listeners.get(client) or _listeners.setdefault(client, KillListener(client))
