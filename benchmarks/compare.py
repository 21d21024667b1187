"""killcord beside its peers, in one run. `make bench` runs it; `python -m benchmarks.compare --help` has the options.

Peers are installed first. Then everything moves to a network namespace that has only loopback.
"""

import argparse
import asyncio
import contextvars
import multiprocessing
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import grpc
import openai
import psutil
import uvloop

import killcord
from benchmarks import clients, gate_overhead, peers, proxies
from benchmarks.driver import JSON, Connection, mebibytes, metrics, percentile, rate
from benchmarks.history_load import SPANS
from killcord.sidecar.cli.output import show
from killcord.testing import Sidecar

Row = tuple[str, str, str, str, str, bool]
EXPORTERS = 6


def sustained(transport: str, seconds: float) -> float:
    """Spans a second, which count only if history kept up and holds every one."""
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

    with clients.sidecar() as running:
        found = uvloop.run(measure(running))
        time.sleep(5)
        ((stored,),) = killcord.connect(running.data).sql("SELECT count(*) FROM spans").fetchall()
    print(f"  {transport}: {found:,.0f} spans/s; history was at most {max(lags):.1f} s behind", flush=True)
    assert stored == sent, f"5 s after the last of {sent} spans, history had {stored}"
    assert max(lags) < 5, "history fell behind"
    return found


def mlflow(seconds: float, *, lean: bool) -> tuple[float, float]:
    """Its idle memory once it has settled, and the spans a second that it takes from one exporter."""
    with peers.mlflow(lean=lean) as peer:
        process = psutil.Process(peer.pid)

        def busy() -> float:
            return sum(sum(one.cpu_times()[:2]) for one in (process, *process.children(recursive=True)))

        for _ in range(20):
            before = busy()
            time.sleep(3)
            if busy() - before < 0.3:
                break
        exporter = clients.exporter(peer.url, clients.requests(), headers="x-mlflow-experiment-id: 0\r\n")
        return mebibytes(peer.pid), uvloop.run(rate([exporter], seconds))


def ingest(seconds: float) -> Iterator[Row]:
    (_, theirs), (their_memory, lean) = mlflow(seconds, lean=False), mlflow(seconds / 3, lean=True)
    print(f"  MLflow: {theirs:,.0f} spans/s, and {lean:,.0f} for a third as long without its job runners", flush=True)
    ours = {
        name: sustained(name, seconds if name == "protobuf" else seconds / 3) for name in ("protobuf", "grpc", "json")
    }
    for name, label, floor in (("protobuf", "HTTP protobuf", 25), ("grpc", "gRPC", 20), ("json", "HTTP JSON", 5)):
        ratio = ours[name] / theirs
        yield (
            f"Spans/s, {label}",
            f"{ours[name]:,.0f}",
            f"MLflow {theirs:,.0f}",
            f"{ratio:.1f}x",
            f"{floor}x",
            ratio >= floor,
        )
    single = sustained("single", seconds / 3)
    yield "Requests/s of one span", f"{single:,.0f}", "", "", "1,500", single >= 1500

    async def under_load(url: str) -> None:
        agent = clients.agent(url, "acme", latencies)
        exporters = [clients.exporter(url, clients.requests()) for _ in range(2)]
        await asyncio.gather(rate(exporters, seconds / 3, ours["protobuf"] / 2), rate([agent], seconds / 3, 100))

    latencies: list[float] = []
    with clients.sidecar() as running:
        uvloop.run(under_load(running.url))
    p99 = percentile(latencies, 99)
    yield "Decision p99 at half that ingest, ms", f"{p99:.1f}", "", "", "20", p99 <= 20

    with clients.sidecar() as running:
        time.sleep(8)
        memory = mebibytes(running.process.pid)
    share = memory / their_memory
    yield "Idle memory, MiB", f"{memory:.0f}", f"lean MLflow {their_memory:.0f}", f"{share:.2f}", "0.33", share <= 1 / 3


