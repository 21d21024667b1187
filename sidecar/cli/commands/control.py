"""`killcord kill` and `killcord top-up`."""

import uuid
from typing import Annotated

from typer import Argument, Option

from killcord.sidecar.cli.operator import Operator
from killcord.sidecar.cli.options import DataOption, Format, FormatOption, UrlOption, parse_limits
from killcord.sidecar.cli.output import show_rows
from killcord.sidecar.settings import DEFAULT_DATA
from killcord.sidecar.terminal import say

RunArgument = Annotated[str, Argument(metavar="RUN", help="The run's id.")]


def kill(
    run: RunArgument,
    note: Annotated[str | None, Option(help="Why, for the dead letter.")] = None,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """Stop a run now, in every process that it has."""
    operator = Operator(data, url)
    status = operator.post("/v1/runs/kill", {"run_id": run, "by": operator.name, "note": note})
    if format is not Format.TABLE:
        return show_rows(list(status), [status], format)
    return say(status["kill"]["message"])


def top_up(
    run: RunArgument,
    steps: Annotated[str | None, Option(metavar="N", help="Model calls.")] = None,
    tokens: Annotated[str | None, Option(metavar="N", help="Such as 500k.")] = None,
    usd: Annotated[str | None, Option(metavar="X", help="Dollars.")] = None,
    seconds: Annotated[str | None, Option(metavar="S", help="Such as 90 or 10m.")] = None,
    tool_calls: Annotated[str | None, Option(metavar="N")] = None,
    retries: Annotated[str | None, Option(metavar="N")] = None,
    agent: Annotated[str | None, Option(help="Add to this agent's limits instead of the run's.")] = None,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """Add to a run's limits and lift its kill, so that it can be resumed under the same id."""
    add = parse_limits(steps=steps, tokens=tokens, usd=usd, seconds=seconds, tool_calls=tool_calls, retries=retries)
    operator = Operator(data, url)
    request = {"id": uuid.uuid4().hex, "run_id": run, "add": add, "agent": agent, "by": operator.name}
    status = operator.post("/v1/runs/top-up", request)
    if format is not Format.TABLE:
        return show_rows(list(status), [status], format)
    left = (status["agents"][agent] if agent else status)["remaining"]
    amounts = ", ".join(f"{name} {amount:,.10g}" for name, amount in left.items() if amount is not None)
    say(f"Run {run!r} may go on." + f" Left: {amounts}." * bool(amounts))
    if spent := [name for name, amount in left.items() if amount == 0]:
        say(f"It will be killed again when it next needs {spent[0]}: add --{spent[0].replace('_', '-')}.")
    return None
