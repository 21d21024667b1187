"""A batch of requests comes to the same as its requests one by one."""

import asyncio
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest

from killcord.budgets.ledger.unit_of_work import UnknownRun
from killcord.budgets.rules import Ledger
from killcord.errors import Conflict
from killcord.protocol import budget_api as api
from killcord.protocol.delivery_api import Delivery
from killcord.recovery import schema as recovery_schema
from killcord.sidecar.observers import DeadLetterObserver
from killcord.storage import counters, schema as storage_schema
from killcord.storage.batching import Batcher
from killcord.storage.database import SECOND, Lock
from killcord.storage.migrations import migrate
from killcord.storage.postgres.pipeline import Pipeline
from killcord.storage.queues import events
from killcord.storage.sqlite.database import Sqlite
from tests.ledger import Bench

POLICY = """
budgets:
  - {name: each, per: run, limits: {steps: 4, seconds: 10}}
  - {name: agents, per: agent, limits: {tokens: 5000}}
  - {name: daily, per: tenant, window: day, limits: {usd: 0.1}}
  - {name: all, per: service, limits: {steps: 20}, mode: shadow}
"""
RULES = {
    api.OpenRun: "open_run",
    api.EndRun: "end_run",
    api.OpenAgent: "open_agent",
    api.EndAgent: "end_agent",
    api.OpenAndReserve: "reserve",
    api.Settle: "settle",
    api.Extend: "extend",
}
on_postgres = pytest.mark.parametrize("db", ["postgres"], indirect=True)


ROOMY = POLICY.replace("usd: 0.1", "usd: 0.6").replace("steps: 20", "steps: 400")


def watched(db, policy=POLICY):
    migrate(db, storage_schema.SCHEMA, events.SCHEMA, recovery_schema.SCHEMA)
    bench = Bench(db)
    bench.ledger = Ledger(observers=[DeadLetterObserver()])
    bench.policy(policy)
    return bench


def requests(seed):
    """Runs come and go. Some requests are repeated, name what does not exist, or give a run another tenant."""
    rng, calls, entries = random.Random(seed), [("c", "r0")], [("e", "r0")]
    pick, often = rng.choice, lambda share: rng.random() < share
    for number in range(10**6):
        index = number // 50 + rng.randrange(4)
        run, agents = f"r{index}", pick([[], ["a"], ["a", "b"]])
        labels = {"name": "job", "service": "shop", "tags": {"tenant": f"t{(index + often(0.05)) % 3}"}}
        call, owner = pick(calls[-5:])
        match rng.choices(range(7), [4, 2, 1, 1, 8, 8, 2])[0]:
            case 0:
                entries.append((f"d{number}", run))
                outer = f"r{index - 3}" if often(0.4) else None
                more = {"ended": pick([None, None, None, "for_good", "will_retry"]), "version": pick("12")}
                yield api.OpenRun(id=run, outer_run_id=outer, delivery=Delivery(id=f"d{number}"), **labels, **more)
            case 1:
                delivery, ending = pick(entries[-4:])
                yield api.EndRun(run_id=ending, delivery=delivery, error=pick([None, "KeyError: k"]))
            case 2:
                yield api.OpenAgent(run_id=run, agents=["a"], entry=pick("xy"), limits=api.Limits(steps=5))
            case 3:
                yield api.EndAgent(run_id=run, agents=["a"], entry=pick("xy"))
            case 4:
                calls.append((call if often(0.1) else f"c{number}", run))
                yield api.OpenAndReserve(
                    id=calls[-1][0],
                    run_id=run,
                    agents=agents,
                    model="gpt-4o",
                    input_tokens=900,
                    max_output_tokens=pick([100, 3000]),
                    min_output_tokens=16,
                    part=pick([None, api.PartialHold(kind="slice", least=50)]),
                    opens=api.Opening(ends=pick(["when_quiet", "with_call"]), **labels) if often(0.3) else None,
                )
            case 5:
                usage = api.TokenUsage(input_tokens=800, output_tokens=rng.randrange(600))
                yield api.Settle(id=call, run_id=owner, usage=usage, estimated=often(0.3), answered=often(0.9))
            case 6:
                yield api.Extend(id=call, run_id=owner, wanted=rng.randrange(2000), needed=100)


def alone(bench, request):
    try:
        return bench.do(RULES[type(request)], request)
    except Exception as error:
        return error


def told(results):
    return [repr(result) if isinstance(result, Exception) else result for result in results]


def stored(bench):
    def read(tx):
        tables = {name: sorted(tx.rows(f"SELECT * FROM {name}")) for name in ("runs", "holds", "accounts", "traced")}
        rows = {name: [[*map(unpacked, row)] for row in found] for name, found in tables.items()}
        return rows | {"letters": sorted(tx.rows("SELECT run_id, reason FROM dead_letters"))}

    def unpacked(value):
        return msgspec.msgpack.decode(value) if isinstance(value, bytes) else value

    totals = Counter()
    for (name, labels), total in bench.db.read(counters.totals).items():
        # Of a run's letters of one instant, any may give it its reason.
        totals[name, () if name == "dead_lettered_runs" else labels] += total
    history = {record.id: (record.steps, record.nano_usd, record.kill_reason) for record in bench.runs()}
    return bench.db.read(read), totals, sorted(bench.calls(), key=lambda call: call.id), history


