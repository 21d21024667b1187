"""A data folder of each released format opens whole. Never regenerate one: add another for a new format.

Each is as a SIGKILL left it, less its token and address: a request still in the spool, and a call in flight. From
format-2 on, the first capture's trace and run are also in the archive.
"""

import asyncio
import shutil
from pathlib import Path

import httpx
import pytest

import killcord
from killcord.sidecar.app import create_app
from killcord.sidecar.assembly import Assembly
from killcord.sidecar.settings import Settings
from killcord.storage.folder import FORMAT
from tests.otlp import CAPTURES, capture
from tests.support import FakeClock

KILLED_AT = {
    "format-1": 1_798_881_007_047_149_706,
    "format-2": 1_798_899_722_447_526_463,
    "format-3": 1_798_917_051_166_204_593,
    "format-4": 1_798_917_051_196_204_593,
}
SPANS = {"format-1": 34, "format-2": 33, "format-3": 34, "format-4": 34}
CROWD = {"format-1": 0, "format-2": 0, "format-3": 40, "format-4": 40}
"""The agents of the run `crowd`, which made one call each."""
TABLES = ("spans", "calls", "runs", "operations", "attempts", "dead_letters", "approvals", "stages")


@pytest.fixture(params=KILLED_AT)
def opened(request, tmp_path):
    data = shutil.copytree(Path(__file__).parent / "data" / request.param, tmp_path / "data")
    (policy := tmp_path / "policy.yaml").write_text("budgets: [{name: cap, per: tenant, limits: {steps: 10}}]")
    sidecar = Assembly(Settings(data, policy, operator_token="operator"), FakeClock(KILLED_AT[request.param]))
    transport, headers = httpx.ASGITransport(create_app(sidecar)), {"Authorization": "Bearer operator"}
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers)
    with asyncio.Runner() as runner:
        yield sidecar, lambda *route, **options: runner.run(client.request(*route, **options)).raise_for_status()
    sidecar.close()


def test_its_history_is_whole_and_nothing_resent_counts_again(opened, request):
    sidecar, ask = opened
    for name in ("pydantic-ai-delegation", "strands-openai"):
        body = b"".join(capture(CAPTURES[0].parent / name)[0])
        ask("POST", "/v1/traces", content=body, headers={"Content-Type": "application/x-protobuf"})
    sidecar.history.flush()
    history, folder = killcord.connect(sidecar.settings.data), request.node.callspec.params["opened"]
    assert {table: history.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in TABLES} == {
        "spans": SPANS[folder],
        "calls": 12 + CROWD[folder],
        "runs": 5 + bool(CROWD[folder]) + (folder >= "format-4"),
        "operations": 2,
        "attempts": 2,
        "dead_letters": 1,
        "approvals": 1,
        "stages": 1,
    }
    counted = [line for line in ask("GET", "/metrics").text.splitlines() if line.startswith("killcord_calls_total")]
    assert sum(float(line.split()[-1]) for line in counted) == 12 + CROWD[folder]


def test_only_newer_calls_say_where_their_cost_came_from(opened, request):
    sidecar, ask = opened
    ask("POST", "/v1/calls/settle", json={"id": "held", "run_id": "live", "usd": 0.5})
    sidecar.history.flush()
    sql = "SELECT DISTINCT call_id = 'held', cost_source FROM calls WHERE guarded"
    older = "listed" if request.node.callspec.params["opened"] >= "format-3" else None
    assert set(killcord.connect(sidecar.settings.data).execute(sql).fetchall()) == {(True, "stated"), (False, older)}


def test_its_kills_holds_and_accounts_stand(opened):
    _, ask = opened
    assert ask("GET", "/v1/runs/runaway").json()["reason"] == "step_budget_exceeded"
    settle = {"id": "held", "run_id": "live", "usage": {"input_tokens": 400, "output_tokens": 0}}
    assert ask("POST", "/v1/calls/settle", json=settle).json()["usd"] == 0.001
    another = ask("POST", "/v1/runs", json={"id": "new", "name": "job", "tags": {"tenant": "acme"}})
    assert another.json()["remaining"]["steps"] == 7


def test_its_checkpoints_receipts_and_open_work_stand(opened):
    _, ask = opened
    progress = ask("GET", "/v1/progress", params={"run_id": "order-1"}).json()
    assert [stage["name"] for stage in progress["stages"]] == ["plan"]
    assert {one["name"]: one["receipts"] for one in progress["operations"] if one["state"] == "confirmed"} == {
        "label": ["L-1"]
    }
    assert [ask("GET", f"/v1/{queue}").json()["total"] for queue in ("unknowns", "approvals", "dead-letters")] == [
        1,
        1,
        1,
    ]


@pytest.mark.parametrize("opened", ["format-3", "format-4"], indirect=True)
def test_its_deliveries_freezes_raises_and_decisions_stand(opened):
    sidecar, ask = opened
    assert ask("POST", "/v1/runs", json={"id": "new", "name": "job", "service": "retired"}).json()["decision"] == "kill"
    assert (
        ask("GET", "/v1/budgets", params={"budget": "cap", "value": "zeta"}).json()["items"][0]["limits"]["steps"] == 15
    )
    assert [row["kind"] for row in ask("GET", "/v1/decisions").json()["items"]] == ["raise", "freeze"]
    ask("POST", "/v1/runs/end", json={"run_id": "order-1", "delivery": "third", "error": "ValueError: no"})
    sidecar.history.flush()
    rows = killcord.connect(sidecar.settings.data).execute
    endings = "SELECT list(ending ORDER BY number)[2:] FROM deliveries WHERE run_id = 'order-1'"
    assert rows(endings).fetchone() == (["will_retry", "failed"],)
    assert rows("SELECT job_input::JSON ->> 'order' FROM dead_letters WHERE run_id = 'order-1'").fetchall() == [("1",)]


@pytest.mark.parametrize("opened", ["format-3", "format-4"], indirect=True)
def test_its_idle_agents_stand(opened):
    _, ask = opened
    agents = ask("GET", "/v1/runs/crowd").json()["agents"]
    assert {name: agent["used"]["tokens"] for name, agent in agents.items()} == {f"agent-{n}": 110 for n in range(40)}


@pytest.mark.parametrize("opened", ["format-4"], indirect=True)
def test_a_delivery_that_failed_while_another_went_on_still_counts_in_no_rate(opened):
    sidecar, ask = opened
    sidecar.db.clock.advance(1)
    ask("POST", "/v1/runs/end", json={"run_id": "overlap", "delivery": "on-1"})
    sidecar.history.flush()
    sql = "SELECT version, ending, outcome FROM deliveries WHERE run_id = 'overlap' ORDER BY number"
    assert killcord.connect(sidecar.settings.data).execute(sql).fetchall() == [
        ("1", "completed", "completed"),
        ("2", "failed", None),
    ]


def test_the_current_format_has_a_folder():
    assert f"format-{FORMAT}" in KILLED_AT
