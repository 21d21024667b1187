"""Counting once, and one row for each thing in history, however long the ledger has had to let go of it."""

import random

import pytest

import killcord
from killcord.errors import Conflict
from killcord.protocol import budget_api
from killcord.recovery.listings import queries
from killcord.sidecar.background import expiry as background
from killcord.storage import counters
from killcord.storage.cleanup import archive, expiry
from tests.otlp import agent, chat, request, run_id, span, tool, usage

HOUR, DAY = 3600, 86_400
ONE_ROW_EACH = """
SELECT (SELECT count(*) FROM spans), (SELECT count(*) FROM calls), (SELECT count(*) FROM runs),
    (SELECT count(*) FROM calls JOIN runs USING (run_id)), (SELECT sum(steps) FROM runs)
"""


class Busy:
    """A whole sidecar with no room to keep anything past its time."""

    def __init__(self, recorder, clock):
        self.recorder, self.clock, self.db = recorder, clock, recorder.sidecar.db
        self.send, self.do = recorder.send, recorder.do

    def wait(self, seconds):
        self.clock.advance(seconds)
        self.recorder.sweep()
        self.recorder.expire()

    def rows(self, sql):
        self.recorder.sidecar.history.flush()
        return killcord.connect(self.recorder.sidecar.settings.data).sql(sql).fetchall()

    def count(self, table):
        return self.db.read(lambda tx: tx.rows(f"SELECT count(*) FROM {table}"))[0][0]

    def charged(self, name="calls"):
        return sum(value for (found, _), value in self.db.read(counters.totals).items() if found == name)

    def open_letters(self):
        return self.db.read(lambda tx: queries.dead_letters(tx, {}, queries.Paging())).total

    def deliver(self, run="order-17", error=None, **opening):
        self.do("open_run", budget_api.OpenRun(id=run, name="job", **opening))
        call = {"id": f"call-{self.clock()}", "run_id": run, "usd": 0.01}
        if (decision := self.do("reserve", budget_api.Reserve(**call))).kill:
            return decision
        self.do("settle", budget_api.Settle(**call))
        return self.do("end_run", budget_api.EndRun(run_id=run, error=error))


@pytest.fixture
def busy(whole_sidecar, clock, monkeypatch):
    monkeypatch.setattr(expiry, "ROOM", 0)
    return Busy(whole_sidecar, clock)


@pytest.fixture(params=["archived", "dropped"])
def crowded(request, busy, monkeypatch):
    """The same, and then with no room in the archive either."""
    if request.param == "dropped":
        monkeypatch.setattr(archive, "ROOM_BYTES", 0)
    return busy


def job(calls=2, more=(), **options):
    root = agent("lead", more, end=9, **options)
    return [root, tool(parent=root), *(chat(100 + n, parent=root) for n in range(calls))]


@pytest.mark.parametrize("calls", [2, 100])
def test_a_resend_within_a_day_is_not_charged_and_adds_no_row(crowded, calls):
    spans = job(calls)
    crowded.send(request(*spans))
    for pause, resent in ((600, spans), (HOUR, spans[2:] * 2), (22 * HOUR, spans)):
        crowded.wait(pause)
        assert (crowded.count("traces"), crowded.count("runs")) == (0, 0) or pause != 600
        crowded.send(request(*resent))
        assert (crowded.charged(), crowded.charged("runs")) == (calls, 1)
    assert crowded.rows(ONE_ROW_EACH) == [(calls + 2, calls, 1, calls, calls)]


@pytest.mark.parametrize("compacted", [False, True])
def test_a_resend_after_all_is_forgotten_still_adds_no_row(busy, compacted):
    spans = job()
    for resent in (spans, spans, spans[2:]):
        busy.send(request(*resent))
        busy.wait(2 * DAY)
        busy.rows("SELECT 1")
        busy.wait(40 * DAY)
    assert [busy.count(table) for table in ("archive_blocks", "archive_index", "fingerprints")] == [0, 0, 0]
    while compacted and busy.recorder.sidecar.history.compact():
        pass
    assert busy.rows(ONE_ROW_EACH)[0][1:] == (2, 1, 2, 2)
    assert busy.rows("SELECT count(*) = count(DISTINCT span_id) FROM spans") == [(True,)]
    assert busy.rows("SELECT state, name FROM runs") == [("completed", "lead")]


def test_a_trace_that_goes_on_is_still_one_run(crowded, clock):
    root, *_ = spans = job()
    crowded.send(request(*spans))
    crowded.wait(HOUR)
    crowded.send(request(chat(parent=root, base=clock())))
    crowded.wait(HOUR)
    assert crowded.rows(ONE_ROW_EACH) == [(5, 3, 1, 3, 3)]
    assert crowded.rows("SELECT state, name, tokens FROM runs") == [("completed", "lead", 331)]


def test_a_late_span_inherits_its_run_and_agent_and_draws_on_the_same_budget(busy):
    busy.recorder.policy("budgets: [{name: cap, per: run, limits: {steps: 2}}]")
    root, *_ = spans = job(more={"killcord.run.id": "named"})
    busy.send(request(*spans))
    busy.wait(HOUR)
    assert list(busy.send(request(chat(parent=root))).kills) == ["named"]
    assert busy.rows("SELECT DISTINCT run_id, agent FROM calls") == [("named", "lead")]


