import gzip
import random
import shutil
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from prometheus_client import CollectorRegistry

from killcord.exporters import forward_queue
from killcord.exporters.forward import Forwarder
from tests.exporters.receiver import Receiver


class Backend(Receiver):
    def names(self):
        return [name for request in self.accepted for name in names_in(request)]


class Sidecar:
    """A forwarder with its metrics. Making another on the same folder is a restart."""

    def __init__(self, folder, url, clock, headers=None, **options):
        self.registry = CollectorRegistry()
        forwarder = Forwarder(folder, url, headers, self.registry, clock=clock, **options)
        self.enqueue, self.send = forwarder.enqueue, forwarder.send

    def drain(self):
        while self.send():
            pass

    def count(self, result):
        return self.registry.get_sample_value("killcord_forward_requests_total", {"result": result})


@pytest.fixture
def backend():
    with Backend() as running:
        yield running


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "forward"


@pytest.fixture
def sidecar(folder, backend, clock):
    return Sidecar(folder, backend.url, clock)


def request(*names, padding=0):
    message = ExportTraceServiceRequest()
    resource = message.resource_spans.add()
    resource.resource.attributes.add(key="service.name").value.string_value = "support"
    scope = resource.scope_spans.add()
    for name in names:
        scope.spans.add(name=name).attributes.add(key="pad").value.bytes_value = random.Random(name).randbytes(padding)
    return message.SerializeToString()


def decoded(received):
    return ExportTraceServiceRequest.FromString(gzip.decompress(received.body))


def names_in(received):
    resources = decoded(received).resource_spans
    return [span.name for resource in resources for scope in resource.scope_spans for span in scope.spans]


@pytest.mark.parametrize(("given", "path"), [("", "/v1/traces"), ("/otel/v2/trace", "/otel/v2/trace")])
def test_small_requests_go_on_together_with_the_headers(folder, backend, clock, given, path):
    sidecar = Sidecar(folder, backend.url + given, clock, {"x-api-key": "hush"})
    sidecar.enqueue([request("a", "b"), request("c")])
    sidecar.drain()
    (received,) = backend.seen
    assert (received.path, names_in(received)) == (path, ["a", "b", "c"])
    assert received.headers["x-api-key"] == "hush"
    assert (sidecar.count("sent"), list(folder.iterdir())) == (2, [])


@pytest.mark.parametrize("trouble", [None, 401, 404, 429, 500, 503])
def test_spans_wait_out_trouble_and_a_restart(folder, backend, clock, sidecar, trouble):
    backend.answer = lambda received: trouble
    sidecar.enqueue([request("a")])
    sidecar.drain()
    sidecar.drain()
    assert len(backend.seen) == 1
    backend.answer = lambda received: 200
    restarted = Sidecar(folder, backend.url, clock)
    restarted.enqueue([request("b")])
    restarted.drain()
    assert backend.names() == ["a", "b"]


def test_a_backend_that_hangs_does_not_hold_up_the_queue(backend, sidecar):
    entered, leave = threading.Event(), threading.Event()
    backend.answer = lambda received: (entered.set(), leave.wait(30), 200)[-1]
    sidecar.enqueue([request("a")])
    sender = threading.Thread(target=sidecar.drain)
    sender.start()
    assert entered.wait(30)
    sidecar.enqueue([request("b")])
    assert backend.names() == []
    leave.set()
    sender.join()
    assert backend.names() == ["a", "b"]


def test_a_full_queue_drops_the_oldest_and_counts_them(folder, backend, clock):
    sidecar = Sidecar(folder, backend.url, clock, max_bytes=100_000)
    for number in range(30):
        sidecar.enqueue([request(str(number), padding=19_000)])
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 100_000
    sidecar.drain()
    assert (backend.names(), sidecar.count("dropped")) == (["26", "27", "28", "29"], 26)
    assert sidecar.registry.get_sample_value("killcord_forward_queue_bytes") == 0


