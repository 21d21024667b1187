"""History of a real sidecar, read from this process."""

import random
import threading
import time

import pytest
import requests

import killcord
from killcord.exporters.history.files.parts import readable
from killcord.exporters.history.reader import find_store
from killcord.testing import Sidecar
from tests import otlp
from tests.support import eventually

pytestmark = pytest.mark.slow

TOTALS = """
SELECT (SELECT [count(*), count(DISTINCT span_id)] FROM spans WHERE service = $service),
       (SELECT [count(*), sum(input_tokens)] FROM calls WHERE service = $service AND agent = 'researcher'),
       (SELECT [count(*), sum(steps)] FROM runs WHERE service = $service)
"""


def send(sidecar, request):
    """Until it is acknowledged, as an exporter does."""

    def acknowledged():
        try:
            headers = {"Content-Type": "application/x-protobuf"}
            return requests.post(sidecar.url + "/v1/traces", request, headers=headers, timeout=30).ok
        except requests.RequestException:
            return False

    eventually(acknowledged, timeout=120)


def send_run(sidecar, service):
    """The root comes last, so the ledger revises both calls."""
    root = otlp.agent("researcher", base=time.time_ns())
    for spans in (
        [otlp.chat(parent=root, base=time.time_ns()), otlp.chat(7, parent=root, base=time.time_ns())],
        [root],
    ):
        send(sidecar, otlp.request(*spans, resource={"service.name": service}))


def totals(runs):
    return [([3 * runs, 3 * runs], [2 * runs, 107 * runs], [runs, 2 * runs])]


def test_totals_are_exact_on_every_query_during_ingest_compaction_and_kills(tmp_path):
    with Sidecar(tmp_path / "data") as sidecar:
        history, store = killcord.connect(sidecar.data), find_store(sidecar.data)

        def ask(service):
            return history.execute(TOTALS, {"service": service}).fetchall()

        for _ in range(20):
            send_run(sidecar, "settled")
        eventually(lambda: ask("settled") == totals(20))

        done, sent = threading.Event(), []

        def ingest():
            while not done.wait(0.02):
                sent.append(send_run(sidecar, "busy"))

        def crash_twice_then_wait_for_a_merge():
            rng = random.Random(1)
            try:
                for _ in range(2):
                    time.sleep(1 + rng.random())
                    sidecar.kill()
                    sidecar.start()
                for table in ("spans", "calls", "runs"):
                    eventually(lambda table=table: any(part.generation for part in readable(store.names(table))), 120)
                merged.append(time.sleep(0.5))
            finally:
                done.set()

        merged, queries = [], 0
        threads = [threading.Thread(target=work) for work in (ingest, crash_twice_then_wait_for_a_merge)]
        for thread in threads:
            thread.start()
        try:
            while not done.wait(0.05):
                assert ask("settled") == totals(20)
                queries += 1
        finally:
            for thread in threads:
                thread.join()
        assert merged and queries > 10
    assert ask("busy") == totals(len(sent))


def test_with_content_dropped_no_file_holds_it_and_calls_still_count(tmp_path):
    secret = "the customer's own words"
    span = otlp.chat(more={"gen_ai.input.messages": secret}, base=time.time_ns())
    with Sidecar(tmp_path / "data", args=["--drop-content"]) as sidecar:
        send(sidecar, otlp.request(span))
        sidecar.kill()
        files = [path.read_bytes() for path in sidecar.data.rglob("*") if path.is_file()]
        assert any(b"gen_ai.input.messages" in content for content in files)
        assert not any(secret.encode() in content for content in files)
        sidecar.start()
    query = "SELECT attributes ->> 'gen_ai.input.messages', tokens FROM spans JOIN calls USING (span_id)"
    assert killcord.connect(sidecar.data).sql(query).fetchall() == [("(dropped)", 110)]
