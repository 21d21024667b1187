import json
import subprocess
import sys

import pytest

from tests.sdk.agents import STEPS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("traced", [[], ["traced"]], ids=["plain", "traced"])
@pytest.mark.parametrize("framework", ["bare_openai", "bare_anthropic", "pydantic_ai", "langgraph", "openai_agents"])
def test_exactly_n_calls_get_through_and_the_totals_are_exact(sidecar, pytestconfig, framework, traced):
    command = [sys.executable, "-m", "tests.sdk.agents", framework, *traced]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert {"sync", "async", "async streamed"} <= results.keys()
    for mode, result in results.items():
        status = sidecar.status(result["run"])
        assert (mode, result["reason"], result["calls"]) == (mode, "step_budget_exceeded", STEPS)
        assert (mode, status.used.steps, status.used.tokens) == (mode, STEPS, result["tokens"])
        assert (mode, status.unreported_calls, status.estimated_calls) == (mode, 0, 0)
        if traced and not framework.startswith("bare"):
            assert {"supervisor", "researcher"} <= status.agents.keys(), mode