def test_the_queue_leaves_the_last_of_the_disk_to_the_ledger(folder, sidecar, monkeypatch):
    monkeypatch.setattr(forward_queue, "KEEP_FREE_BYTES", shutil.disk_usage(folder).total)
    sidecar.enqueue([request("a")])
    assert (sidecar.count("dropped"), list(folder.iterdir())) == (1, [])


def test_a_disk_that_fails_is_counted_and_not_raised(folder, sidecar):
    folder.rmdir()
    sidecar.enqueue([request("a")])
    assert sidecar.count("dropped") == 1


def test_a_refused_request_costs_none_of_those_batched_with_it(backend, sidecar):
    backend.answer = lambda received: 400 if "bad" in names_in(received) else 200
    sidecar.enqueue([request(name) for name in ("a", "b", "bad", "c", "d")])
    sidecar.drain()
    assert sorted(backend.names()) == ["a", "b", "c", "d"]
    assert (sidecar.count("sent"), sidecar.count("refused")) == (4, 1)


def test_a_request_too_large_for_the_backend_is_divided_and_keeps_its_resource(backend, sidecar):
    backend.answer = lambda received: 413 if len(received.body) > 2500 else 200
    sidecar.enqueue([request(*"abcdefg", padding=1000), request("huge", padding=3000)])
    sidecar.drain()
    assert (sorted(backend.names()), sidecar.count("refused")) == (list("abcdefg"), 1)
    resources = [resource.resource for received in backend.accepted for resource in decoded(received).resource_spans]
    assert {resource.attributes[0].value.string_value for resource in resources} == {"support"}


def test_a_batch_that_breaks_the_backend_does_not_block_those_behind_it(backend, clock, sidecar):
    backend.answer = lambda received: 500 if "bad" in names_in(received) else 200
    sidecar.enqueue([request("bad")])
    sidecar.enqueue([request("a")])
    sidecar.drain()
    clock.advance(1)
    sidecar.drain()
    assert backend.names() == ["a"]


def test_a_partial_success_is_counted_and_not_sent_again(backend, sidecar):
    reply = ExportTraceServiceResponse(partial_success={"rejected_spans": 1}).SerializeToString()
    backend.answer = lambda received: (200, {}, reply)
    sidecar.enqueue([request("a", "b")])
    sidecar.drain()
    assert (len(backend.seen), sidecar.count("refused")) == (1, 1)


def test_a_damaged_file_is_passed_over(folder, backend, sidecar):
    sidecar.enqueue([request("a")])
    sidecar.enqueue([request("b")])
    min(folder.iterdir()).write_bytes(b"\x92")
    sidecar.drain()
    assert (backend.names(), sidecar.count("dropped")) == (["b"], 1)


def test_a_header_that_cannot_be_sent_is_refused_at_the_start_and_not_repeated(folder, backend, clock):
    with pytest.raises(ValueError, match="'x-api-key' must be printable") as refusal:
        Sidecar(folder, backend.url, clock, {"x-api-key": "hush\n"})
    assert "hush" not in str(refusal.value)


def test_stray_files_in_the_queue_are_left_alone(folder, backend, clock, sidecar):
    sidecar.enqueue([request("a")])
    files = [folder / name for name in ("1-1 copy.batch", "1-2-3.batch", "5-1.batch", ".DS_Store")]
    folders = [folder / name for name in ("2.draft.draft", f"{0:020}-1.batch")]
    for path in files + folders:
        path.touch() if path in files else path.mkdir()
    restarted = Sidecar(folder, backend.url, clock)
    restarted.drain()
    assert (backend.names(), restarted.count("dropped")) == (["a"], 0)
    assert set(folder.iterdir()) == {*files, *folders}


def test_a_file_that_cannot_be_read_holds_up_no_other_and_goes_when_it_can(folder, backend, sidecar):
    sidecar.enqueue([request("a")])
    (path,) = folder.iterdir()
    kept = path.rename(folder / "kept")
    path.mkdir()
    sidecar.enqueue([request("b")])
    for _ in range(2):
        with pytest.raises(IsADirectoryError):
            sidecar.drain()
    assert backend.names() == ["b"]
    path.rmdir()
    kept.rename(path)
    sidecar.drain()
    assert backend.names() == ["b", "a"]
