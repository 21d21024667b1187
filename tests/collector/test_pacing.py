"""How ingest shares the event loop with decisions, and its work with a second process."""

import asyncio
import gc
import json
import os
from collections import Counter
from functools import partial

import pytest

from killcord.collector import ingest
from killcord.collector.counting.count import Count
from killcord.collector.otlp import json_encoding
from killcord.collector.otlp.decoding import ExportTraceServiceRequest
from killcord.collector.otlp.errors import Malformed
from killcord.collector.preparing import Preparer
from killcord.protocol import budget_api
from killcord.storage.queues.spool import Spool
from killcord.storage.sqlite import database as sqlite
from tests.otlp import NOW, agent, chat, request, run_id, single_spans


def large(calls=300):
    root = agent("writer")
    return root, request(*(chat(100 + n, parent=root) for n in range(calls)), root)


def spooled(bench):
    spool = Spool()
    return bench.db.read(lambda tx: spool.load(tx, [member[0] for member in spool.waiting(tx)]))


def under_load(bench, monkeypatch):
    monkeypatch.setattr(ingest, "_HEAVY_BYTES", -1)
    return bench.ingest


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("in_worker", [False, True])
def test_after_a_decision_spans_commit_in_brief_slices_and_count_the_same(bench, monkeypatch, in_worker):
    monkeypatch.setattr(sqlite, "_SHARED_SECONDS", 3600)
    if in_worker:
        under_load(bench, monkeypatch)
    bench.send(large()[1], large()[1])
    assert len(spooled(bench)) == 2
    asyncio.run(bench.db.run(lambda tx: bench.ledger.open_run(tx, budget_api.OpenRun(id="r", name="job"))))
    root, body = large()
    bench.send(body)
    slices = [item.request for item in spooled(bench)[2:]]
    assert [len(single_spans([one])) for one in slices] == [60] * 5 + [1]
    assert single_spans(slices) == single_spans([body])
    assert bench.status(run_id(root)).used.steps == 300
    assert {call.agent for call in bench.calls()} == {"writer"}


def test_requests_share_a_commit_whichever_process_read_them_and_each_has_its_own_answer(bench, monkeypatch):
    async def once_all_wait():
        while 0 < len(bench.ingest._waiting) < len(bodies):
            await asyncio.sleep(0.01)

    async def send_at_once():
        return await asyncio.gather(*map(bench.ingest.submit, bodies))

    def count(*args):
        commits.append(len(args[3].spans))
        return Count(*args)

    for name, value in {"_IN_HAND": 0, "_LARGE_BYTES": 1000, "_let_others_run": once_all_wait, "Count": count}.items():
        monkeypatch.setattr(ingest, name, value)
    commits, (small, first, second) = [], ([chat(100 * n + m) for m in range(n * 10 + 1)] for n in range(3))
    bodies = [
        request(*small, resource={"service.name": "a"}),
        request(*first, resource={"service.name": "b"}),
        request(first[0], chat(trace=b"bad"), *second, resource={"service.name": "c"}),
    ]
    assert [result.rejected for result in asyncio.run(send_at_once())] == [0, 0, 1]
    assert set(commits) == {35}
    assert Counter(call.service for call in bench.calls()) == {"a": 1, "b": 11, "c": 21}
    assert {item.request: item.skip for item in spooled(bench)} == dict(zip(bodies, [[], [], [0, 1]], strict=True))


def test_a_batch_is_freed_without_the_garbage_collector(bench):
    def counts():
        return {id(found) for found in gc.get_objects() if type(found) is Count}

    gc.disable()
    try:
        earlier = counts()
        bench.send(large()[1])
        assert counts() <= earlier
    finally:
        gc.enable()


def test_a_transaction_that_is_run_again_gets_its_spans_as_they_came():
    preparer, (_, body) = Preparer(NOW, frozenset(), drop_content=False), large(3)
    for prepared in (preparer.here([body]), *preparer.to_send(body, 512)):
        prepared.batch().spans[0].agent = "inherited"
        assert prepared.batch().spans[0].agent is None


def test_a_large_request_waits_for_history_compressed_and_counts_at_its_full_size(bench):
    bench.send(body := large()[1])
    (item,) = spooled(bench)
    assert item.request == body and len(item.stored) < len(body) / 2
    assert bench.db.read(Spool().backlog) == len(body)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_under_load_json_is_converted_and_bad_bodies_are_refused_in_the_worker(bench, monkeypatch):
    def convert(body):
        return asyncio.run(loaded.compute(partial(json_encoding.to_protobuf, body, ExportTraceServiceRequest)))

    loaded = under_load(bench, monkeypatch)
    assert asyncio.run(loaded.compute(os.getpid)) != os.getpid()
    document = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "x"}]}]}]}).encode()
    assert convert(document) == json_encoding.to_protobuf(document, ExportTraceServiceRequest)
    with pytest.raises(Malformed, match="not OTLP JSON"):
        convert(b"[")
    monkeypatch.setattr(ingest, "_IN_HAND", 0)
    with pytest.raises(Malformed, match="not an OTLP trace request"):
        bench.send(large()[1][:-5])
    assert not bench.calls()
