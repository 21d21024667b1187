"""A fleet as it is deployed: on object storage, under the example's faults, and in the files that describe it."""

import json
import os
import shlex
import subprocess
import sys

import kubernetes_validate
import pytest
import requests
import yaml

from examples.replacement_parts.harness.runner import run_trials
from killcord.budgets.policy.file import parse_policy
from tests import command, seaweed
from tests.dashboards.stack import COMPOSE, ROOT
from tests.fleet.fleet import start_fleet
from tests.fleet.test_fleet import export
from tests.otlp import chat, request
from tests.support import eventually

pytestmark = pytest.mark.slow

OPERATOR = {"KILLCORD_OPERATOR_TOKEN": "one-for-the-fleet"}


def test_the_examples_faults_do_no_damage_with_workers_on_different_sidecars(postgres, tmp_path):
    runs = int(os.environ.get("FLEET_FAULTED_RUNS", "16"))
    with start_fleet(tmp_path, postgres.new_ledger(), env=OPERATOR) as fleet:
        found = run_trials(fleet, fleet[0].operator_token, runs=runs, seed=66, sidecar_kills=0.08)
    assert +found.damage == {}
    assert (found.faulted_runs, found.exported_duplicate_labels) == (runs, 0)
    assert "competing workers" in found.faults and "SIGKILL of the sidecar" in " ".join(found.faults)
    print(vars(found))


def test_spans_wait_out_object_storage_and_every_sidecar_sees_them_all(postgres, tmp_path, monkeypatch):
    for name, value in seaweed.ENV.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "s3").mkdir()

    def counted(sidecar):
        sql = "SELECT count(*) AS spans, (SELECT count(*) FROM calls) AS calls FROM spans"
        return json.loads(command.killcord("sql", "--data", sidecar.data, "--format", "json", sql).stdout)

    with (
        seaweed.Seaweed(tmp_path / "s3") as storage,
        start_fleet(tmp_path, postgres.new_ledger(), 2, history=storage.url("fleet"), env=OPERATOR) as fleet,
    ):
        export(fleet[0], request(first := chat(1))).raise_for_status()
        eventually(lambda: counted(fleet[1]) == [{"spans": 1, "calls": 1}], 60)
        storage.kill()
        export(fleet[1], request(chat(2))).raise_for_status()
        eventually(lambda: "history failed" in fleet[1].log, 60)
        storage.start()
        eventually(lambda: counted(fleet[0]) == [{"spans": 2, "calls": 2}], 120)
        headers = {"Authorization": f"Bearer {fleet[1].operator_token}"}
        assert first.trace_id.hex() in requests.get(f"{fleet[1].url}/v1/console/runs", headers=headers).text
        assert seaweed.SECRET not in fleet[0].log + fleet[1].log


def test_the_compose_profile_makes_the_secrets_that_its_services_read(tmp_path):
    shell, flags, script = COMPOSE["services"]["fleet-secrets"]["command"]
    script = script.replace("$$", "$").replace("/run/fleet", ".").replace("python ", f"{shlex.quote(sys.executable)} ")
    subprocess.run([shell, flags, script], cwd=tmp_path, check=True)
    (identity,) = json.loads((tmp_path / "s3.json").read_text())["identities"]
    assert identity["credentials"] == [{"accessKey": "killcord", "secretKey": (tmp_path / "s3.secret").read_text()}]
    assert all(f"/run/fleet/{file.name}" in str(COMPOSE) for file in tmp_path.iterdir())


def test_the_kubernetes_example_is_valid():
    settings, deployment = yaml.safe_load_all((ROOT / "examples/kubernetes/agent.yaml").read_text())
    for resource in (settings, deployment):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    assert len(parse_policy(settings["data"]["policy.yaml"]).budgets) == 2


def test_kubernetes_restarts_no_sidecar_for_its_ledgers_trouble():
    _, deployment = yaml.safe_load_all((ROOT / "examples/kubernetes/agent.yaml").read_text())
    sidecar, _ = deployment["spec"]["template"]["spec"]["initContainers"]
    assert "/healthz" not in str([sidecar["startupProbe"], sidecar.get("livenessProbe")])