def gate(seconds: float) -> Iterator[Row]:
    ours, theirs = multiprocessing.Pipe()
    provider = multiprocessing.get_context("spawn").Process(target=gate_overhead.serve, args=[theirs], daemon=True)
    provider.start()
    direct, outside = openai.OpenAI(base_url=(url := ours.recv()), api_key="mock"), contextvars.copy_context()
    with peers.litellm(url) as litellm, clients.sidecar() as running:
        os.environ["KILLCORD_URL"] = running.url
        proxied, prompt = openai.OpenAI(base_url=litellm.url, api_key=peers.LITELLM_KEY), gate_overhead.SENTENCE * 4

        def median(client: openai.OpenAI) -> float:
            took = statistics.median(gate_overhead.milliseconds(client, prompt, 0) for _ in range(50))
            time.sleep(0.1)
            return took

        def take_turns(count: int) -> list[tuple[float, float, float]]:
            """50 calls each, so that all three meet the same noise and none meets another's aftermath.

            This is not a generator, since a block in one guards all that its code calls, in any context.
            """
            with killcord.run("bench", steps=100 * count, tags={"tenant": "acme"}) as run:
                found = [
                    (outside.run(median, direct), median(direct), outside.run(median, proxied)) for _ in range(count)
                ]
                assert run.status().used.steps == 50 * count, "the gate did not see exactly the guarded calls"
            return found

        turns = take_turns(max(int(seconds / 3), 2))
    ours.send("stop")
    bare, guarded, through_proxy = map(statistics.median, zip(*turns, strict=True))
    added, proxy = guarded - bare, through_proxy - bare
    yield (
        "Added to an openai call, p50 ms",
        f"{added:.2f}",
        f"LiteLLM {proxy:.2f}",
        f"{added / proxy:.2f}",
        "0.20",
        added <= proxy / 5,
    )


def proxy(seconds: float) -> Iterator[Row]:
    added, rates = proxies.measure(seconds / 3)
    for name in ("a run's call", "a call with no run"):
        share, times = added[name] / added["Portkey"], rates[name] / rates["Portkey"]
        theirs = f"Portkey {added['Portkey']:.2f}", f"Portkey {rates['Portkey']:,.0f}"
        yield f"Added by the proxy to {name}, p50 ms", f"{added[name]:.2f}", theirs[0], f"{share:.2f}", "1", share <= 1
        yield "  Its calls/s, 32 clients", f"{rates[name]:,.0f}", theirs[1], f"{times:.2f}x", "1x", times >= 1


def decisions(seconds: float) -> Iterator[Row]:
    def their_agent(url: str) -> clients.Client:
        connection, trace = Connection(url), secrets.token_hex(16)
        segments = (f"trace:{trace}", f"agent:{trace}", "tenant:acme")
        accounts = [{"budget_id": "b", "segment_key": segment, "period": "lifetime"} for segment in segments]

        async def call() -> int:
            await connection.ask("/v1/ledger/precheck", {"trace_id": trace, "budgets": accounts})
            event = {"kind": "spent_add", "trace_id": trace, "delta_micros": 3000, "targets": accounts}
            await connection.ask("/v1/ledger/events:batch", {"events": [event]})
            return 1

        return call

    with peers.agentplane() as agentplane:
        theirs = uvloop.run(rate([their_agent(agentplane.url) for _ in range(32)], seconds / 3))
    with clients.sidecar() as running:
        ours = uvloop.run(rate([clients.agent(running.url, "acme") for _ in range(32)], seconds / 3))
    yield (
        "Reserve and settle pairs/s, 32 clients",
        f"{ours:,.0f}",
        f"agentplane {theirs:,.0f}",
        f"{ours / theirs:.1f}x",
        "10x",
        ours >= 10 * theirs,
    )


def start(seconds: float) -> Iterator[Row]:
    def ready() -> float:
        began = time.perf_counter()
        with clients.sidecar():
            return time.perf_counter() - began

    def importing() -> float:
        code = "import time; t = time.perf_counter(); from killcord import run; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code])) * 1000

    took = statistics.median(ready() for _ in range(5))
    yield "From start to a first priced call, s", f"{took:.2f}", "", "", "2", took <= 2
    took = statistics.median(importing() for _ in range(5))
    yield "from killcord import run, ms", f"{took:.0f}", "", "", "300", took <= 300


def main() -> int:
    parts = {part.__name__: part for part in (ingest, gate, proxy, decisions, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of sustained ingest; the other loads take a third")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--isolated", action="store_true", help="this process already has no network but loopback")
    options = parser.parse_args()
    if not options.isolated:
        peers.install()
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", "benchmarks.compare"]
        return subprocess.call(["unshare", "-n" if os.geteuid() == 0 else "-rn", *inside, "--isolated", *sys.argv[1:]])
    rows = []
    for name in options.only:
        print(f"Measuring {name}...", flush=True)
        rows += parts[name](options.seconds)
    show(
        ("measure", "killcord", "peer", "ratio", "floor", "met"),
        [(*row[:5], "yes" if row[5] else "NO") for row in rows],
    )
    return int(not all(row[5] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
