"""Spans a second, what they do to a decision's time, and memory when none come."""

import asyncio
import statistics
import time
from collections.abc import Iterator

import grpc
import psutil
import uvloop

import killcord
from benchmarks import clients
from benchmarks.compare import baseline, peers
from benchmarks.compare.rows import Row, at_least, at_most
from benchmarks.driver import JSON, best_rate, mebibytes, metrics, percentile, rate
from benchmarks.history_load import SPANS
from killcord.testing import Sidecar

EXPORTERS = 6


def sustained(transport: str, seconds: float, env: dict[str, str] | None = None) -> float:
    """Spans a second. Today's count only if history kept up and holds every one."""
    sent, lags, other_forms = 0, [0.0], {"json": clients.json_requests, "single": clients.single_spans}

    async def measure(running: Sidecar) -> float:
        channel = grpc.aio.insecure_channel(running.grpc)
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        bodies = other_forms[transport]() if transport in other_forms else clients.stocked(int(seconds * 100))

        async def over_grpc() -> int:
            await export(next(bodies))
            return SPANS

        def counted(client: clients.Client) -> clients.Client:
            async def send() -> int:
                nonlocal sent
                spans = await client()
                sent += spans
                return spans

            return send

        async def watch() -> int:
            await asyncio.sleep(1)
            lags.append((await asyncio.to_thread(metrics, running.url))["killcord_history_lag_seconds"])
            return 0

        exporters = {
            "protobuf": [clients.exporter(running.url, bodies) for _ in range(EXPORTERS)],
            "grpc": [over_grpc] * EXPORTERS,
            "json": [clients.exporter(running.url, bodies, media_type=JSON) for _ in range(EXPORTERS)],
            "single": [clients.exporter(running.url, bodies, 1) for _ in range(32)],
        }[transport]
        found, _ = await asyncio.gather(rate(list(map(counted, exporters)), seconds), rate([watch], seconds))
        await channel.close()
        return found

    with clients.sidecar(env=env) as running:
        found = uvloop.run(measure(running))
        if env:
            return found
        time.sleep(5)
        ((stored,),) = killcord.connect(running.data).sql("SELECT count(*) FROM spans").fetchall()
    print(f"  {transport}: {found:,.0f} spans/s; history was at most {max(lags):.1f} s behind", flush=True)
    assert stored == sent, f"5 s after the last of {sent} spans, history had {stored}"
    assert max(lags) < 5, "history fell behind"
    return found


def _mlflow(seconds: float, exporters: int) -> tuple[float, float]:
    """Its idle memory once it has settled, and its spans a second."""
    with peers.mlflow() as peer:
        process, bodies = psutil.Process(peer.pid), clients.stocked(int(seconds * 10))

        def busy() -> float:
            return sum(sum(one.cpu_times()[:2]) for one in (process, *process.children(recursive=True)))

        for _ in range(20):
            before = busy()
            time.sleep(3)
            if busy() - before < 0.3:
                break
        crowd = [clients.exporter(peer.url, bodies, headers="x-mlflow-experiment-id: 0\r\n") for _ in range(exporters)]
        memory, found = mebibytes(peer.pid), uvloop.run(best_rate(crowd, seconds))
    print(f"  MLflow: {found:,.0f} spans/s from {exporters} exporters", flush=True)
    return memory, found


def _decision_p99(spans_a_second: float, seconds: float, env: dict[str, str] | None = None) -> float:
    async def under_load(url: str) -> None:
        agent = clients.agent(url, "acme", latencies)
        exporters = [clients.exporter(url, bodies) for _ in range(2)]
        await asyncio.gather(rate(exporters, seconds, spans_a_second), rate([agent], seconds, 100))

    latencies: list[float] = []
    # Making a request takes milliseconds, for which the agent in this process could read no answer.
    bodies = clients.stocked(int(seconds * spans_a_second / SPANS) + 2)
    with clients.sidecar(env=env) as running:
        uvloop.run(under_load(running.url))
    return percentile(latencies, 99)


def _idle_memory(env: dict[str, str] | None = None) -> float:
    with clients.sidecar(env=env) as running:
        time.sleep(8)
        return mebibytes(running.process.pid)


def ingest(seconds: float) -> Iterator[Row]:
    their_memory, their_rates = zip(*(_mlflow(seconds / 2, count) for count in (1, EXPORTERS)), strict=True)
    mlflow, first = ("MLflow", max(their_rates)), baseline.environment()
    # The first release is measured before and after, since a machine's speed drifts.
    before, ours, after = (sustained("protobuf", seconds, env) for env in (first, None, first))
    print(f"  {baseline.COMMIT}: {before:,.0f} spans/s before, and {after:,.0f} after", flush=True)
    first_rate = statistics.mean((before, after))
    yield at_least("Spans/s, HTTP protobuf", ours, mlflow, times=25)
    yield at_least("  The same", ours, (baseline.COMMIT, first_rate), times=1.5)
    yield at_least("Spans/s, gRPC", sustained("grpc", seconds / 3), mlflow, times=20)
    yield at_least("Spans/s, HTTP JSON", sustained("json", seconds / 3), mlflow, times=5)
    yield at_least("Requests/s of one span", sustained("single", seconds / 3), floor=1500)
    p99, first_p99 = _decision_p99(ours / 2, seconds / 3), _decision_p99(first_rate / 2, seconds / 3, first)
    yield at_most("Decision p99 at half the most ingest, ms", p99, (baseline.COMMIT, first_p99), floor=10)
    memory = _idle_memory()
    yield at_most("Idle memory, MiB", memory, ("MLflow", min(their_memory)), times=0.33)
    yield at_most("  The same", memory, (baseline.COMMIT, _idle_memory(first)), floor=120)
