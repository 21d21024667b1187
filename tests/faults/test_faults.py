"""A full disk, a clock that jumps, clients that stall, and crashes: a clear refusal, then recovery."""

import gzip
import resource
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest
import requests

import killcord
from killcord.budgets.ledger.sweep import follow_clock
from killcord.storage.clock import SteadyClock
from killcord.storage.migrations import migrate
from killcord.storage.schema import SCHEMA
from killcord.storage.sqlite.database import Sqlite
from killcord.testing import Sidecar
from tests.ledger import Bench
from tests.otlp import chat, request
from tests.support import FakeClock, eventually

pytestmark = pytest.mark.slow

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="limits another process with prlimit")


def export(server, body, media_type="application/x-protobuf", **headers):
    return requests.post(f"{server.url}/v1/traces", body, headers={"Content-Type": media_type, **headers}, timeout=30)


def stored(server):
    return killcord.connect(server.data).execute("SELECT (SELECT count(*) FROM spans), count(*) FROM calls").fetchone()


@linux_only
def test_a_full_disk_is_a_retryable_refusal_and_then_nothing_is_lost(tmp_path):
    bodies = [request(chat()) for _ in range(2)]
    with Sidecar(tmp_path / "data") as server:
        assert export(server, bodies[0]).ok
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        opening = requests.post(f"{server.url}/v1/runs", json={"id": "r", "name": "job"})
        for reply in (export(server, bodies[1]), opening):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
            assert b"The ledger cannot be written" in reply.content
        assert requests.get(f"{server.url}/metrics").ok
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert export(server, bodies[1]).ok
        eventually(lambda: stored(server) == (2, 2))


@pytest.mark.parametrize("jump", [86_400, -86_400])
def test_a_clock_that_jumps_neither_fires_a_deadline_nor_puts_it_off(tmp_path, caplog, jump):
    caplog.set_level("WARNING")
    wall, ticks = FakeClock(), FakeClock(0)
    db = Sqlite(tmp_path / "ledger.db", clock := SteadyClock(wall, ticks))
    migrate(db, SCHEMA)
    bench = Bench(db)

    def wait(seconds):
        for _ in range(seconds):
            wall.advance(1)
            ticks.advance(1)
            follow_clock(db, clock)
            bench.sweep()

    bench.open(seconds=100)
    bench.reserve("a", lease_seconds=100)
    wall.advance(jump)
    wait(99)
    assert clock() == wall() and f"jumped by {jump:+} s" in caplog.text
    assert (bench.status().decision, bench.status().held.steps) == ("continue", 1)
    wait(1)
    assert (bench.status().reason, bench.status().held.steps) == ("wall_clock_budget_exceeded", 0)
    db.close()


@pytest.mark.parametrize("path", ["/v1/traces", "/v1/runs"])
def test_a_client_that_stalls_or_vanishes_holds_up_nobody(sidecar, path):
    def queued():
        return "killcord_ingest_queue_bytes 0.0" not in requests.get(f"{sidecar.url}/metrics").text

    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9999\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(sidecar.url).port)) as stalled:
        stalled.sendall(head.encode() + b'{"resourceSpans": [')
        eventually(lambda: queued() == (path == "/v1/traces"))
        assert export(sidecar, request(chat())).ok
    eventually(lambda: not queued())
    assert "Traceback" not in sidecar.log


def wrapped(field, body):
    """A length-delimited protobuf field."""
    size, length = len(body), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([field << 3 | 2]) + length + bytes([size]) + body


@linux_only
def test_bombs_and_deep_nesting_are_refused_under_a_memory_cap(tmp_path):
    value = b""
    for _ in range(5000):
        value = wrapped(5, wrapped(1, value))
    nested = wrapped(1, wrapped(1, wrapped(1, wrapped(2, value))))
    zipped = {"Content-Encoding": "gzip"}
    with Sidecar(tmp_path / "data") as server:
        assert export(server, request(chat())).ok
        cap = psutil.Process(server.process.pid).memory_info().data + (600 << 20)
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
        assert export(server, gzip.compress(bytes(100 << 20)) * 100, **zipped).status_code == 413
        assert export(server, nested).status_code == 400
        assert export(server, b'{"resourceSpans":' + b"[" * 10**6, "application/json").status_code == 400
        # Each of these is within the size limit, and would decode to gigabytes.
        empty_spans = wrapped(1, wrapped(2, b"\x12\x00" * 30_000_000))
        assert export(server, gzip.compress(empty_spans), **zipped).status_code == 413
        empty_objects = b'{"resourceSpans":[' + b"{}," * 20_000_000 + b"{}]}"
        assert export(server, gzip.compress(empty_objects), "application/json", **zipped).status_code == 413
        assert export(server, request(chat())).ok


@pytest.mark.parametrize("script", ["crashes --kills 4", "overload --seconds 6"])
def test_the_fault_scripts_find_nothing_wrong(script):
    command = [sys.executable, "-m", *f"benchmarks.faults.{script}".split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
