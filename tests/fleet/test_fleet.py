"""Three sidecars on one PostgreSQL act as one."""

import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

import killcord
from killcord.storage.postgres.database import Postgres
from killcord.testing import MockProvider, Reply
from tests import command
from tests.fleet.fleet import start_fleet
from tests.otlp import agent, chat, request
from tests.postgres import PASSWORD, PostgresServer
from tests.support import eventually

pytestmark = pytest.mark.slow

FREE_PORTS = ("--port", 0, "--grpc-port", 0)


def post(sidecar, path, **body):
    return requests.post(sidecar.url + path, json=body, timeout=30)


def export(sidecar, body):
    return requests.post(
        f"{sidecar.url}/v1/traces", body, headers={"Content-Type": "application/x-protobuf"}, timeout=30
    )


def open_run(sidecar, **limits):
    post(sidecar, "/v1/runs", id=(run := uuid.uuid4().hex), name="job", limits=limits).raise_for_status()
    return run


def scraped(sidecar, name, **labels):
    families = text_string_to_metric_families(requests.get(f"{sidecar.url}/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def query(sidecar, sql, *params):
    return killcord.connect(sidecar.data).execute(sql, params).fetchall()


def test_a_call_reserved_settled_and_traced_through_different_sidecars_counts_once(fleet):
    run, now = open_run(fleet[0]), time.time_ns()
    post(fleet[0], "/v1/calls", id=run, run_id=run, model="gpt-4o", input_tokens=500, started_ns=now + 1)
    post(fleet[1], "/v1/calls/settle", id=run, run_id=run, usage={"input_tokens": 100, "output_tokens": 10})
    root = agent("planner", {"killcord.run.id": run}, base=now)
    spans = [request(chat(parent=root, more={"killcord.run.id": run}, base=now)), request(root)]
    for sidecar, body in zip([fleet[2], fleet[0], fleet[1], fleet[1]], spans * 2, strict=True):
        export(sidecar, body).raise_for_status()
    assert {(one.status(run).used.steps, one.status(run).used.tokens) for one in fleet} == {(1, 110)}
    for sidecar in fleet:
        eventually(lambda one=sidecar: query(one, "SELECT agent FROM calls WHERE run_id = ?", run) == [("planner",)])
        eventually(lambda one=sidecar: query(one, "SELECT count(*) FROM spans WHERE run_id = ?", run) == [(2,)])
    assert sum(scraped(sidecar, "killcord_tokens_total", agent="planner") for sidecar in fleet) == 110


def test_span_bodies_do_not_pass_through_postgres(fleet):
    export(fleet[1], request(chat(more={"gen_ai.input.messages": "a private prompt"}))).raise_for_status()
    ledger = Postgres(fleet[1].env["KILLCORD_LEDGER"])
    try:
        tables = ledger.read(lambda tx: tx.rows("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"))
        stored = ledger.read(lambda tx: repr([tx.rows(f"SELECT * FROM {table}") for (table,) in tables]))
    finally:
        ledger.close()
    assert "gpt-4o" in stored and "a private prompt" not in stored


def test_a_kill_on_one_sidecar_interrupts_an_agent_on_another(fleet, provider, monkeypatch):
    monkeypatch.setenv("KILLCORD_URL", fleet[0].url)
    provider.script, run = Reply(delay=60), uuid.uuid4().hex
    with ThreadPoolExecutor() as pool, pytest.raises(killcord.BudgetExceeded, match="killed by operator"):
        pool.submit(lambda: eventually(lambda: provider.requests) and fleet[1].kill_run(run))
        with killcord.run("job", id=run):
            openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[])


def test_when_the_leader_dies_another_fires_deadlines_and_exports_metrics(fleet):
    (leader,) = eventually(lambda: [sidecar for sidecar in fleet if scraped(sidecar, "killcord_ledger_leader")])
    others, kills = [sidecar for sidecar in fleet if sidecar is not leader], scraped(leader, "killcord_kills_total")
    run = open_run(leader, seconds=2)
    leader.kill()
    try:
        assert eventually(lambda: others[0].status(run).reason) == "wall_clock_budget_exceeded"
        assert sum(scraped(sidecar, "killcord_kills_total") for sidecar in others) == kills + 1
        eventually(lambda: query(others[1], "SELECT count(*) FROM dead_letters WHERE run_id = ?", run) == [(1,)])
    finally:
        leader.start()


def test_sigterm_drains_the_local_disk(fleet):
    export(fleet[2], request(last := chat())).raise_for_status()
    fleet[2].stop()
    try:
        assert not list((fleet[2].data / "spool").glob("*.request"))
        assert query(fleet[0], "SELECT count(*) FROM spans WHERE trace_id = ?", last.trace_id.hex()) == [(1,)]
    finally:
        fleet[2].start()


def test_sidecars_go_by_the_servers_clock(postgres, monkeypatch):
    true_time = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: true_time() + 3600 * 10**9)
    ledger = Postgres(postgres.new_ledger())
    try:
        assert abs(ledger.read(lambda tx: tx.now) - true_time()) < 60 * 10**9
    finally:
        ledger.close()