def test_a_run_that_comes_back_from_the_archive_keeps_what_it_had_spent(busy):
    busy.recorder.policy("budgets: [{name: cap, per: run, limits: {steps: 2}}]")
    root, *_ = spans = job()
    busy.send(request(*spans))
    busy.wait(HOUR)
    assert list(busy.send(request(chat(parent=root))).kills) == [run_id(root)]


def test_a_late_twin_or_wrapper_of_a_counted_call_adds_nothing(busy):
    root = span(end=9)
    wrapper, outer = agent("lead", usage(300, 30), parent=root), chat(100, parent=root)
    inner, beneath, alone = chat(100, parent=outer), chat(200, parent=wrapper), chat(400, parent=root)
    answered = chat(500, more={"gen_ai.response.id": "resp-1"}, parent=root)
    busy.send(request(root, inner, beneath, alone, answered))
    busy.wait(HOUR)
    elsewhere = chat(500, more={"gen_ai.response.id": "resp-1"})
    busy.send(request(wrapper, outer, chat(400, parent=alone), elsewhere, scope="other"))
    assert busy.rows("SELECT input_tokens FROM calls ORDER BY ALL") == [(100,), (200,), (400,), (500,)]
    busy.send(request(chat(500, more={"gen_ai.response.id": "resp-2"}), scope="other"))
    assert busy.charged() == 5


@pytest.mark.parametrize("known_by", [{"killcord.call.id": "c"}, {"gen_ai.response.id": "resp-1"}])
def test_a_late_span_of_a_guarded_call_adds_nothing(crowded, known_by):
    crowded.do("open_run", budget_api.OpenRun(id="r", name="job", resumable=False))
    crowded.do("reserve", budget_api.Reserve(id="c", run_id="r", usd=0.01))
    crowded.do("settle", budget_api.Settle(id="c", run_id="r", usd=0.01, response_id="resp-1"))
    crowded.do("end_run", budget_api.EndRun(run_id="r"))
    crowded.wait(20 * HOUR)
    assert crowded.count("holds") == 0
    crowded.send(request(chat(more={"killcord.run.id": "r"} | known_by)))
    assert crowded.rows("SELECT count(*) FROM calls") == [(crowded.charged(),)] == [(1,)]


def test_a_run_resumed_months_later_is_one_row_with_a_fresh_budget_and_closes_its_dead_letter(crowded):
    opening = {"limits": budget_api.Limits(steps=1), "tags": {"tenant": "acme"}}
    crowded.deliver(error="KeyError: sku", **opening)
    crowded.wait(90 * DAY)
    assert (crowded.count("runs"), crowded.open_letters()) == (0, 1)
    with pytest.raises(Conflict, match=r"tenant='acme'.*tenant='bolt'"):
        crowded.deliver(tags={"tenant": "bolt"})
    assert crowded.deliver(**opening).decision == "continue"
    assert crowded.rows("SELECT state, error, steps, tenant, usd::DOUBLE FROM runs") == [
        ("completed", None, 2, "acme", 0.02)
    ]
    assert (crowded.open_letters(), crowded.charged("runs")) == (0, 1)


def test_a_dead_letter_closes_even_if_the_ledger_has_lost_all_trace_of_its_run(busy, clock):
    busy.deliver(error="KeyError: sku")
    busy.db.transact(lambda tx: tx.execute("DELETE FROM runs"))
    clock.advance(DAY)
    busy.deliver()
    assert busy.open_letters() == 0


@pytest.mark.parametrize("seed", range(4))
def test_totals_do_not_depend_on_pauses_or_resends(busy, seed):
    chance = random.Random(seed)
    spans = [one for n in range(5) for one in job(3, {"killcord.run.id": f"run-{n}"} if n % 2 else ())]
    roots = [one for one in spans if not one.parent_span_id]
    arrivals = roots + chance.sample(spans * 2, 2 * len(spans))
    while arrivals:
        size = chance.randint(1, 8)
        busy.send(request(*arrivals[:size]))
        del arrivals[:size]
        busy.wait(chance.choice([1, 400, HOUR]))
    assert busy.rows(ONE_ROW_EACH) == [(25, 15, 5, 15, 15)]
    assert busy.rows("SELECT DISTINCT agent FROM calls") == [("lead",)]
    assert (busy.charged(), busy.rows("SELECT sum(tool_calls) FROM runs")) == (15, [(5,)])


def test_an_archived_span_takes_a_few_bytes(busy):
    for _ in range(4):
        traces = [job(14) for _ in range(32)]
        busy.send(request(*(one for trace in traces for one in trace)))
    busy.wait(HOUR)
    size = busy.db.read(lambda tx: tx.rows("SELECT SUM(size) FROM archive_blocks"))[0][0]
    assert 0 < size / (4 * 32 * 16) < 16


@pytest.mark.parametrize(("deciding", "patience", "commits"), [(False, 60, 1), (True, 60, 4), (True, 0, 1)])
def test_archiving_makes_way_for_decisions_unless_it_is_behind(busy, monkeypatch, deciding, patience, commits):
    monkeypatch.setattr(type(busy.db), "is_shared", deciding)
    monkeypatch.setattr(background, "_PATIENCE", patience)
    busy.send(request(*(span() for _ in range(100))))
    busy.wait(HOUR)
    assert (busy.count("traces"), busy.count("archive_blocks")) == (0, commits)
