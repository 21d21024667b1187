"""Claude Code and Codex take their provider's address from their own settings, so they get the proxy's as an argument.

A command that starts one of them by name finds a stand-in first on its PATH, which runs this module.
"""

import json
import os
import shlex
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from killcord._client.client import Ask
from killcord._gate.values import Json, dig
from killcord._runs import context
from killcord._runs.proxying import Proxy
from killcord._runs.scope import Scope
from killcord.errors import KillcordError
from killcord.protocol.budget_api import Bypass, Decision
from killcord.sidecar.launcher.base_urls import DEFAULTS, BaseUrls
from killcord.sidecar.proxy.upstreams import Upstream, is_plain
from killcord.sidecar.terminal import warn

_MANAGED = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
_CLOUDS = ("Bedrock", "Vertex", "Foundry")


@dataclass
class Start:
    arguments: list[str]
    soft: str | None = None
    """What cannot be proxied. The agent's telemetry then reports its calls, after they are made."""


def _claude(arguments: list[str], environment: Mapping[str, str], urls: BaseUrls, folder: Path) -> Start:
    """The `env` of its settings files overrides the environment, and `--settings` overrides all but managed ones."""
    own = Path(environment.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    files = [(own if "CLAUDE_CONFIG_DIR" in environment else own.parent) / ".claude.json", own / "settings.json"]
    files += [Path(".claude/settings.json"), Path(".claude/settings.local.json")]
    positions = list(_options(arguments, "--settings"))
    given = positions[-1][2] if positions else "{}"
    extra = _load(json.loads, given if given.lstrip().startswith("{") else Path(given))
    managed = _env_of([path for root in _MANAGED for path in sorted(Path(root).glob("managed-settings*/*.json"))])
    managed = _env_of([Path(root, "managed-settings.json") for root in _MANAGED]) | managed
    settings = _env_of(files) | dict(dig(extra, "env") or {}) | managed
    effective = {**environment, **settings}
    cloud = next((name for name in _CLOUDS if effective.get(f"CLAUDE_CODE_USE_{name.upper()}") in ("1", "true")), None)
    variable = f"ANTHROPIC_{cloud.upper()}_BASE_URL" if cloud else "ANTHROPIC_BASE_URL"
    url = str(effective.get(variable, ""))
    if url.startswith(urls.base.partition("/~")[0]) or not (url or cloud):
        return Start(arguments)
    # AWS signs the host's name, so Bedrock cannot be reached under another.
    if cloud == "Bedrock" or variable in managed or not (proxied := urls.proxied(url)):
        return Start(arguments, f"Claude Code on {cloud}" if cloud else f"Claude Code with this {variable}")
    descriptor, path = tempfile.mkstemp(".json", dir=folder)
    with open(descriptor, "w") as file:
        json.dump(extra | {"env": dict(dig(extra, "env") or {}) | {variable: proxied}}, file)
    kept = [word for at, word in enumerate(arguments) if not any(first <= at <= last for first, last, _ in positions)]
    return Start(["--settings", path, *kept])


def _env_of(files: list[Path]) -> dict[str, Any]:
    found = (dig(_load(json.loads, path), "env") for path in files)
    return {name: value for env in found if isinstance(env, dict) for name, value in env.items()}


def _codex(arguments: list[str], environment: Mapping[str, str], urls: BaseUrls, folder: Path) -> Start:
    """It reads no variable for this. The last `-c` for a key overrides its files."""
    home = Path(environment.get("CODEX_HOME") or Path.home() / ".codex")
    overrides = list(_options(arguments, "-c", "--config"))
    layers = [_load(tomllib.loads, path) for path in (Path("/etc/codex/config.toml"), home / "config.toml")]
    layers += [
        _load(tomllib.loads, home / f"{name}.config.toml") for *_, name in _options(arguments, "-p", "--profile")
    ]
    for *_, text in overrides:
        name, _, value = text.partition("=")
        layers.append(_load(tomllib.loads, text) or _load(tomllib.loads, f"{name}={json.dumps(value)}"))
    chosen = _last(layers, "model_provider") or "openai"
    key = ("openai_base_url",) if chosen == "openai" else ("model_providers", chosen, "base_url")
    url = _last(layers, *key)
    if url and url.startswith(urls.base.partition("/~")[0]):
        return Start(arguments)
    proxied = urls.proxied(url) if url else f"{urls.base}/codex" if chosen == "openai" else None
    if proxied and "." not in chosen and "--oss" not in arguments:
        setting, soft = f"{'.'.join(key)}={json.dumps(proxied)}", None
    else:
        logs = json.dumps(f"{environment['OTEL_EXPORTER_OTLP_ENDPOINT']}/v1/logs")
        setting = f'otel.exporter={{otlp-http={{endpoint={logs},protocol="binary"}}}}'
        soft = "Codex with this model provider"
    after = overrides[-1][1] + 1 if overrides else 0
    return Start([*arguments[:after], "-c", setting, *arguments[after:]], soft)


def _last(layers: list[Json], *key: str) -> str | None:
    return next((value for layer in reversed(layers) if isinstance(value := dig(layer, *key), str)), None)


def _options(arguments: list[str], *names: str) -> Iterator[tuple[int, int, str]]:
    """Each use of an option: the positions of its first and last word, and its value."""
    for at, word in enumerate(arguments):
        if word == "--":
            return
        name, equals, value = word.partition("=")
        if word in names and arguments[at + 1 :]:
            yield at, at + 1, arguments[at + 1]
        elif equals and name in names:
            yield at, at, value


def _load(parse: Callable[[str], Any], source: Path | str) -> Json:
    """Empty for what is missing or malformed. The agent itself says what is wrong with its settings."""
    with suppress(OSError, ValueError):
        if isinstance(found := parse(source if isinstance(source, str) else source.read_text("utf-8-sig")), dict):
            return found
    return {}


AGENTS = {"claude": _claude, "codex": _codex}


def prepare(command: list[str], environment: dict[str, str], urls: BaseUrls, folder: Path, scope: Scope) -> list[str]:
    """The command to start. Changes `environment`, and adds the agents' upstreams to `urls`."""
    for name, start in AGENTS.items():
        if real := shutil.which(name, path=environment.get("PATH")):
            start([], environment, urls, folder)
            words = [sys.executable, "-P", "-m", __name__, str(folder), real]
            (stand_in := folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            stand_in.chmod(0o700)
    program = shutil.which(command[0], path=environment.get("PATH"))
    if any((folder / name).exists() for name in AGENTS):
        environment["PATH"] = os.pathsep.join([str(folder), environment.get("PATH", os.defpath)])
    if program and Path(program).name in AGENTS:
        return _command(program, command[1:], environment, urls, folder, scope)
    return command


def default_for_codex(environment: Mapping[str, str]) -> Upstream:
    url = environment.get("OPENAI_BASE_URL", "").strip()
    return Upstream((url if is_plain(url) else DEFAULTS["OPENAI_BASE_URL"]).rstrip("/"), serves_codex=True)


def _command(
    program: str, arguments: list[str], environment: Mapping[str, str], urls: BaseUrls, folder: Path, scope: Scope
) -> list[str]:
    start = AGENTS[Path(program).name](arguments, environment, urls, folder)
    if start.soft:
        warn(
            f"killcord: {start.soft} cannot go through the proxy, so its limits are soft. Its calls are counted from "
            "its telemetry, and it is stopped just after the one that passes a limit."
        )
        with suppress(KillcordError):
            scope.client.send(Ask("/v1/bypasses", Bypass(run_id=scope.run_id, where=start.soft), Decision))
    return [program, *start.arguments]


def _stand_in() -> None:
    folder, program, *arguments = sys.argv[1:]
    command = [program, *arguments]
    if (proxy := Proxy.of(os.environ)) and (scope := context.current()):
        command = _command(program, arguments, os.environ, BaseUrls.of(proxy), Path(folder), scope)
    os.execv(program, command)


if __name__ == "__main__":
    _stand_in()
