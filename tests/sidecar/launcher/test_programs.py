"""Real programs under `killcord run`, with no set-up. The mock's log is the truth."""

import json
import os
import re
import subprocess
import sys
from functools import partial

import pytest

from killcord.protocol.ids import new_id
from killcord.testing import MockProvider, Reply, Sidecar, ToolCall
from tests.programs import FRAMEWORKS, ROOT, frameworks_python, node_folder, offline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TOKEN = "agents, only"
CLAUDE = ["claude", "-p", "Go on", "--allowedTools", "Bash"]
CODEX = ["codex", "exec", "--skip-git-repo-check", "Go on"]
GEMINI = ["gemini", "-p", "Go on", "-m", "gemini-2.5-flash"]
QUIET_CODEX = "check_for_update_on_startup = false\n[analytics]\nenabled = false\n"
QUIET_GEMINI = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}


def keep_going(request):
    tools = {
        "messages": ToolCall("Bash", {"command": "true"}),
        "invoke": ToolCall("Bash", {"command": "true"}),
        "responses": ToolCall("exec_command", {"cmd": "true"}),
    }
    return Reply(tool_calls=[tools.get(request.api, ToolCall("glob", {"pattern": f"*.x{request.number}"}))])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Sidecar(tmp_path_factory.mktemp("programs") / "data", env={"KILLCORD_TOKEN": TOKEN}) as running:
        yield running


@pytest.fixture(scope="module")
def node():
    return node_folder()


