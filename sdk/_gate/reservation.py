"""The life of one guarded model call: reserved, in flight, settled."""

import math
import os
import time
from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import trace

from killcord._client import kill_listener, sender
from killcord._client.mode import SYNC, Mode
from killcord._gate.interruption import Interrupter
from killcord._runs import context, tracing
from killcord._runs.decisions import decide, warn_of_soft_limits
from killcord._runs.scope import Scope
from killcord.errors import KillcordError
from killcord.protocol.budget_api import Reserve, Settle
from killcord.protocol.ids import new_id

_USAGE_ATTRIBUTES = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_SETTLE = "/v1/calls/settle"
_LONGEST_WAIT = 3.0
"""A reservation that its caller gave up on may still be granted for this long."""


class Reservation:
    def __init__(self, mode: Mode, scope: Scope, operation: str, **worst_case: Any) -> None:
        """`worst_case` has the fields of `Reserve` that describe the call."""
        mark = context.mark.get()
        self.mode, self.scope = mode, scope
        self.request = Reserve(
            id=new_id(),
            run_id=scope.run_id,
            agents=list(scope.agents),
            stage=mark.stage,
            rework=mark.rework,
            parent_span_id=tracing.span_id(trace.get_current_span()),
            **worst_case,
        )
        self.interrupter = Interrupter(scope)
        self.span: trace.Span = trace.INVALID_SPAN
        self.reserved = False
        self.output_cap: int | None = None
        self.renew_at = math.inf
        self._operation = operation
        self._sender = sender.to(scope.client)
        self._open_in: list[int] = []

    def interruptible(self) -> AbstractContextManager[None]:
        """A kill or a deadline interrupts the code inside this block."""
        return self.interrupter.blocking() if self.mode is SYNC else self.interrupter.awaiting()

    @property
    def call_id(self) -> str | None:
        return self.request.id if self.reserved else None

    async def reserve(self) -> None:
        """Returns when the call may go out."""
        scope, request = self.scope, self.request
        scope.check()
        self._start_span()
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
            self.span.set_attribute(tracing.CALL_ID, request.id)
        self.interrupter.attach()

    async def settle(self, error_type: str | None = None, **outcome: Any) -> None:
        """`outcome` has fields of `Settle`. Raises if the reply must not be acted on."""
        if not (settle := self._close(error_type, **outcome)) or not self.reserved:
            return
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

    def _start_span(self) -> None:
        request = self.request
        attributes = {
            "gen_ai.operation.name": self._operation,
            "gen_ai.provider.name": request.provider,
            "gen_ai.request.model": request.model,
            "gen_ai.agent.name": request.agents[-1] if request.agents else None,
        }
        self.span = tracing.tracer().start_span(
            f"{self._operation} {request.model or ''}".strip(),
            kind=trace.SpanKind.CLIENT,
            attributes={key: value for key, value in attributes.items() if value},
        )
        request.trace_id, request.span_id = tracing.trace_id(self.span), tracing.span_id(self.span)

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
        attributes: dict[str, Any] = {"gen_ai.response.model": settle.model, "gen_ai.response.id": settle.response_id}
        if settle.usage and not settle.estimated:
            attributes |= {key: getattr(settle.usage, name) for name, key in _USAGE_ATTRIBUTES.items()}
        self.span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        if error_type:
            tracing.fail(self.span, error_type)
        self.span.end()
        return settle
