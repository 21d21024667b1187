"""Which version answers for a run whose deliveries are on several, as during a rolling deploy."""

import random
from collections import Counter

import pytest

from killcord.budgets.records import DELIVERIES
from killcord.protocol import budget_api, operator_api
from killcord.protocol.delivery_api import Delivery, RenewDeliveries
from killcord.recovery.records import DEAD_LETTERS

ENDINGS = ("failed", "failed", "lost", "paused", "will_retry", "completed")


class Job:
    def __init__(self, desk, run="r"):
        self.desk, self.run, self.live, self.story = desk, run, [], []

    def begin(self, version, part=None):
        self._note("begin", version, part)
        self.live.append(delivery := f"d{len(self.story)}")
        fields = {"name": "job", "service": "shop", "version": version, "resumable": True}
        self.desk.do("open_run", budget_api.OpenRun(id=self.run, delivery=Delivery(id=delivery, part=part), **fields))
        return delivery

    def end(self, delivery, ending):
        self.live.remove(delivery)
        self._note(delivery, ending)
        self._renew()
        if ending == "lost":
            for seconds in (7, 7, 7, 5):
                self.desk.db.clock.advance(seconds)
                self._renew()
                self.desk.sweep()
        else:
            error = "ValueError: no" if ending in ("failed", "will_retry") else None
            waiting = ending if ending in ("paused", "will_retry") else None
            self.desk.end(self.run, delivery=delivery, ending=waiting, error=error)

    def work_on(self):
        self._note("work on")
        self._renew()

    def kill(self):
        self._note("kill")
        self.desk.kill(self.run)
        self.live.clear()

    def top_up(self):
        self._note("top up")
        self.desk.do("top_up", operator_api.TopUp(id=f"{self.run}/{len(self.story)}", run_id=self.run))

    def redrive(self):
        self._note("redrive")
        self.desk.post("redrives/take", run_id=self.run, claim=f"{self.run}/{len(self.story)}")

    def dead(self):
        return {one.version for one in self.desk.history(DEAD_LETTERS) if one.run_id == self.run and one.first_of_run}

    def finished(self):
        rows = self.desk.history(DELIVERIES)
        return sorted((one.version, one.outcome) for one in rows if one.run_id == self.run and one.outcome)

    def _note(self, *step):
        self.story.append(step)
        self.desk.db.clock.advance(1)

    def _renew(self):
        self.desk.do("renew", RenewDeliveries(deliveries=dict.fromkeys(self.live, self.run)))


@pytest.mark.parametrize("ending", ["failed", "lost"])
def test_the_version_that_broke_is_blamed_though_another_began_later(desk, ending):
    job = Job(desk)
    old, new = job.begin("1"), job.begin("2")
    job.end(new, "paused")
    job.work_on()
    job.end(old, ending)
    assert (job.dead(), job.finished()) == ({"1"}, [("1", ending)])


def test_an_activity_whose_worker_dies_is_not_blamed_on_its_siblings_version(desk):
    job = Job(desk)
    old, new = job.begin("1", "a"), job.begin("2", "b")
    job.end(new, "completed")
    job.work_on()
    job.end(old, "lost")
    assert (job.dead(), job.finished()) == ({"1"}, [("1", "lost")])


def test_a_kill_counts_against_the_version_that_is_still_working(desk):
    job = Job(desk)
    job.begin("1")
    job.end(job.begin("2"), "will_retry")
    job.kill()
    assert (job.dead(), job.finished()) == ({"1"}, [("1", "killed")])
    job.top_up()
    assert job.finished() == [("1", "killed")]
    job.end(job.begin("2"), "paused")
    assert (job.dead(), job.finished(), desk.letters()) == ({"1"}, [("1", "killed")], [])


def test_a_failure_while_another_delivery_goes_on_is_in_neither_side_of_the_rate(desk):
    job = Job(desk)
    old, new = job.begin("1"), job.begin("2")
    job.end(old, "failed")
    job.end(new, "completed")
    assert (job.dead(), job.finished()) == (set(), [("2", "completed")])


def test_a_lost_worker_that_only_a_kill_follows_is_in_both_sides_of_the_rate(desk):
    job = Job(desk)
    job.end(job.begin("1"), "lost")
    job.begin("2")
    job.kill()
    assert (job.dead(), job.finished()) == ({"1", "2"}, [("1", "lost"), ("2", "killed")])


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("at_once", "parts"), [(1, [None]), (2, [None]), (2, [None, "a", "b"])])
def test_a_version_counts_a_run_as_dead_only_if_it_counts_it_as_finished_and_never_hides_a_death(desk, at_once, parts):
    dice = random.Random(3)
    for run in map(str, range(80)):
        job, begun, planned = Job(desk, run), 0, dice.randint(2, 5)
        while begun < planned or job.live:
            if begun < planned and (not job.live or (len(job.live) < at_once and dice.random() < 0.6)):
                if begun and not job.live and dice.random() < 0.3:
                    job.redrive()
                job.begin(dice.choice("112"), dice.choice(parts))
                begun += 1
            elif parts == [None] and dice.random() < 0.15:
                job.kill()
                job.top_up()
            elif dice.random() < 0.2:
                job.work_on()
            else:
                job.end(dice.choice(job.live), dice.choice(ENDINGS))
            if begun > 1 and not job.live:
                dead, finished = job.dead(), job.finished()
                times = Counter(version for version, _ in finished)
                assert set(times.values()) <= {1}, job.story
                assert {version for version, outcome in finished if outcome != "completed"} <= dead, job.story
                assert dead <= times.keys(), job.story
