"""A freeze kills the runs that it covers, and refuses new ones until it is lifted."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from killcord.budgets.control import freezing
from killcord.budgets.control.runs import NotApplicable
from killcord.protocol import budget_api
from killcord.protocol.operator_api import Freeze
from killcord.storage.decisions import AlreadyDecided
from tests import otlp
from tests.deliveries.workers import Queue


@pytest.fixture
def queue(db):
    made = Queue(db)
    with made.http:
        yield made


def freeze(queue, kill=True, **request):
    reply = queue.db.transact(lambda tx: freezing.freeze(tx, Freeze(**request)))
    if kill:
        queue.ledger.kill_frozen(queue.db)
    return reply


def unfreeze(queue, **request):
    return queue.db.transact(lambda tx: freezing.unfreeze(tx, Freeze(**request)))


def through_proxy(queue, run, ends, version=None):
    opens = budget_api.Opening(tags={"tenant": "acme"}, version=version, ends=ends, resumable=ends == "when_quiet")
    return queue.do("reserve", budget_api.OpenAndReserve(id=f"{run}{queue.db.clock()}", run_id=run, opens=opens))


def test_it_covers_only_runs_that_have_all_its_labels(queue):
    for run, service, tenant in (("a", "shop", "acme"), ("b", "shop", "zeta"), ("c", "depot", "acme")):
        queue.open(run, {"tenant": tenant}, service)
    assert freeze(queue, service="shop", tags={"tenant": "acme"}, by="Dana", note="Runaway").killed == 1
    assert [queue.call(run).decision for run in "abc"] == ["kill", "continue", "continue"]
    assert "Dana has frozen service 'shop', tenant 'acme': Runaway" in queue.open("d", {"tenant": "acme"}).kill.message


def test_jobs_wait_as_dead_letters_and_go_on_once_it_is_lifted(queue, clock):
    queue.deliver("live")
    queue.deliver("waiting").end(ending="paused")
    freeze(queue, service="shop")
    clock.advance(1)
    assert {queue.deliver(run).opened.decision for run in ("live", "waiting", "new", "new")} == {"kill"}
    assert len(queue.letters()) == 3
    with pytest.raises(NotApplicable, match="unfreeze"):
        queue.top_up("live")
    unfreeze(queue, service="shop")
    clock.advance(1)
    assert queue.status("live").state == "paused"
    assert {queue.deliver(run).end().decision for run in ("live", "waiting", "new")} == {"continue"}
    assert (queue.letters(), queue.rate()) == ([], (3, 3))


def test_a_job_of_a_frozen_version_goes_on_under_another(queue):
    queue.deliver(version="1.1")
    freeze(queue, version="1.1")
    assert queue.deliver(version="1.0").call().decision == "continue"
    assert queue.deliver("other", version="1.1").opened.decision == "kill"


def test_refused_requests_make_no_dead_letters_and_a_session_comes_back(queue, clock):
    freeze(queue, tags={"tenant": "acme"})
    assert {through_proxy(queue, f"call-{n}", "with_call").decision for n in range(5)} == {"kill"}
    assert (queue.letters(), queue.events("run.killed")) == ([], [])
    assert (queue.counter("refused_runs"), queue.counter("deliveries"), queue.counter("kills")) == (5, 0, 0)
    assert through_proxy(queue, "session", "when_quiet").decision == "kill"
    unfreeze(queue, tags={"tenant": "acme"})
    clock.advance(1)
    assert through_proxy(queue, "session", "when_quiet").decision == "continue"


def test_a_call_after_its_runs_end_and_a_run_of_spans_are_stopped(queue):
    queue.open()
    queue.end()
    freeze(queue, service="shop")
    assert queue.call().decision == "kill"
    call = otlp.chat(more={"killcord.run.id": "spans"}, parent=otlp.span())
    queue.send(otlp.request(call, resource={"service.name": "shop"}))
    assert queue.status("spans").state == "killed"


def test_the_kills_are_made_even_if_the_sidecar_dies_first(queue, clock):
    queue.open()
    freeze(queue, kill=False, service="shop")
    clock.advance(1)
    queue.sweep()
    assert queue.status().state == "killed"


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("stalls", [False, True])
def test_a_run_that_is_opening_on_another_sidecar_is_killed_too(queue, clock, batched, stalls):
    decided, may_commit = threading.Event(), threading.Event()

    def open_slowly(tx):
        request = budget_api.OpenRun(id="r", name="job", service="shop")
        queue.ledger.decide(tx, [request]) if batched else queue.ledger.open_run(tx, request)
        decided.set()
        may_commit.wait(30)

    def freeze_waits():
        return queue.db.read(lambda tx: tx.rows("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))

    with ThreadPoolExecutor() as threads:
        opening = threads.submit(queue.db.transact, open_slowly)
        assert decided.wait(30)
        frozen = threads.submit(freeze, queue, service="shop")
        while not frozen.done() and (stalls or not freeze_waits()):
            wait([frozen], 0.002)
        may_commit.set()
        opening.result(), frozen.result()
    if stalls:
        clock.advance(1)
        queue.sweep()
    assert queue.status().state == "killed"


def test_a_run_of_the_proxy_goes_by_each_calls_version_and_is_not_dead_for_being_idle(queue, clock):
    def call(version):
        clock.advance(1)
        if (decision := through_proxy(queue, "chat", "when_quiet", version).decision) == "continue":
            queue.settle(f"chat{clock()}", run="chat")
        return decision

    assert call("2") == "continue"
    freeze(queue, version="2")
    assert [call(version) for version in "2312"] == ["kill", "continue", "continue", "kill"]
    assert queue.letters() == []


def test_a_run_that_is_killed_while_frozen_stays_killed(queue):
    queue.deliver()
    freeze(queue, service="shop")
    queue.kill()
    unfreeze(queue, service="shop")
    assert queue.deliver().opened.kill.budget == "operator"


def test_a_freeze_that_still_stands_is_named(queue):
    queue.open(tags={"tenant": "acme"})
    freeze(queue, tags={"tenant": "acme"})
    freeze(queue, service="shop", by="Sam")
    assert "service 'shop' covers are still stopped" in unfreeze(queue, tags={"tenant": "acme"}).decided.summary
    assert "Sam has frozen service 'shop'" in queue.open().kill.message


def test_an_unfreeze_sent_again_leaves_a_newer_freeze(queue):
    freeze(queue, service="shop", by="Dana")
    unfreeze(queue, service="shop", by="Dana")
    freeze(queue, service="shop", by="Sam")
    with pytest.raises(AlreadyDecided, match="frozen again"):
        unfreeze(queue, service="shop", by="Dana")
    assert unfreeze(queue, service="shop", by="Dana", note="Agreed with Sam").decided.kind == "unfreeze"


def test_the_first_decision_stands(queue):
    first = freeze(queue, service="shop", by="Dana").decided
    with pytest.raises(AlreadyDecided, match="Dana decided first"):
        freeze(queue, service="shop", by="Sam")
    with pytest.raises(NotApplicable, match="Frozen: service 'shop'"):
        unfreeze(queue, service="shop", version="1")
    unfreeze(queue, service="shop", by="Sam")
    with pytest.raises(AlreadyDecided, match="Sam decided first"):
        unfreeze(queue, service="shop", by="Dana")
    freeze(queue, service="shop", by="Kim")
    with pytest.raises(AlreadyDecided, match="Kim decided first"):
        unfreeze(queue, service="shop", by="Dana", seen=first.id)
