"""Installed outside the checkout, the product runs its demo and the SDK guards a run."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import killcord
from tests.support import eventually, program

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_venv(folder):
    """Returns its Python."""
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin/python"


def install(python, *requirements):
    run(python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", *requirements)


def install_from(source, python, tmp_path, *options, folder=""):
    copy = tmp_path / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "tests", "*.egg-info", "__pycache__"))
    requirement = copy / folder
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement)
        (requirement,) = tmp_path.glob("killcord*.whl")
    elif source == "git":
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
        ):
            run(program("git"), *arguments, cwd=copy)
        requirement = f"git+{copy.as_uri()}" + (f"#subdirectory={folder}" if folder else "")
    install(python, *options, requirement)
    shutil.rmtree(copy)


def megabytes(folder):
    return int(run("du", "-sk", folder).split()[0]) * 1024 / 1e6


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from(source, tmp_path):
    install_from(source, new_venv(venv := tmp_path / "venv"), tmp_path, "--no-compile")

    shown = run(venv / "bin/killcord", "demo", "--data", "data", cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""})
    for reason in ("step", "token", "wall_clock"):
        assert f"KILLED: {reason}_budget_exceeded" in shown
    assert "Finished within its budget" in shown and "researcher" in shown and "Try next" in shown
    assert list(venv.glob("lib/*/site-packages/killcord/sidecar/console/**/index.html"))
    shutil.rmtree(venv)


AGENT = """
from killcord import *
import killcord, killcord.services, killcord.testing, openai

@killcord.stage()
def ask(turn: int) -> str:
    return openai.OpenAI().responses.create(model="gpt-4o", input=f"Turn {turn}").output_text

try:
    with killcord.run("light", steps=3) as run:
        ask(0)
        print(killcord.operation("mail", key=run.id, params=1, perform=lambda op: "sent"), run.id)
        while True:
            openai.OpenAI().responses.create(model="gpt-4o", input="Keep going")
except killcord.BudgetExceeded as error:
    print(error.reason)

for needs_more in (lambda: killcord.connect, lambda: killcord.testing.Sidecar("data")):
    try:
        needs_more()
    except ImportError as error:
        print(error)
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "folder", "git"])
def test_the_sdk_is_light_and_guards_a_run_from(source, tmp_path, provider, sidecar):
    python = new_venv(venv := tmp_path / "venv")
    install(python, "openai")
    size, packages = megabytes(venv), run(python, "-m", "pip", "freeze").splitlines()
    install_from(source, python, tmp_path, folder="sdk")
    assert megabytes(venv) - size <= 20
    assert set(packages) < set(run(python, "-m", "pip", "freeze").splitlines())

    first, reason, *advice = run(python, "-c", AGENT, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}).splitlines()
    receipt, run_id = first.split()
    assert (receipt, reason, len(provider.requests)) == ("sent", "step_budget_exceeded", 3)
    assert ["pip install" in line for line in advice] == [True, True]

    def spans_arrived():
        with killcord.connect(sidecar.data) as history:
            return history.execute("FROM spans WHERE run_id = ?", [run_id]).fetchall()

    eventually(spans_arrived)
    shutil.rmtree(venv)


def test_the_two_distributions_agree():
    whole, sdk = (tomllib.loads((ROOT / name / "pyproject.toml").read_text())["project"] for name in (".", "sdk"))
    assert (whole["version"], whole["requires-python"]) == (sdk["version"], sdk["requires-python"])
    assert not any("killcord" in each for each in whole["dependencies"])
