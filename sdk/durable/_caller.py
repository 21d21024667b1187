"""How stages and operations reach the sidecar, wait, and call your functions.

Their logic is written once, as coroutines. For a sync caller nothing in them suspends, so no event loop is needed.
"""

import inspect
import os
import time
from collections.abc import Callable, Coroutine, Sized
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from killcord._client.client import Ask, Flow
from killcord._gate import interruption
from killcord._gate.reservation import new_id
from killcord._runs import api
from killcord._runs.decisions import decide
from killcord._runs.scope import Scope
from killcord.durable._values import recording
from killcord.errors import Conflict, SidecarUnavailable
from killcord.protocol.budget_api import Charge, Decision, Kill
from killcord.protocol.recovery_api import RecoveryReply

T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)

REPLAY_VARIABLE = "KILLCORD_REPLAY"
"""Set in the process of a replay and its children, so that not even another run that they open has an effect."""
_TICK = 0.05
_plans: WeakKeyDictionary[Scope, int] = WeakKeyDictionary()
"""The version of its run's plan that each entry into a run goes by."""


class NeverStarted(TypeError):
    """A sync caller's function returned a coroutine, which was not run."""


def replaying() -> bool:
    return REPLAY_VARIABLE in os.environ


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Caller:
    def __init__(self, scope: Scope, asynchronous: bool, *, despite_kill: bool = False) -> None:
        self.scope, self.asynchronous, self.despite_kill = scope, asynchronous, despite_kill
        self.plan = None if despite_kill else _plans.get(scope.root)

    def run(self, work: Coroutine[Any, Any, T]) -> T | Coroutine[Any, Any, T]:
        """The result for a sync caller, and something to await for an async one."""
        if self.asynchronous:
            return work
        try:
            work.send(None)
        except StopIteration as end:
            return cast(T, end.value)
        raise AssertionError("a sync caller was suspended")

    @property
    def place(self) -> dict[str, Any]:
        """The fields of `wire.InRun`."""
        return {"run_id": self.scope.run_id, "agents": list(self.scope.agents), "plan": self.plan}

    async def open(self) -> None:
        """A run that went on without its sidecar is opened now: nothing durable is done unguarded."""
        self.check()
        if any(scope.unopened for scope in self.scope.outwards()):
            await self._drive(decide(self.scope, "", None))
            self.check()
            if self.scope.unopened:
                raise SidecarUnavailable(f"Stages and operations need the sidecar at {self.scope.client.url}.")

    async def ask(self, path: str, request: BaseModel, reply: type[R]) -> R:
        client, ask = self.scope.client, Ask(path, request, reply)
        return cast(R, await client.asend(ask) if self.asynchronous else client.send(ask))

    def heed(self, answer: RecoveryReply, *, replanned: bool = False) -> None:
        """Raise the answer's kill or conflict."""
        if answer.kill:
            self._latch(answer.kill)
            self.check()
        if answer.conflict:
            raise Conflict(answer.conflict)
        if answer.plan is not None and not self.despite_kill:
            if replanned:
                _plans[self.scope.root] = max(answer.plan, _plans.get(self.scope.root, 0))
            if replanned or self.plan is None:
                self.plan = _plans.setdefault(self.scope.root, answer.plan)

    def check(self) -> None:
        if not self.despite_kill:
            self.scope.check()

    async def charge_retry(self, agent: str | None = None, *, optional: bool = True) -> Kill | None:
        """Draw on the run's one retry budget. Returns the refusal, if there is one."""
        if self.despite_kill:
            return None
        agents = list(dict.fromkeys(filter(None, [*self.scope.agents, agent])))
        charge = Charge(id=new_id(), run_id=self.scope.run_id, agents=agents, kind="retry", optional=optional)
        refusal = (await self.ask("/v1/charges", charge, Decision)).kill
        if refusal and not optional:
            self._latch(refusal)
        return refusal

    async def sleep(self, seconds: float) -> None:
        """Wait, but no longer than the run lives."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and (self.despite_kill or not self.scope.stopped()):
            if self.asynchronous:
                import anyio

                await anyio.sleep(min(left, _TICK))
            else:
                time.sleep(min(left, _TICK))

    async def seal(self, hidden: Sized, *salt: str) -> str:
        """It is slow on purpose, so an event loop does not wait for it."""
        if not hidden:
            return ""
        if self.asynchronous:
            from anyio import to_thread

            return await to_thread.run_sync(recording.seal, hidden, *salt)
        return recording.seal(hidden, *salt)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if self.asynchronous:
            return await result if inspect.isawaitable(result) else result
        if inspect.iscoroutine(result):
            result.close()
            raise NeverStarted(
                f"{getattr(function, '__name__', function)} returned a coroutine, but its caller is not async. "
                "Write `perform`, the stage's function or the check with `async def`, and await the call."
            )
        return result

    async def call_as(self, agent: str | None, function: Callable[[], Any]) -> Any:
        if agent is None:
            return await self.call(function)
        if self.asynchronous:
            async with api.agent(agent):
                return await self.call(function)
        with api.agent(agent):
            return await self.call(function)

    def _latch(self, kill: Kill) -> None:
        if kill.agent is None or kill.agent in self.scope.agents:
            self.scope.latch(kill)
            interruption.interrupt_stopped()

    async def _drive(self, flow: Flow[T]) -> T:
        client = self.scope.client
        return await client.adrive(flow) if self.asynchronous else client.drive(flow)
