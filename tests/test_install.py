"""Installed outside the checkout, the demo runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import program

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from(source, tmp_path):
    git, copy, venv = program("git"), tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "tests", "*.egg-info", "__pycache__"))
    run(sys.executable, "-m", "venv", venv)
    pip = (venv / "bin/python", "-m", "pip")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("killcord-*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
        ):
            run(git, *arguments, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)
    shutil.rmtree(copy)

    shown = run(venv / "bin/killcord", "demo", "--data", "data", cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""})
    for reason in ("step", "token", "wall_clock"):
        assert f"KILLED: {reason}_budget_exceeded" in shown
    assert "Finished within its budget" in shown and "researcher" in shown and "Try next" in shown
    assert list(venv.glob("lib/*/site-packages/killcord/sidecar/console/**/index.html"))
    shutil.rmtree(venv)
