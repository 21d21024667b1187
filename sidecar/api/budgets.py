"""The routes of `killcord.protocol.budget_api`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CollectorRegistry, Histogram
from pydantic import BaseModel

from killcord.budgets.ledger.admission.waiting import TURN
from killcord.budgets.ledger.batches import Batched
from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.ledger.stored import holds
from killcord.budgets.ledger.unit_of_work import UnknownRun
from killcord.budgets.rules import Ledger
from killcord.protocol import budget_api, delivery_api
from killcord.sidecar.api.notices import KillFeed, Turns
from killcord.sidecar.api.problems import as_json, post_route
from killcord.sidecar.api.redacting import redacted
from killcord.sidecar.api.unhurried import Unhurried
from killcord.storage.batching import Batcher
from killcord.storage.database import SECOND, Database, Tx

R = TypeVar("R", bound=budget_api.ApiRequest)

CONFINED = "killcord.confined"
"""Marks a request that bears one run's token, and may learn no other run's id."""

_WAIT_SECONDS = 1
_POLL_SECONDS = 25
_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Decisions:
    def __init__(
        self, db: Database, ledger: Ledger, registry: CollectorRegistry, *, drop_content: bool = False
    ) -> None:
        self._db, self._ledger = db, ledger
        self._batcher = Batcher(db, ledger.decide)
        self._turns, self._kills = Turns(), KillFeed()
        self.unhurried = Unhurried()
        db.listen(TURN, self._turns.call)
        db.listen(KILLS, lambda _: self._turns.call(None))
        db.listen(KILLS, self._kills.add)
        self._seconds = Histogram(
            "killcord_decision_seconds", "Time in the ledger for one decision.", buckets=_BUCKETS, registry=registry
        )
        self.by_path: dict[str, tuple[type[budget_api.ApiRequest], Callable[[Any], Awaitable[budget_api.Decision]]]] = {
            "/v1/runs": (budget_api.OpenRun, lambda run: self._batched(redacted(run, drop_content))),
            "/v1/runs/end": (budget_api.EndRun, lambda end: self._batched(redacted(end, drop_content))),
            "/v1/agents": (budget_api.OpenAgent, self._batched),
            "/v1/agents/end": (budget_api.EndAgent, self._batched),
            "/v1/calls": (budget_api.OpenAndReserve, self._reserve),
            "/v1/calls/pass": (budget_api.PassCall, partial(self._decide, ledger.pass_call)),
            "/v1/bypasses": (budget_api.Bypass, partial(self._decide, ledger.bypass)),
            "/v1/calls/settle": (budget_api.Settle, self._settle),
            "/v1/calls/extend": (budget_api.Extend, self._batched),
            "/v1/calls/correct": (budget_api.Correct, partial(self._decide, ledger.correct)),
            "/v1/charges": (budget_api.Charge, partial(self._decide, ledger.charge)),
        }

    def close(self) -> None:
        self._turns.close()
        self._kills.signal.close()

    def at_once(self, request: BaseModel) -> budget_api.Decision | None:
        """The decision on a call, if nothing has to be waited for. That spares a task and a pass of the event loop."""
        if not self._db.is_idle:
            return None
        started = time.perf_counter()
        if isinstance(request, budget_api.Settle) and not request.unhurried:
            return self._timed(started, self._db.transact(lambda tx: self._ledger.settle(tx, request)))
        if isinstance(request, budget_api.Reserve) and request.wait_seconds == 0:
            return self._timed(started, self._db.transact(lambda tx: self._ledger.reserve(tx, request)))
        return None

    def _timed(self, started: float, decision: budget_api.Decision) -> budget_api.Decision:
        asyncio.get_running_loop().call_soon(self._seconds.observe, time.perf_counter() - started)
        return decision

    async def _decide(self, rule: Callable[[Tx, R], budget_api.Decision], request: R) -> budget_api.Decision:
        started = time.perf_counter()
        return self._timed(started, await self._db.run(lambda tx: rule(tx, request)))

    async def _batched(self, request: Batched) -> budget_api.Decision:
        return self._timed(time.perf_counter(), await self._batcher.submit(request))

    async def _settle(self, request: budget_api.Settle) -> budget_api.Decision:
        """An unhurried one would otherwise be in the way of its caller's next reservation."""
        if not request.unhurried:
            return await self._batched(request)
        return await self.unhurried.run(partial(self._batched, request))

    async def _reserve(self, request: budget_api.Reserve) -> budget_api.Decision:
        """A caller that must wait is kept for up to a second, and asks again whenever the ledger calls its name."""
        if request.wait_seconds == 0:
            return await self._batched(request)
        until = time.monotonic() + min(request.wait_seconds or _WAIT_SECONDS, _WAIT_SECONDS)
        with self._turns.of(request.id) as turn:
            while True:
                count = turn.count
                decision = await self._batched(request)
                if decision.waiting_for and (left := until - time.monotonic()) > 0:
                    await turn.after(count, left)
                    if turn.count != count and not turn.closed:
                        continue
                return decision

    def agent_routes(self) -> APIRouter:
        router = APIRouter(tags=["budgets"])

        for path, (model, decide) in self.by_path.items():
            post_route(router, path, model, budget_api.Decision, decide)

        @router.post("/v1/calls/renew", status_code=204)
        async def renew(request: budget_api.Renew) -> None:
            await self._db.run(lambda tx: holds.renew(tx, request.ids, round(request.lease_seconds * SECOND)))

        @router.post("/v1/runs/renew", status_code=204)
        async def renew_deliveries(request: delivery_api.RenewDeliveries) -> None:
            await self._db.run(lambda tx: self._ledger.renew(tx, request))

        @router.get("/v1/kills")
        async def kills(request: Request, after: Annotated[str, Query(max_length=34)] = "") -> budget_api.Changes:
            changes = await self._kills.changes(after, _POLL_SECONDS)
            if changes.runs and request.scope.get(CONFINED):
                changes.runs, changes.missed = [], True
            return changes

        return router

    def status_routes(self) -> APIRouter:
        """A run's id may hold slashes, so these go after every other route under /v1/runs."""
        router = APIRouter(tags=["budgets"])

        @router.get("/v1/runs/{run_id:path}", response_model=budget_api.RunStatus)
        def status(run_id: str) -> Response:
            found = None if "\0" in run_id else self._db.read(lambda tx: self._ledger.status(tx, run_id))
            if found is None:
                raise UnknownRun(run_id)
            return as_json(found)

        return router
