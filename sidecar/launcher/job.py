"""One program, run inside a run's block."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import ValidationError

from killcord._runs import api, context
from killcord._runs.scope import Scope
from killcord.budgets.policy.dimensions import DIMENSIONS
from killcord.errors import BudgetExceeded, KillcordError
from killcord.protocol.budget_api import RunStatus, Used
from killcord.sidecar.launcher.group import supervise
from killcord.sidecar.launcher.on_demand import sidecar_for
from killcord.sidecar.terminal import CommandError, warn

KILLED = 124
_BATCH_DELAY_MS = "50"


@dataclass
class Job:
    command: list[str]
    limits: Mapping[str, Any]
    name: str | None
    run_id: str | None
    tags: Mapping[str, str]
    grace: float


class CommandFailed(Exception):
    """Ends the run as failed. The arguments are left out of the message, since they may hold a key."""


def launch(job: Job, data: Path, url: str | None, policy: Path | None) -> int:
    """The exit status."""
    name = job.name or Path(job.command[0]).name or "command"
    try:
        run = api.run(name, id=job.run_id, tags=job.tags, **job.limits)
        with sidecar_for(data, url, policy) as address:
            os.environ["KILLCORD_URL"] = address
            return _guard(run, job)
    except ValidationError as error:
        mistake = error.errors()[0]
        raise CommandError(
            f"--{str(mistake['loc'][0]).replace('_', '-').replace('tags', 'tag')}: {mistake['msg']}."
        ) from None


def _guard(run: api.Run, job: Job) -> int:
    status = KILLED
    try:
        with suppress(CommandFailed), run:
            scope = run.scope
            status = supervise(job.command, _environment(scope), lambda: bool(scope.stopped()), job.grace)
            if status:
                raise CommandFailed(f"{Path(job.command[0]).name} exited with status {status}")
    except BudgetExceeded as kill:
        status = KILLED
        _say(f"killed ({kill.reason}). {kill}")
    try:
        _summarise(run.status())
    except KillcordError as error:
        _say(f"what run {run.id} spent is not known. {error}")
    return status


def _environment(scope: Scope) -> dict[str, str]:
    """Points any OpenTelemetry SDK at the sidecar. The run itself is added to the environment of every child."""
    # Another backend's headers hold its key, and a disabled or sampling SDK would hide calls.
    replaced = ("OTEL_EXPORTER_OTLP_", "OTEL_SDK_DISABLED", "OTEL_TRACES_SAMPLER")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(replaced)}
    if token := scope.client.token:
        environment["OTEL_EXPORTER_OTLP_HEADERS"] = f"authorization={quote(f'Bearer {token}', safe='')}"
    if traceparent := context.headers().get("traceparent"):
        environment["TRACEPARENT"] = traceparent
    # The program is an agent, and must not be able to lift its own kill.
    environment.pop("KILLCORD_OPERATOR_TOKEN", None)
    return environment | {
        "KILLCORD_RUN_ID": scope.run_id,
        "OTEL_EXPORTER_OTLP_ENDPOINT": scope.client.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_TRACES_SAMPLER": "always_on",
        "OTEL_BSP_SCHEDULE_DELAY": _BATCH_DELAY_MS,
        "OTEL_BLRP_SCHEDULE_DELAY": _BATCH_DELAY_MS,
    }


def _summarise(status: RunStatus) -> None:
    _say(f"run {status.id} used {_spend(status.used)} in {status.used.seconds:.1f} s.")
    for name, agent in status.agents.items():
        _say(f"  {name!r}: {_spend(agent.used)}")
    doubts = {
        "reported no usage": status.unreported_calls,
        "were charged an estimate": status.estimated_calls,
        "were charged the fallback price": status.unpriced_calls,
    }
    for doubt, calls in doubts.items():
        if calls:
            _say(f"  {calls} of the steps {doubt}.")


def _spend(used: Used) -> str:
    shown = ["steps", "tokens", *(name for name in ("tool_calls", "retries") if getattr(used, name)), "usd"]
    return ", ".join(DIMENSIONS[name].show(DIMENSIONS[name].inward(getattr(used, name))) for name in shown)


def _say(line: str) -> None:
    warn(f"killcord: {line}")
