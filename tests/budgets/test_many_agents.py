"""A run whose idle agents are kept apart behaves as one that is kept whole."""

import random
from contextlib import closing

import pytest

from killcord.budgets.ledger.stored import idle_agents
from killcord.protocol import budget_api as api
from killcord.storage.database import SECOND
from killcord.storage.sqlite.database import Sqlite
from tests.budgets.test_batches import told, watched
from tests.ledger import Bench

POLICY = """
budgets:
  - {name: agents, per: agent, limits: {steps: 3, seconds: 40}}
  - {name: daily, per: tenant, window: day, limits: {usd: 1000}}
"""


def requests(seed):
    """Agents come back after others have worked. The tenant's tag comes late, and one run is inside the other."""
    rng, calls = random.Random(seed), [("c", "r")]
    yield api.OpenRun(id="r", name="job")
    for number in range(10**6):
        agents = [f"a{rng.randrange(number // 6 + 1)}" for _ in range(rng.choice([1, 1, 2]))]
        run, (call, owner) = rng.choice(["r", "r", "r", "inner"]), rng.choice(calls[-3:])
        match rng.choices(range(6), [1, 1, 4, 12, 30, 50])[0]:
            case 0:
                yield api.OpenRun(id=run, name="job", outer_run_id="r", outer_agents=agents)
            case 1:
                yield api.EndRun(run_id=run)
            case 2:
                yield api.OpenAgent(run_id=run, agents=agents[:1], entry="e", limits=api.Limits(steps=2))
            case 3:
                yield api.EndAgent(run_id=run, agents=agents[:1], entry="e")
            case 4:
                calls.append((f"c{number}", run))
                opens = api.Opening(tags={"tenant": "acme"}) if number > 250 else None
                yield api.OpenAndReserve(id=f"c{number}", run_id=run, agents=agents, usd=1, opens=opens)
            case 5:
                yield api.Settle(id=call, run_id=owner, usd=rng.random(), estimated=rng.random() < 0.3)


def count(db, table):
    return db.read(lambda tx: tx.row(f"SELECT count(*) FROM {table}"))[0]


@pytest.mark.parametrize("seed", range(2))
def test_decisions_statuses_and_history_are_those_of_a_whole_run(db, clock, tmp_path, monkeypatch, seed):
    rng, stream, times_apart = random.Random(seed), requests(seed), 0
    with closing(Sqlite(tmp_path / "whole.db", clock)) as other:
        apart, whole = watched(db, POLICY), watched(other, POLICY)

        def on_both(work):
            found = []
            for bench, many in ((apart, 2), (whole, 10**6)):
                monkeypatch.setattr(idle_agents, "MANY", many)
                found.append(work(bench))
            assert found[0] == found[1]

        for turn in range(150):
            batch = [next(stream) for _ in range(rng.randint(1, 5))]
            on_both(lambda bench, b=batch: told(bench.db.transact(lambda tx: bench.ledger.decide(tx, b))))
            times_apart += count(db, "idle_agents")
            clock.now += rng.randrange(SECOND // 4)
            if turn % 10 == 9:
                on_both(lambda bench: (bench.status("r"), bench.status("inner")))
        on_both(lambda bench: bench.db.read(lambda tx: tx.rows("SELECT id, steps, nano_usd FROM accounts")))
        on_both(lambda bench: [bench.end(run) for run in ("inner", "r") if bench.status(run)])
        on_both(lambda bench: sorted(bench.runs(), key=lambda record: record.id))
    assert (times_apart > 100, count(db, "idle_agents")) == (True, 0)


@pytest.fixture
def crowd(db):
    bench = Bench(db)
    bench.policy(POLICY)
    bench.open(steps=1000)
    for number in range(200):
        bench.call(agents=[f"agent-{number}"], usd=0.001)
    return bench


def test_a_decision_writes_little_however_many_agents_there_are(crowd):
    def stored():
        sizes = "SELECT (SELECT length(state) FROM runs), (SELECT sum(length(records)) FROM outbox)"
        return crowd.db.read(lambda tx: (*tx.row(sizes), tx.rows("SELECT state FROM idle_agents")))

    (_, history_before, idle_before), _ = stored(), crowd.call(agents=["agent-0"], usd=0.001)
    row, history, idle = stored()
    assert (row < 1000, history - history_before < 1000, idle) == (True, True, idle_before)


def test_an_idle_agent_keeps_its_limit(crowd):
    assert [crowd.call(agents=["agent-0"], usd=0.001).decision for _ in range(3)] == ["continue", "continue", "kill"]


def test_history_has_its_totals_a_second_later(crowd, clock):
    for _ in range(2):
        clock.now += SECOND // 2
        crowd.call(agents=["agent-0"], usd=0.001)
    crowd.sweep()
    (record,) = crowd.runs()
    assert (record.steps, len(record.agent_ns), record.state) == (202, 200, "running")
