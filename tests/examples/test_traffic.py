"""A short run of the demo traffic, then the operator's commands and SQL on what it left."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

import killcord
from examples.replacement_parts.world import World
from killcord.testing import Sidecar
from tests import command
from tests.exporters.scraping import Scrape
from tests.support import eventually

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Sidecar(tmp_path_factory.mktemp("traffic") / "data") as running:
        options = ["--url", running.url, "--rate", "20", "--good", "0.5", "--bad", "1.5", "--rounds", "1"]
        subprocess.run([sys.executable, "-m", "examples.replacement_parts.traffic", *options], cwd=CHECKOUT, check=True)
        yield running


@pytest.fixture
def cli(demo):
    def run(*arguments, status=0, **options):
        done = command.killcord(*arguments, "--data", demo.data, cwd=CHECKOUT, **options)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout) if "json" in arguments else done.stdout + done.stderr

    return run


def scrape(sidecar):
    text = requests.get(f"{sidecar.url}/metrics").text
    return Scrape(sample for family in text_string_to_metric_families(text) for sample in family.samples)


def test_sql_gives_the_metrics_figures_before_and_after_a_restart(demo):
    queries = {
        "dead_lettered_runs_total": "count(*) FROM dead_letters WHERE first_of_run",
        "open_dead_letters": "count(*) FROM dead_letters WHERE resolved_at IS NULL",
        "operations_total": "count(*) FROM operations",
        "operation_attempts_total": "count(*) FROM attempts",
        "duplicate_side_effects_total": "sum(duplicates) FROM operations",
        "duplicates_prevented_total": "sum(duplicates_prevented) FROM operations",
        "recovery_seconds_count": "count(recovery_seconds) FROM operations",
        "compensations_confirmed_total": "count(compensates) FROM operations WHERE state = 'confirmed'",
        "verified_runs_total": "count(*) FROM run_results WHERE verified",
    }

    def exported():
        samples = scrape(demo)
        return {name: samples.total(f"killcord_{name}") for name in queries}

    def queried():
        with killcord.connect(demo.data) as history:
            return {name: history.sql(f"SELECT {query}").fetchall()[0][0] for name, query in queries.items()}

    before = exported()
    assert all(before.values())
    demo.restart()
    assert exported() == before
    eventually(lambda: queried() == before)


def test_from_the_bad_versions_top_pattern_to_a_replay_and_a_resolution(cli):
    top = cli("dead-letters", "group", "--version", "1.1.0", "--format", "json")[0]
    assert (top["agent"], top["reason"]) == ("documents", "validation_failed")
    letters = cli("dead-letters", "list", "--fingerprint", top["fingerprint"], "--format", "json")
    wholes = (cli("dead-letters", "show", letter["id"], "--format", "json")[0] for letter in letters)
    letter = next(each for each in wholes if each["input"]["order"]["receipt_text"].startswith("Scan"))
    assert "probably covered" in cli("dead-letters", "show", letter["id"])

    before = cli("progress", letter["run_id"], "--format", "json")
    with World() as world:
        stage = "examples.replacement_parts.agents:check_warranty"
        report = json.loads(cli("replay", letter["run_id"], stage, env=world.environment()))
    assert (report["original"]["state"], report["replay"]["state"]) == ("failed", "done")
    assert cli("progress", letter["run_id"], "--format", "json") == before

    assert f"Resolved {len(letters)} " in cli(
        "dead-letters", "resolve", "--fingerprint", top["fingerprint"], "--note", "Fixed"
    )
    assert letter["id"] in cli("dead-letters", "list", "--resolved")


def test_settling_an_unknown_outcome_makes_the_gauge_fall(cli, demo):
    (unknown,) = cli("unknowns", "--format", "json")
    summary = cli("progress", unknown["run_id"], "--format", "json")[0]["summary"]
    assert summary == "Part reservation confirmed; shipping label awaiting confirmation"
    assert "unknown" in cli("progress", unknown["run_id"])
    assert "--not-done" in cli("settle", unknown["id"], status=1)
    assert "on-call" in cli("settle", unknown["id"], "--receipt", "L-1", "--by", "on-call")
    assert "already confirmed" in cli("settle", unknown["id"], "--receipt", "L-2", status=1)
    eventually(lambda: scrape(demo).total("killcord_unknown_outcomes") == 0)
    assert scrape(demo).total("killcord_recovery_seconds_count", person="true") == 1


def test_an_approval_is_listed_and_granted(cli):
    (asked,) = cli("approvals", "--format", "json")
    assert "not a duration" in cli("approve", asked["id"], "--valid-for", "soon", status=1)
    assert "granted" in cli("approve", asked["id"], "--valid-for", "30m")
    assert cli("approvals", "--format", "json") == []
