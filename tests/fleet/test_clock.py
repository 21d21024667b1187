"""A step of PostgreSQL's clock, made by a `clock_timestamp` that comes first in the search path."""

import time
from contextlib import ExitStack, closing

import pytest

from killcord.storage.database import DAY, MINUTE, SECOND
from killcord.storage.migrations import migrate
from killcord.storage.postgres import clock
from killcord.storage.postgres.database import Postgres
from killcord.storage.schema import SCHEMA
from tests.ledger import Bench
from tests.postgres import execute
from tests.support import eventually


@pytest.fixture
def url(postgres):
    execute(
        url := postgres.new_ledger() + ",pg_catalog",
        "CREATE TABLE error AS SELECT 0 AS seconds; CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql "
        "AS 'SELECT pg_catalog.clock_timestamp() + make_interval(secs => seconds) FROM error'",
    )
    with closing(Postgres(url)) as db:
        migrate(db, SCHEMA)
    return url


@pytest.fixture
def join(url):
    with ExitStack() as fleet:
        yield lambda: fleet.enter_context(closing(Postgres(url)))


def off_by(db, nanoseconds):
    return abs(db.clock() - time.time_ns() - nanoseconds) < 30 * SECOND


@pytest.mark.parametrize("jump", [86_400, -86_400])
def test_a_step_moves_no_deadline_on_any_sidecar_even_one_that_joins_later(url, join, caplog, jump):
    leader, follower = join(), join()
    bench = Bench(leader)
    bench.open(seconds=600)
    bench.reserve("a", lease_seconds=600)
    execute(url, f"UPDATE error SET seconds = {jump}")
    eventually(lambda: f"jumped by {jump:+} s" in caplog.text)
    bench.sweep()
    assert (bench.status().decision, bench.status().held.steps) == ("continue", 1)
    assert all(off_by(db, 0) for db in (leader, follower, join()))


def test_a_clock_that_is_put_right_again_leaves_nothing_to_make_up(url, join):
    db = join()
    for seconds in (3600, 0):
        execute(url, f"UPDATE error SET seconds = {seconds}")
        recorded = f"SELECT 1 FROM ledger_clock WHERE abs(ahead_ns - {seconds * SECOND}) < {MINUTE}"
        eventually(lambda recorded=recorded: execute(url, recorded))
        assert off_by(db, 0)


@pytest.mark.parametrize(("days_ago", "behind"), [(0, DAY), (25, DAY * 3 // 4), (101, 0)])
def test_a_step_is_made_up_at_one_part_in_a_hundred(url, join, days_ago, behind):
    execute(url, f"INSERT INTO ledger_clock VALUES (1, {DAY}, {time.time_ns() - days_ago * DAY})")
    assert off_by(join(), -behind)


def test_deleting_the_record_takes_the_servers_time_at_once(url, join):
    execute(url, f"INSERT INTO ledger_clock VALUES (1, {DAY}, {time.time_ns()})")
    fleet = join(), join()
    execute(url, "DELETE FROM ledger_clock")
    eventually(lambda: all(off_by(db, 0) for db in fleet))


def test_a_follower_whose_own_ticks_are_off_does_not_move_the_fleet(url, join, monkeypatch):
    monkeypatch.setattr(clock, "_WAIT_FOR_LEADER", SECOND // 10)
    eventually(join().leads)
    follower = join()
    follower.clock._offset -= DAY
    eventually(lambda: off_by(follower, 0))
    assert execute(url, "SELECT * FROM ledger_clock") == []
