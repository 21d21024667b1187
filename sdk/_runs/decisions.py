"""Asking the sidecar on behalf of a scope, and acting on its answer."""

import time
from contextlib import suppress

from killcord._client.client import Ask, ask_status
from killcord._client.mode import Mode
from killcord._client.threads import log
from killcord._runs.scope import Scope
from killcord.errors import Conflict, KillcordError, SidecarRefused, SidecarUnavailable
from killcord.protocol.budget_api import ApiRequest, Decision, OpenRun, RunStatus

_QUIET_SECONDS = 2.0
"""How long a fail-open run waits before it tries a missing sidecar again."""


async def decide(mode: Mode, scope: Scope, path: str, request: ApiRequest | None) -> Decision | None:
    """The sidecar's decision, with any kill latched. None if there is no sidecar and the scope goes on without one.

    Scopes that the sidecar has not heard of are opened first. With no request, that is all.
    """
    root = scope.root
    missing = root.unreachable_at is not None
    if root.unreachable_at is not None and time.monotonic() - root.unreachable_at < _QUIET_SECONDS:
        return None
    try:
        decision = await _open(mode, scope, missing)
        if request and not (decision and decision.kill):
            decision = await _ask(mode, scope, path, request, missing)
    except SidecarUnavailable as error:
        if scope.stopped():
            return None
        if not scope.fail_open:
            raise
        if not missing:
            log.warning("Run %s goes on with no limit but its deadline. %s", scope.run_id, error)
        root.unreachable_at = time.monotonic()
        return None
    root.unreachable_at = None
    return decision


async def _open(mode: Mode, scope: Scope, hurried: bool) -> Decision | None:
    decision = None
    if scope.parent and scope.parent.run_id == scope.run_id:
        decision = await _open(mode, scope.parent, hurried)
    if opening := scope.unopened:
        decision = await _ask(
            mode, scope, "/v1/runs" if isinstance(opening, OpenRun) else "/v1/agents", opening, hurried
        )
        scope.unopened = None
        if not decision.kill:
            scope.set_deadline(decision.remaining.seconds)
    return decision


async def _ask(mode: Mode, scope: Scope, path: str, request: ApiRequest, hurried: bool) -> Decision:
    # A scope that is being opened must reach the sidecar even if its limit is no time at all.
    deadline = max(scope.ends_at, time.monotonic() + 1) if scope.unopened else scope.ends_at
    ask = Ask(path, request, Decision, 0 if hurried else None, deadline=deadline)
    try:
        decision: Decision = await scope.client.ask(mode, ask)
    except SidecarRefused as refusal:
        if refusal.problem.error == "conflict":
            raise Conflict(refusal.problem.message) from None
        if refusal.problem.error != "unknown_run" or not scope.root.inherited:
            raise
        # The caller's run lives on another sidecar, or was never opened. Here the policy's limits hold for it.
        await scope.client.ask(mode, Ask("/v1/runs", OpenRun(id=scope.run_id, name=scope.run_id), Decision))
        decision = await scope.client.ask(mode, ask)
    if decision.decision == "kill":
        if not decision.kill:
            raise SidecarUnavailable(f"{scope.client.url} refused without a reason, as no killcord sidecar would.")
        scope.latch(decision.kill)
    elif scope.inherited and not scope.kill:
        scope.set_deadline(decision.remaining.seconds)
    return decision


async def warn_of_soft_limits(mode: Mode, scope: Scope, decision: Decision) -> None:
    """Call, once each, the callbacks of the blocks around `scope` that have passed their soft limit."""
    for block in scope.outwards():
        if block.run_id != scope.run_id or not block.on_soft_limit or decision.spent < block.soft_limit:
            continue
        if block.agents != scope.agents:
            # The share in the decision may be that of an agent further in.
            spent = 0.0
            with suppress(KillcordError):
                spent = _spent(await scope.client.ask(mode, ask_status(scope.run_id, patience=0)), block.agents)
            if spent < block.soft_limit:
                continue
        if callback := vars(block).pop("on_soft_limit", None):
            try:
                callback()
            except KillcordError:
                raise
            except Exception:
                log.exception("The soft-limit callback of run %s failed", scope.run_id)


def _spent(status: RunStatus, agents: tuple[str, ...]) -> float:
    accounts = [(status.limits, status.used)]
    accounts += [(agent.limits, agent.used) for name, agent in status.agents.items() if name in agents]
    shares = [amount / limit for limits, used in accounts for name, amount in used if (limit := getattr(limits, name))]
    return max(shares, default=0)