@pytest.fixture(scope="module")
def python():
    return frameworks_python()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def run(served, provider, node, tmp_path):
    """Gives the exit status, all that was said, and the run's status. A variable that is None is unset."""
    write(tmp_path / ".codex/config.toml", QUIET_CODEX)
    write(tmp_path / ".gemini/settings.json", QUIET_GEMINI | {"security": {"auth": {"selectedType": "gemini-api-key"}}})

    def run(limits, *command, **variables):
        own = {"KILLCORD_TOKEN": TOKEN, "MOCK": provider.url, "CODEX_API_KEY": "mock", "GEMINI_API_KEY": "mock"}
        own |= {
            "PATH": f"{node}/node_modules/.bin{os.pathsep}{os.environ['PATH']}",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        }
        env = {name: value for name, value in (offline(tmp_path) | own | variables).items() if value is not None}
        launcher = [sys.executable, "-m", "killcord.sidecar", "run", "--url", served.url, "--id", run_id := new_id()]
        done = subprocess.run(
            [*launcher, "--grace", "0.5", "--seconds", "60", *limits.split(), "--", *command],
            cwd=tmp_path,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout + done.stderr, served.status(run_id)

    return run


def assert_exact(provider, outcome, steps=3):
    code, said, status = outcome
    calls = [request for request in provider.requests if request.api != "other"]
    assert (code, len(calls), status.reason) == (124, steps, "step_budget_exceeded"), said
    assert (status.used.steps, status.used.tokens, status.estimated_calls) == (steps, provider.tokens, 0), said
    assert status.bypassed == []


@pytest.mark.parametrize(
    "client",
    [
        *("openai", "openai-streamed", "anthropic", "anthropic-streamed"),
        *("vercel-openai", "vercel-anthropic", "vercel-google", "own-fetch", "own-http", "forward-proxy", "child"),
    ],
)
def test_n_steps_are_n_calls_in_node_even_if_it_catches_sigterm(run, provider, node, client):
    assert_exact(provider, run("--steps 3", "node", node / "clients.mjs", client))
    assert client != "own-http" or provider.requests[0].headers["authorization"].startswith("Basic ")


def test_32_loops_in_node_spend_most_of_ten_cents_and_no_more(run, provider, node):
    provider.script = Reply(output_tokens=200, delay=0.05)
    code, said, _ = run("--usd 0.10", "node", node / "clients.mjs", "openai", "32")
    spent = sum(request.input_tokens * 2.5 + request.output_tokens * 10 for request in provider.requests) / 1e6
    assert (code, 0.08 <= spent <= 0.10) == (124, True), (spent, said)


def test_a_call_that_node_also_reports_in_a_span_counts_once(run, provider, node):
    provider.script = Reply(delay=0.2)
    assert_exact(provider, run("--steps 3", "node", node / "agent.js"))


@pytest.mark.parametrize("command", [CLAUDE, CODEX, GEMINI], ids=lambda command: command[0])
@pytest.mark.parametrize("shell", [False, True])
def test_n_steps_are_n_calls_of_a_coding_agent(run, provider, command, shell):
    provider.script = keep_going
    assert_exact(provider, run("--steps 3", *(["sh", "-c", 'exec "$@"', "sh"] if shell else []), *command))


@pytest.mark.parametrize("command", [CLAUDE, CODEX, GEMINI], ids=lambda command: command[0])
def test_a_coding_agent_that_stays_within_its_budget_ends_as_it_would_have(run, provider, command):
    provider.script = lambda request: keep_going(request) if request.number < 3 else Reply("All done.")
    code, said, status = run("--usd 20", *command)
    assert (code, "All done." in said, status.state) == (0, True, "completed"), said
    assert (status.used.steps, status.used.tokens, status.used.tool_calls) == (3, provider.tokens, 2)


@pytest.mark.parametrize("where", [".claude/settings.json", "--settings"])
def test_the_address_in_claude_codes_settings_is_its_upstream(run, provider, tmp_path, where):
    provider.script = keep_going
    settings = {"env": {"ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_CUSTOM_HEADERS": "X-Kept: yes"}}
    write(tmp_path / where, settings)
    given = [where, json.dumps(settings)] if where == "--settings" else []
    assert_exact(provider, run("--steps 3", *CLAUDE, *given, ANTHROPIC_BASE_URL=None))
    assert provider.requests[0].headers["x-kept"] == "yes"


@pytest.mark.parametrize("where", ["file", "argument"])
def test_a_provider_of_codexs_own_is_its_upstream(run, provider, tmp_path, where):
    provider.script = keep_going
    settings = ['model_provider="mine"', f'model_providers.mine={{name="Mine",base_url="{provider.openai_url}"}}']
    if where == "file":
        write(tmp_path / ".codex/config.toml", "\n".join([*settings, QUIET_CODEX]))
    given = [word for setting in settings for word in ("-c", setting)] if where == "argument" else []
    assert_exact(provider, run("--steps 3", *CODEX, *given, OPENAI_BASE_URL=None))


def test_gemini_cli_with_only_a_key_gets_no_variable_that_changes_its_log_in(run, provider, tmp_path):
    write(tmp_path / ".gemini/settings.json", QUIET_GEMINI)
    _, said, _ = run("--steps 0", *GEMINI, GOOGLE_GEMINI_BASE_URL=None, GOOGLE_API_KEY=None)
    assert ("step_budget_exceeded" in said, "auth method" in said) == (True, False), said


def test_claude_code_on_bedrock_is_told_to_be_soft_and_is_stopped_by_its_telemetry(run, provider):
    provider.script = lambda request: Reply(tool_calls=keep_going(request).tool_calls, delay=0.5)
    code, said, status = run("--steps 7", *CLAUDE, CLAUDE_CODE_USE_BEDROCK="1")
    assert (code, "its limits are soft" in said, status.bypassed) == (124, True, ["Claude Code on Bedrock"]), said
    assert 8 <= status.used.steps <= sum(request.api == "invoke" for request in provider.requests) <= 10
    assert status.used.tool_calls >= 3


@pytest.mark.parametrize("limit", ["steps", "tool_calls"])
def test_the_documented_hook_stops_claude_code_with_no_proxy(provider, node, tmp_path, limit):
    provider.script = lambda request: Reply(tool_calls=keep_going(request).tool_calls, delay=0.4)
    policy = f"budgets: [{{name: two, per: run, limits: {{{limit}: 2}}}}]"
    [settings] = re.findall(r"```json\n(.*?)```", (ROOT / "docs/otlp.md").read_text(), re.S)
    with Sidecar(tmp_path / "data", policy=policy, env={"KILLCORD_TOKEN": "agents"}) as own:
        write(tmp_path / ".claude/settings.json", settings.replace("http://127.0.0.1:4318", own.url))
        env = {"KILLCORD_TOKEN": "agents", "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer agents"}
        command = [node / "node_modules/.bin/claude", *CLAUDE[1:], "--max-turns", "12", "--output-format", "json"]
        env = offline(tmp_path) | env | {"NO_PROXY": "127.0.0.1"}
        done = subprocess.run(command, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
        assert own.status(json.loads(done.stdout)["session_id"]).kill.budget == "two"
    assert len(provider.requests) < 9


@pytest.mark.parametrize("client", ["own-fetch", "undici", "own-connection"])
def test_a_node_program_that_goes_around_the_proxy_is_marked_and_warned_of_once(run, node, client):
    with MockProvider() as unnamed:
        code, said, status = run("--steps 3", "node", node / "clients.mjs", client, MOCK=unnamed.url, CALLS="5")
    assert (code, len(unnamed.requests), status.bypassed) == (0, 5, ["127.0.0.1"])
    assert (said.count("its limits are not hard"), "It went around the gate, to 127.0.0.1" in said) == (1, True)


def test_a_programs_own_dotenv_is_not_shadowed(run, provider, node, tmp_path):
    write(tmp_path / ".env", f'# Ours\r\nexport OPENAI_BASE_URL="{provider.openai_url}"\r\n')
    command = ["node", "--env-file=.env", node / "clients.mjs", "openai"]
    assert_exact(provider, run("--steps 3", *command, OPENAI_BASE_URL=None))


@pytest.mark.parametrize("language", ["python", "node"])
def test_a_variable_that_the_user_had_not_set_is_seen_only_by_programs_that_need_it(run, language):
    code = {
        "python": "import os, subprocess; print(os.getenv('OPENAI_BASE_URL'), flush=True); "
        "subprocess.run('echo $OPENAI_BASE_URL', shell=True); os.system('echo $OPENAI_BASE_URL')",
        "node": "console.log(process.env.OPENAI_BASE_URL ?? 'None'); const c = require('child_process'), "
        "o = {stdio: 'inherit', shell: true}; c.execSync('echo $OPENAI_BASE_URL', o);"
        "c.spawn('echo $OPENAI_BASE_URL', o)",
    }
    command = [sys.executable, "-c"] if language == "python" else ["node", "-e"]
    _, said, _ = run("", *command, code[language], OPENAI_BASE_URL=None)
    own, *childrens = said.splitlines()[:3]
    assert (own, [url.endswith("/openai/v1") for url in childrens]) == ("None", [True, True]), said


def test_the_proxy_admits_only_its_command(run, provider):
    ask = "curl -s -o /dev/null -w '%{http_code} ' -H 'Killcord-Run: other' -d '{\"messages\": []}'"
    guessed = "$(echo $OPENAI_BASE_URL | cut -d/ -f1-3,5-)"
    _, said, status = run("", "sh", "-c", f"{ask} {guessed}/chat/completions; {ask} $OPENAI_BASE_URL/chat/completions")
    assert (said[:8], status.used.steps, len(provider.requests)) == ("404 200 ", 1, 1)


def test_a_child_of_a_run_inside_the_command_draws_on_that_run(run, provider, node):
    code = f"""if True:
        import killcord, subprocess
        try:
            with killcord.run("inner", steps=2):
                subprocess.run(["node", {str(node / "clients.mjs")!r}, "openai"])
        except killcord.BudgetExceeded as error:
            print(error.reason)"""
    code, said, status = run("--steps 10", sys.executable, "-c", code, CALLS="5")
    assert (code, len(provider.requests), status.remaining.steps) == (0, 2, 8), said


@pytest.mark.parametrize(
    "name",
    [
        *("strands", "adk", "litellm-bedrock", "litellm-bedrock-async", "litellm-async"),
        *("dspy", "dspy-async", "dspy-streamed", "claude-agent-sdk"),
    ],
)
def test_n_steps_are_n_calls_of_a_framework(run, provider, python, name):
    tool = partial(ToolCall, "mcp__tools__look" if name == "claude-agent-sdk" else "look")
    provider.script = lambda request: Reply(tool_calls=[tool({"at": request.number})])
    assert_exact(provider, run("--steps 3", python, FRAMEWORKS / "agents.py", name))


@pytest.mark.parametrize("name", ["strands", "adk", "litellm-async", "dspy", "dspy-async"])
def test_so_they_are_in_a_block_with_no_proxy(served, provider, python, tmp_path, name):
    provider.script = lambda request: Reply(tool_calls=[ToolCall("look", {"at": request.number})])
    code = "import killcord, runpy, sys\ndel sys.argv[0]\nwith killcord.run('a', id=sys.argv[1], steps=3): "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    env = offline(tmp_path) | {"KILLCORD_URL": served.url, "KILLCORD_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}
    done = subprocess.run([python, "-c", code, FRAMEWORKS / "agents.py", name], env=env, capture_output=True, text=True)
    assert "BudgetExceeded" in done.stderr.splitlines()[-1]
    assert_exact(provider, (124, done.stderr, served.status(name)))
