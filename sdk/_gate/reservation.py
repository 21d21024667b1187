"""The life of one guarded model call: reserved, in flight, settled."""

import math
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from killcord._client import kill_listener, sender
from killcord._client.mode import SYNC, Mode
from killcord._gate.interruption import Interrupter
from killcord._runs.decisions import decide, warn_of_soft_limits
from killcord._runs.scope import Scope
from killcord.errors import KillcordError
from killcord.protocol.budget_api import Reserve, Settle
from killcord.protocol.ids import new_id

_SETTLE = "/v1/calls/settle"
_LONGEST_WAIT = 3.0
"""A reservation that its caller gave up on may still be granted for this long."""


Ended = Callable[[Settle, str | None, bool], None]
"""Is told a call's settlement, the type of its error if it had one, and whether it was held."""


@dataclass
class CallOrigin:
    """Who is making a call. The shim reads that from the running code, and the proxy from the request's headers."""

    scope: Scope
    rework: bool = False

    def request(self, **fields: Any) -> Reserve:
        return Reserve(**fields)

    def began(self, request: Reserve, operation: str) -> Ended | None:
        """Called before the sidecar is asked."""
        return None

    async def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """For a settlement on which the reply does not depend."""
        await work


class Reservation:
    def __init__(self, mode: Mode, origin: CallOrigin, operation: str, **worst_case: Any) -> None:
        """`worst_case` has the fields of `Reserve` that describe the call."""
        self.mode = mode
        self.scope = scope = origin.scope
        self.request = origin.request(
            id=new_id(), run_id=scope.run_id, agents=list(scope.agents), rework=origin.rework, **worst_case
        )
        self.interrupter = Interrupter(scope)
        self.reserved = False
        self.output_cap: int | None = None
        self.renew_at = math.inf
        self._origin, self._operation = origin, operation
        self._ended: Ended | None = None
        self._sender = sender.to(scope.client)
        self._open_in: list[int] = []

    def interruptible(self) -> AbstractContextManager[None]:
        """A kill or a deadline interrupts the I/O inside this block."""
        return self.interrupter.blocking() if self.mode is SYNC else self.interrupter.awaiting_reply()

    @property
    def call_id(self) -> str | None:
        return self.request.id if self.reserved else None

    async def reserve(self) -> None:
        """Returns when the call may go out."""
        scope, request = self.scope, self.request
        scope.check()
        self._ended = self._origin.began(request, self._operation)
        self._open_in.append(os.getpid())
        self._sender.keep(self)
        kill_listener.of(scope.client).watch(scope, self)
        decision = None
        try:
            while not scope.stopped():
                decision = None
                request.started_ns = time.time_ns()
                decision = await decide(self.mode, scope, "/v1/calls", request)
                if not decision or decision.decision != "wait":
                    break
            self.reserved = bool(decision and decision.decision == "continue")
            scope.check()
        except BaseException as error:
            settle = self._close(type(error).__name__, answered=False)
            if settle and (self.reserved or not decision):
                self._sender.send_later(_SETTLE, settle, repeat_for=0 if decision else _LONGEST_WAIT)
            raise
        if decision:
            self.output_cap = decision.output_cap
            self.renew_at = time.monotonic() + request.lease_seconds / 3
        self.interrupter.attach()

    async def settle(self, error_type: str | None = None, **outcome: Any) -> None:
        """`outcome` has fields of `Settle`. Raises if the reply must not be acted on."""
        if not (settle := self._close(error_type, **outcome)) or not self.reserved:
            return
        request, usage = self.request, settle.usage
        most = (self.output_cap or request.max_output_tokens) * request.choices
        over = usage and (usage.input_tokens > request.input_tokens or usage.output_tokens > most)
        if over or settle.cut_short or settle.tool_calls:
            await self._send(settle)
        else:
            await self._origin.in_background(self._send(settle))

    async def _send(self, settle: Settle) -> None:
        decision = None
        try:
            decision = await decide(self.mode, self.scope, _SETTLE, settle)
        except KillcordError:
            # The reply is paid for and its worst case is held, so the caller may have it, unless our cap spoilt it.
            if settle.cut_short:
                raise
        finally:
            if not decision:
                self._sender.send_later(_SETTLE, settle)
        if decision and not decision.kill:
            await warn_of_soft_limits(self.mode, self.scope, decision)
            return
        self.scope.check()
        if settle.cut_short:
            raise KillcordError(f"The reply was cut short at {self.output_cap} tokens to fit run {settle.run_id}.")

    def abandon(self, error_type: str = "cancelled", **outcome: Any) -> None:
        """Settle in the background, by default at the whole hold. Does nothing once the call is settled."""
        if (settle := self._close(error_type, **outcome)) and self.reserved:
            self._sender.send_later(_SETTLE, settle)

    def _close(self, error_type: str | None, **outcome: Any) -> Settle | None:
        """The settlement. Only the first caller gets it, and only in the process that made the call."""
        try:
            if self._open_in.pop() != os.getpid():
                return None
        except IndexError:
            return None
        self.interrupter.detach()
        self._sender.drop(self)
        kill_listener.of(self.scope.client).unwatch(self)
        settle = Settle(id=self.request.id, run_id=self.request.run_id, ended_ns=time.time_ns(), **outcome)
        if self._ended:
            self._ended(settle, error_type, self.reserved)
        return settle