@pytest.mark.parametrize("mistake", [f"{PASSWORD}x", f"a@{PASSWORD}", f"a/{PASSWORD}", f"%zz{PASSWORD}"])
def test_a_password_stays_out_of_errors(postgres, tmp_path, mistake):
    url = postgres.new_ledger().replace(PASSWORD, mistake)
    refused = command.killcord("serve", "--data", tmp_path, "--ledger", url, *FREE_PORTS)
    assert refused.returncode == 1 and "password" in refused.stderr
    assert PASSWORD not in refused.stdout + refused.stderr and "Traceback" not in refused.stderr


def test_a_folder_keeps_to_its_kind_of_ledger(postgres, tmp_path):
    (tmp_path / "ledger.db").touch()
    refused = command.killcord("serve", "--data", tmp_path, "--ledger", postgres.new_ledger(), *FREE_PORTS)
    assert refused.returncode == 1 and "has a ledger of its own" in refused.stderr


@pytest.mark.parametrize("fault", ["down", "frozen"])
def test_without_postgres_all_is_refused_retryably_and_recovers(tmp_path, fault):
    with PostgresServer() as server, start_fleet(tmp_path, server.new_ledger(), 1) as (sidecar,):
        run, body = open_run(sidecar), request(chat())
        cursor = requests.get(f"{sidecar.url}/v1/kills").json()["cursor"]
        server.crash() if fault == "down" else server.signal(signal.SIGSTOP)
        for reply in (post(sidecar, "/v1/calls", id="c", run_id=run), export(sidecar, body)):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        server.start() if fault == "down" else server.signal(signal.SIGCONT)
        eventually(lambda: post(sidecar, "/v1/calls", id="c", run_id=run).ok and export(sidecar, body).ok)
        if fault == "down":
            # A kill may have been missed meanwhile, so shims are told to look again.
            assert requests.get(f"{sidecar.url}/v1/kills", {"after": cursor}).json()["missed"]
        eventually(lambda: query(sidecar, "SELECT count(*) FROM spans") == [(1,)])
        assert sidecar.status(run).held.steps == 1 and PASSWORD not in sidecar.log


def test_96_workers_on_three_sidecars_keep_to_one_budget_through_crashes(tmp_path):
    policy = "budgets: [{name: cap, per: tenant, limits: {usd: 1}}]"
    with (
        PostgresServer() as server,
        MockProvider(Reply(output_tokens=90, delay=0.02)) as provider,
        start_fleet(tmp_path, server.new_ledger(), policy=policy) as fleet,
    ):
        env = os.environ | provider.environment | {"KILLCORD_PATIENCE": "60"}
        spenders = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.fleet.spender", "32"], env=env | {"KILLCORD_URL": sidecar.url}
            )
            for sidecar in fleet
        ]
        try:
            eventually(lambda: len(provider.requests) > 200, 90)
            fleet[0].restart()
            eventually(lambda: len(provider.requests) > 600, 90)
            server.crash()
            assert [spender.poll() for spender in spenders] == [None] * 3
            server.start()
            assert [spender.wait(120) for spender in spenders] == [0] * 3
        finally:
            for spender in spenders:
                spender.kill()

        billed = sum(one.input_tokens * 2.5 + one.output_tokens * 10 for one in provider.requests) / 1e6
        assert 0.99 < billed <= 1
        totals = "SELECT count(*), sum(input_tokens + output_tokens), count(*) FILTER (estimated) FROM calls"
        eventually(lambda: query(fleet[1], totals) == [(len(provider.requests), provider.tokens, 0)])
        assert "deadlock" not in server.log
