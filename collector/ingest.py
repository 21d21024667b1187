"""The one path that spans take into the ledger. A request is answered only after its transaction has committed."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from prometheus_client import CollectorRegistry, Counter

from killcord.budgets.ledger.stored.holds import HoldStatus
from killcord.budgets.rules import Ledger
from killcord.collector.counting import guarded
from killcord.collector.counting.count import Count
from killcord.collector.counting.locks import TraceLocks, by_trace
from killcord.collector.counting.traces import TraceStore
from killcord.collector.dialects import logs, token_metrics
from killcord.collector.dialects.batch import SpanBatch
from killcord.collector.otlp import decoding
from killcord.collector.otlp.errors import Busy
from killcord.collector.otlp.receiver import IngestResult
from killcord.collector.preparing import Prepared, Preparer
from killcord.recovery.from_spans import recording
from killcord.storage.cleanup import sweeping
from killcord.storage.compression import plain_size
from killcord.storage.database import Database, Tx, Unavailable
from killcord.storage.queues.spool import Spool
from killcord.storage.worker import WorkerProcess

SLICE_SPANS = 512
"""The most spans in one transaction."""
BRIEF_SPANS = 60
"""The same while the ledger also makes decisions, each of which may have to wait for one."""
MAX_BACKLOG = 1 << 30
_IN_HAND = 2
"""With more requests than this, the event loop has work enough while another core prepares the next."""
_LARGE_BYTES = 32 << 10
_HEAVY_BYTES = 2 << 20
"""What must arrive in a second for a worker process to be worth its memory in any other case."""


@dataclass(slots=True)
class _Waiting:
    request: bytes | Prepared
    spans: int
    done: asyncio.Future[IngestResult]

    @property
    def size(self) -> int:
        return len(self.request) if isinstance(self.request, bytes) else plain_size(self.request.kept)


class Ingest:
    def __init__(
        self,
        db: Database,
        ledger: Ledger,
        spool: Spool,
        registry: CollectorRegistry,
        *,
        drop_content: bool = False,
    ) -> None:
        self._db, self._ledger, self._spool, self._drop_content = db, ledger, spool, drop_content
        self._traces = TraceStore()
        self._waiting: deque[_Waiting] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._backed_up = False
        self._reader, self._reading = WorkerProcess(), ThreadPoolExecutor(1, "reader")
        self._in_hand = self._arrived = self._arrived_lately = 0
        spans = Counter("killcord_spans", "Spans received, by what became of them.", ["result"], registry=registry)
        self._stored, self._resent, self._rejected = map(spans.labels, ("stored", "resent", "rejected"))

    async def submit(self, request: bytes) -> IngestResult:
        """Count and store an ExportTraceServiceRequest. Its slices commit one by one, and a resend completes them."""
        if self._backed_up:
            raise Busy("History is more than 1 GiB behind. The sidecar's log says why.")
        result, most = IngestResult(), self._most_spans()
        self._in_hand += 1
        self._arrived += len(request)
        try:
            if len(request) > decoding.SLICE_BYTES:
                for piece, spans in await asyncio.to_thread(decoding.slices, request, SLICE_SPANS):
                    await self._take(result, piece, most, spans)
            else:
                await self._take(result, request, most)
        finally:
            self._in_hand -= 1
        return result

    async def submit_logs(self, request: bytes) -> IngestResult:
        spans = await asyncio.to_thread(lambda: logs.to_spans(decoding.decode(ExportLogsServiceRequest, request)))
        return await self.submit(spans)

    async def submit_metrics(self, request: bytes) -> IngestResult:
        read = partial(decoding.decode, ExportMetricsServiceRequest, request)
        if points := await asyncio.to_thread(lambda: token_metrics.points(read())):
            await self._db.run(lambda tx: self._ledger.charge_metrics(tx, token_metrics.increases(tx, points)))
        return IngestResult()

    async def compute(self, work: Callable[[], bytes]) -> bytes:
        """Do one such thing at a time off the event loop, and under load in the worker process. It must pickle."""
        work = partial(self._reader.call, work) if self._arrived_lately > _HEAVY_BYTES else work
        return await asyncio.get_running_loop().run_in_executor(self._reading, work)

    def _most_spans(self) -> int:
        return BRIEF_SPANS if self._db.is_shared else SLICE_SPANS

    def _preparer(self) -> Preparer:
        return Preparer(self._db.clock(), self._ledger.policy.side_effects, self._drop_content)

    async def _take(self, result: IngestResult, request: bytes, most: int, checked_spans: int | None = None) -> None:
        loop = asyncio.get_running_loop()
        pieces: Sequence[tuple[bytes | Prepared, int]]
        is_busy = self._in_hand > _IN_HAND or (most < SLICE_SPANS and self._arrived_lately > _HEAVY_BYTES)
        if is_busy and len(request) > _LARGE_BYTES:
            prepare = partial(self._preparer().to_send, request, most)
            prepared = await loop.run_in_executor(self._reading, self._reader.call, prepare)
            pieces = [(piece, piece.spans) for piece in prepared]
        elif checked_spans is not None and checked_spans <= most:
            pieces = [(request, checked_spans)]
        else:
            pieces = decoding.slices(request, most)
        for piece, spans in pieces:
            if spans:
                self._waiting.append(waiting := _Waiting(piece, spans, loop.create_future()))
                if self._worker is None or self._worker.done():
                    self._worker = asyncio.create_task(self._work())
                result.add(await waiting.done)

    async def _work(self) -> None:
        while self._waiting:
            await _let_others_run()
            together: list[_Waiting] = []
            room, size = self._most_spans(), 0
            while self._waiting and (not together or (self._waiting[0].spans <= room and size < decoding.SLICE_BYTES)):
                together.append(waiting := self._waiting.popleft())
                room, size = room - waiting.spans, size + waiting.size
            await self._process(together)

    async def _process(self, together: list[_Waiting]) -> None:
        # In the order of their results.
        together = sorted(together, key=lambda waiting: isinstance(waiting.request, bytes))
        outcomes: list[IngestResult | Exception]
        try:
            prepared = [one.request for one in together if isinstance(one.request, Prepared)]
            if requests := [one.request for one in together if isinstance(one.request, bytes)]:
                prepared.append(self._preparer().here(requests))
                if prepared[-1].spans > SLICE_SPANS // 8:
                    await _let_others_run()
            outcomes = [*await self._db.run(partial(by_trace, work=partial(self._commit, prepared)), alone=True)]
        except Exception as error:
            if len(together) > 1 and not isinstance(error, Unavailable):
                # One request that cannot be processed must not fail those that happened to come with it.
                for waiting in together:
                    await self._process([waiting])
                return
            outcomes = [error] * len(together)
        for waiting, outcome in zip(together, outcomes, strict=True):
            if waiting.done.cancelled():
                continue
            if isinstance(outcome, Exception):
                waiting.done.set_exception(outcome)
            else:
                waiting.done.set_result(outcome)

    def _commit(self, prepared: list[Prepared], locks: TraceLocks) -> list[IngestResult]:
        tx, batch = locks.tx, prepared[0].batch()
        for part in prepared[1:]:
            batch.extend(part.batch())
        tx.is_bulk = True
        count = Count(locks, self._traces, self._ledger.policy.prices, batch)
        kills = self._ledger.observe(tx, count.activities)
        if count.delivered and (retries := count.retries()):
            self._ledger.observe(tx, retries)
        if count.reports or count.tools:
            recording.record(tx, count.reports, count.tools)
        skipped, start = sorted([*batch.invalid, *count.resent]), 0
        for part in prepared:
            if len(own := [at - start for at in skipped if 0 <= at - start < part.spans]) < part.spans:
                self._spool.put(tx, part.kept, own)
            start += part.spans

        # A closure over `count` would make a cycle with the transaction, and leave the whole batch to the collector.
        tx.after_commit.append(partial(self._tally, len(batch.spans), len(count.resent), len(batch.invalid)))
        results = []
        for start, end in pairwise([0, *batch.ends]):
            results.append(result := IngestResult())
            if count.warnings:
                result.warnings.update(filter(None, map(count.warnings.get, batch.trace_ids[start:end])))
            for position in range(start, end) if batch.invalid or kills else ():
                if position in batch.invalid:
                    result.rejected += 1
                    result.why = result.why or batch.invalid[position]
                elif (run_id := count.run_of(batch.trace_ids[position], batch.spans[position].id)) in kills:
                    result.kills[run_id] = kills[run_id]
        return results

    def _tally(self, spans: int, resent: int, invalid: int) -> None:
        self._stored.inc(spans - resent - invalid)
        if resent or invalid:
            self._resent.inc(resent)
            self._rejected.inc(invalid)

    def weigh_again(self, status: HoldStatus) -> bool:
        """Recount the spans that were waiting for a guarded call's status to change. Returns whether there were any."""

        def weigh(keys: list[bytes], locks: TraceLocks) -> None:
            locks.wait_for(key[:16].hex() for key in keys)
            locks.tx.rows_in("DELETE FROM guesses WHERE id IN ({}) RETURNING status", keys)
            count = Count(locks, self._traces, self._ledger.policy.prices, SpanBatch(), keys)
            self._ledger.observe(locks.tx, count.activities)

        def give_up(key: bytes, tx: Tx) -> None:
            tx.execute("DELETE FROM guesses WHERE id = ?", (key,))

        keys = self._db.read(lambda tx: guarded.outdated_guesses(tx, status, sweeping.SLICE))
        sweeping.isolating(self._db, "guesses", keys, lambda tx, some: by_trace(tx, partial(weigh, some)), give_up)
        return bool(keys)

    def watch_backlog(self) -> None:
        """Refuse spans while history is too far behind. Called every second or so, off the event loop."""
        self._arrived_lately, self._arrived = self._arrived, 0
        self._reading.submit(self._reader.stop_if_idle)
        self._backed_up = self._db.read(self._spool.backlog) > MAX_BACKLOG


async def _let_others_run() -> None:
    """Yield to the event loop several times, so that a waiting decision can finish before ingest goes on."""
    for _ in range(6):
        await asyncio.sleep(0)
