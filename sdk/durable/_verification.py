"""`killcord.durable.verify`: a run is verified by a check of outside state, never by an agent's word."""

from collections.abc import Callable, Coroutine
from typing import Any, overload

from killcord._runs import context
from killcord.durable import _failures
from killcord.durable._caller import Caller, mode_of
from killcord.protocol import recovery_api


@overload
def verify(check: Callable[[], Coroutine[Any, Any, bool]]) -> Coroutine[Any, Any, bool]: ...
@overload
def verify(check: Callable[[], bool]) -> bool: ...
def verify(check: Callable[[], Any]) -> Any:
    """Call `check`, record what it returns, and return that. False, or a failed `assert`, makes a dead letter."""
    caller = Caller(context.require("killcord.durable.verify"), mode_of(check))
    return caller.mode.run(_verify(caller, check))


async def _verify(caller: Caller, check: Callable[[], Any]) -> bool:
    await caller.open()
    try:
        passed, error = await caller.call(check), None
    except AssertionError as failure:
        passed, error = False, _failures.describe(failure)
    if not isinstance(passed, bool):
        raise TypeError(f"A check of outside state returns True or False, not {passed!r:.100}.")
    request = recovery_api.Verify(**caller.place, passed=passed, error=error)
    caller.heed(await caller.ask("/v1/verifications", request, recovery_api.RecoveryReply))
    return passed
