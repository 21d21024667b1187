"""The examples in docs/shim.md and docs/run.md."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "shim.md").read_text()
*EXAMPLES, TEST_FILE = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def test_the_examples_run_in_order(provider, sidecar):
    exec("\n".join(EXAMPLES), {})
    assert len(provider.requests) == 16


def test_the_command_stops_a_runaway(provider, sidecar, tmp_path):
    line = re.findall(r"```sh\nkillcord (.*?)\n", (DOCS / "run.md").read_text())[0]
    agent = "import openai\nc = openai.OpenAI()\nwhile True: c.responses.create(model='gpt-4o', input='Go')"
    (tmp_path / "agent.py").write_text(agent)
    arguments = [sys.executable if word == "python" else word for word in shlex.split(line)]
    done = subprocess.run([sys.executable, "-m", "killcord.sidecar", *arguments], cwd=tmp_path, capture_output=True)
    assert (done.returncode, len(provider.requests)) == (124, 20)


@pytest.mark.slow
def test_the_test_passes(tmp_path):
    (tmp_path / "test_budget.py").write_text(TEST_FILE)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
