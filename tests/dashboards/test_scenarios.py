"""What fires, and what must not, as deploys, restarts and failovers come and go."""

import pytest

from tests.dashboards.simulation import Simulation

pytestmark = pytest.mark.slow

MINUTE, HOUR = 60, 3600
USUAL = ("v1", 1, 0.02)
SPIKE = '{alertname="KillcordDeadLetterSpike"}'


def regression(version, previous):
    return f'{{alertname="KillcordDeployRegression", version="{version}", previous_version="{previous}"}}'


@pytest.fixture
def simulate(tmp_path):
    return lambda **options: Simulation(tmp_path, **options)


@pytest.mark.parametrize("seed", range(3))
def test_a_deploy_from_2_to_20_percent_fires_within_3_minutes_at_a_run_a_second(simulate, seed):
    world = simulate(seed=seed)
    world.traffic(10 * MINUTE, USUAL)
    world.expect_firing(ever=True)
    world.traffic(165, ("v2", 1, 0.2))
    world.expect_firing(regression("v2", "v1"))
    world.check()


def test_a_burst_that_is_over_before_the_new_versions_first_scrape_fires(simulate):
    world = simulate()
    world.traffic(10 * MINUTE, USUAL)
    world.finish("v2", runs=50, dead=10)
    world.traffic(45, USUAL)
    world.expect_firing(regression("v2", "v1"))
    world.check()


def test_a_canary_with_a_twentieth_of_the_traffic_fires(simulate):
    world = simulate(interval=30)
    world.traffic(10 * MINUTE, ("v1", 10, 0.02))
    world.traffic(5 * MINUTE, ("v1", 9.5, 0.02), ("v2", 0.5, 0.2))
    world.expect_firing(regression("v2", "v1"))
    world.check()


def test_a_rolling_deploy_fires_when_each_pod_takes_its_own_ledger_with_it(simulate):
    world = simulate(interval=30)
    world.targets = {"a": "a", "b": "b"}
    world.traffic(15 * MINUTE, ("v1", 0.5, 0.02, "a"), ("v1", 0.5, 0.02, "b"))
    world.targets = {"b": "b", "c": "c"}
    world.traffic(MINUTE, ("v1", 0.5, 0.02, "b"), ("v2", 0.5, 0.2, "c"))
    world.targets = {"c": "c", "d": "d"}
    world.traffic(15 * MINUTE, ("v2", 0.5, 0.2, "c"), ("v2", 0.5, 0.2, "d"))
    world.expect_firing(regression("v2", "v1"))
    world.check()


def test_the_alert_lasts_until_a_rollback_and_the_next_deploy_is_compared_with_what_was_running(simulate):
    world = simulate(interval=60)
    world.traffic(10 * MINUTE, USUAL)
    world.traffic(70 * MINUTE, ("v2", 1, 0.15))
    world.expect_firing(regression("v2", "v1"))
    world.traffic(32 * MINUTE, USUAL)
    world.expect_firing()
    world.traffic(6 * MINUTE, ("v3", 1, 0.15))
    world.expect_firing(regression("v3", "v1"))
    world.check()


def test_trouble_long_after_a_deploy_is_a_spike_and_not_the_deploys_fault(simulate):
    world = simulate(interval=60)
    world.traffic(10 * MINUTE, USUAL)
    world.traffic(65 * MINUTE, ("v2", 1, 0.02))
    world.traffic(20 * MINUTE, ("v2", 1, 0.15))
    world.expect_firing(SPIKE, ever=True)
    world.check()


def test_a_day_at_2_percent_with_healthy_deploys_restarts_and_failovers_fires_nothing(simulate):
    world = simulate(interval=60)
    world.traffic(8 * HOUR, USUAL)
    world.traffic(10 * MINUTE, ("v1", 0.5, 0.02), ("v2", 0.5, 0.02))
    world.traffic(4 * HOUR, ("v2", 1, 0.02))
    world.targets = {"a": None}
    world.traffic(MINUTE)
    world.targets = {"a": "a"}
    world.traffic(4 * HOUR, ("v2", 1, 0.02))
    world.finish("v3", runs=2, dead=1)
    world.traffic(10 * MINUTE, ("v2", 1, 0.02))
    for leader in "baba":
        world.targets = {leader: "a"}
        world.traffic(3 * MINUTE, ("v3", 1, 0.02))
    world.traffic(8 * HOUR, ("v3", 1, 0.02))
    world.expect_firing(ever=True)
    world.expect("count(service_version:killcord_deploy:z_score) + count(service:killcord_spike:z_score)", ("{}", 2))
    world.check()


def test_ledgers_add_up_and_a_ledger_counts_once_whoever_leads_it(simulate):
    world = simulate()
    for leaders in ("a", "ab", "b", "a"):
        world.targets = {**dict.fromkeys(leaders, "a"), "alone": "alone"}
        world.traffic(MINUTE, ("v1", 1, 0), ("v1", 2, 0, "alone"))
    world.expect("sum(service:killcord_runs:increase10m)", ("{}", 3 * 4 * MINUTE))
    world.expect("sum(service_version:killcord_runs:total)", ("{}", 3 * 4 * MINUTE))
    world.check()


def test_what_happened_long_before_prometheus_came_fires_nothing_but_a_first_duplicate_does(simulate):
    world = simulate(interval=60)
    world.targets = {"b": "b"}
    world.finish("v1", runs=1000, dead=20)
    world.clock.advance(1)
    world.finish("v2", runs=100, dead=90)
    world.exporter("a").count(("duplicate_side_effects", ("support", "reserve"), 3))
    world.traffic(65 * MINUTE)
    world.targets = {"a": "a"}
    world.traffic(5 * MINUTE)
    world.expect_firing(ever=True)
    world.exporter("a").count(("duplicate_side_effects", ("support", "create_label"), 1))
    world.traffic(2 * MINUTE)
    world.expect_firing('{alertname="KillcordDuplicateSideEffect"}')
    world.check()