@pytest.mark.parametrize("seed", range(4))
def test_batches_give_the_decisions_and_rows_of_single_requests(db, clock, tmp_path, seed):
    rng, stream, kinds = random.Random(seed), requests(seed), set()
    with closing(Sqlite(tmp_path / "single.db", clock)) as other:
        batched, single = (watched(one, ROOMY if seed % 2 else POLICY) for one in (db, other))
        for _ in range(30):
            batch = [next(stream) for _ in range(rng.randint(1, 24))]
            results = db.transact(lambda tx, batch=batch: batched.ledger.decide(tx, batch))
            assert told(results) == told(alone(single, request) for request in batch)
            kinds |= {getattr(result, "decision", type(result)) for result in results}
            clock.now += rng.randrange(3 * SECOND)
        assert stored(batched) == stored(single)
        # A batch records a run as it leaves it, which may be after a reservation that alone would record nothing.
        states = {record.id: record.state for record in single.runs()}
        assert all(record.state in (states[record.id], single.status(record.id).state) for record in batched.runs())
    assert {"continue", "kill", UnknownRun, Conflict} <= kinds
    assert seed % 2 or "wait" in kinds


def reservation(call, run, tenant):
    opens = api.Opening(service="shop", tags={"tenant": tenant})
    return api.OpenAndReserve(id=call, run_id=run, model="gpt-4o", input_tokens=10, max_output_tokens=10, opens=opens)


@on_postgres
def test_a_batch_takes_as_few_round_trips_for_many_calls_as_for_one(db, monkeypatch):
    bench, trips, send = watched(db, ROOMY), [], Pipeline.send
    for number in range(20):
        bench.open(f"r{number}", {"tenant": f"t{number}"})
    monkeypatch.setattr(Pipeline, "send", lambda self: trips.append(threading.get_ident()) or send(self))
    reserving = [reservation(f"c{number}", f"r{number}", f"t{number}") for number in range(20)]
    settling = [api.Settle(id=one.id, run_id=one.run_id, usd=0.001) for one in reserving]
    # One trip more is for accounts that the batch before did not have.
    for batch, expected in ((reserving[:1], 3), (reserving[1:], 4), (settling[1:], 3)):
        trips.clear()
        assert {one.decision for one in db.transact(lambda tx, b=batch: bench.ledger.decide(tx, b))} == {"continue"}
        assert trips.count(threading.get_ident()) == expected


@on_postgres
@pytest.mark.parametrize("seed", range(2))
def test_batches_side_by_side_keep_to_a_limit_and_never_wait_for_each_other_in_a_circle(db, postgres, seed):
    bench = Bench(db)
    bench.budget("per: tenant, limits: {steps: 40}")
    for number in range(12):
        outer = f"r{number - 6}" if number >= 6 else None
        tags = {"tenant": f"t{number % 3}"}
        bench.do("open_run", api.OpenRun(id=f"r{number}", name="job", tags=tags, outer_run_id=outer, command=True))
    deadlocks = postgres.log.count("deadlock detected")

    def sidecar(name):
        rng, passed = random.Random(f"{seed}{name}"), 0
        for turn in range(12):
            batch = [reservation(f"{name}{turn}-{n}", f"r{n}", f"t{n % 3}") for n in rng.sample(range(12), 5)]
            results = db.transact(lambda tx, batch=batch: bench.ledger.decide(tx, batch))
            passed += sum(result.decision == "continue" for result in results)
        return passed

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(sidecar, "abcd")) == 3 * 40
    assert postgres.log.count("deadlock detected") == deadlocks


def test_a_request_that_breaks_its_batch_fails_alone(db):
    def apply(tx, numbers):
        batches.append(numbers)
        for number in numbers:
            tx.count("inverses", (), 12 // number)
        return [ValueError(number) if number == 5 else number for number in numbers]

    async def submit():
        batcher = Batcher(db, apply)
        return await asyncio.gather(*map(batcher.submit, (1, 0, 3, 5)), return_exceptions=True)

    batches = []
    one, zero, three, five = asyncio.run(submit())
    assert (one, type(zero), three, type(five), batches[0]) == (1, ZeroDivisionError, 3, ValueError, [1, 0, 3, 5])
    assert db.read(counters.totals) == {("inverses", ()): 12 + 4 + 2}


def test_a_crowd_that_asks_again_at_once_stays_in_one_batch(db, monkeypatch):
    monkeypatch.setattr("killcord.storage.batching._LONGEST_LINGER", 30)
    monkeypatch.setattr("killcord.storage.batching._LINGER", 10**6)

    async def ask_twice(batcher, delay):
        await batcher.submit(1)
        await asyncio.sleep(delay)
        await batcher.submit(2)

    async def submit(delays):
        batcher = Batcher(db, lambda tx, numbers: batches.append(numbers) or numbers)
        await asyncio.gather(*(ask_twice(batcher, delay) for delay in delays))

    batches = []
    asyncio.run(submit([0, 0.01, 0.02, 0.03]))
    assert batches == [[1] * 4, [2] * 4]
    batches.clear()
    asyncio.run(submit([0]))
    assert batches == [[1], [2]]


@on_postgres
def test_a_run_that_is_locked_elsewhere_does_not_keep_the_rest_of_its_batch_waiting(db):
    bench, locked, release = Bench(db), threading.Event(), threading.Event()

    def keep_locked(tx):
        tx.lock(Lock.RUN, ["stuck"])
        tx.rows("SELECT 1")
        locked.set()
        release.wait()

    async def submit():
        batcher = Batcher(db, bench.ledger.decide)
        stuck, free = (batcher.submit(reservation(run, run, "acme")) for run in ("stuck", "free"))
        first = (await free).decision, stuck.done()
        release.set()
        return *first, (await stuck).decision

    with ThreadPoolExecutor(1) as pool:
        pool.submit(db.transact, keep_locked)
        locked.wait()
        try:
            assert asyncio.run(submit()) == ("continue", False, "continue")
        finally:
            release.set()
