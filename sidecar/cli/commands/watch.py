"""`killcord runs watch`: live runs from the ledger, which is ahead of history and knows their limits."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

import typer
from typer import Option

from killcord.sidecar.cli.operator import Operator
from killcord.sidecar.cli.options import DataOption, Format, FormatOption, UrlOption
from killcord.sidecar.cli.output import counted, show_rows, show_table
from killcord.sidecar.settings import DEFAULT_DATA
from killcord.sidecar.terminal import CommandError, say, warn

Row = dict[str, Any]

_COLUMNS = ("run_id", "name", "service", "state", "reason", "steps", "tokens", "usd", "seconds", "nearest_limit")
_TABLE = "run_id name state usd nearest_limit steps? tokens? seconds? reason? service?"
_ENDED_SHOWN = 5


def watch(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Follow only this run, until it ends.")] = None,
    interval: Annotated[float, Option(min=0.05, max=3600, help="Seconds between looks.")] = 1,
    once: Annotated[bool, Option("--once", help="Look once, and stop.")] = False,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """Watch live runs use their budgets."""
    looks = _looks(Operator(data, url), run, interval)
    if once:
        rows, more = next(looks)
        _show(rows, more) if format is Format.TABLE else show_rows(_COLUMNS, rows, format)
    elif format is Format.TABLE and sys.stdout.isatty():
        _redraw(looks)
    elif format is Format.CSV:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        show_rows(("at", *_COLUMNS), _changes(looks), format)
    else:
        for row in _changes(looks):
            words = (f"{name}={json.dumps(value)}" for name, value in row.items() if value is not None)
            print(json.dumps(row) if format is Format.JSON else " ".join(words), flush=True)


def _looks(operator: Operator, run: str | None, interval: float) -> Iterator[tuple[list[Row], bool]]:
    """The live runs, then those that have ended since the last look; and whether more are live. Rides out a restart."""
    running: list[str] = []
    first = answering = True
    while True:
        try:
            live: Row = {"items": [], "more": False} if run else operator.get("/v1/console/live")
            rows = [_row(status) for status in live["items"]]
            for run_id in [run] if run else sorted(set(running) - {row["run_id"] for row in rows}):
                reply = operator.send("GET", f"/v1/runs/{quote(run_id, safe='')}")
                if run or reply.status_code != 404:
                    row = _row(operator.read(reply))
                    rows += [row] if run or row["state"] != "running" else []
        except CommandError as error:
            if first:
                raise
            if answering:
                warn(f"{error} Trying again.")
            answering = False
        else:
            first, answering = False, True
            running = [row["run_id"] for row in rows if row["state"] == "running"]
            yield rows, live["more"]
            if run and not running:
                return
        time.sleep(interval)


def _row(status: Row) -> Row:
    used = status["used"]
    shares = [
        (used[name] / (used[name] + left) if left else 1, name)
        for name, left in status["remaining"].items()
        if left is not None and name in used
    ]
    return {
        "run_id": status["id"],
        **{name: status[name] for name in ("name", "service", "state", "reason")},
        **{name: used[name] for name in ("steps", "tokens", "usd", "seconds")},
        "nearest_limit": "{:.0%} {}".format(*max(shares)),
    }


def _changes(looks: Iterator[tuple[list[Row], bool]]) -> Iterator[Row]:
    """A row whenever a run starts, spends or ends."""
    before: set[tuple[Any, ...]] = set()
    for rows, _ in looks:
        now = {(row["run_id"], row["state"], row["steps"], row["usd"]): row for row in rows}
        at = datetime.now(UTC).isoformat(timespec="seconds")
        yield from ({"at": at} | row for key, row in now.items() if key not in before)
        before = set(now)


def _redraw(looks: Iterator[tuple[list[Row], bool]]) -> None:
    from rich.console import Console

    console = Console()
    ended: list[Row] = []
    rows, more = next(looks)
    try:
        with console.screen():
            while True:
                ended = [*(row for row in rows if row["state"] != "running"), *ended][:_ENDED_SHOWN]
                live = [row for row in rows if row["state"] == "running"]
                room = max(console.height - len(ended) - 5, 1)
                rows, more = live[:room] + ended, more or len(live) > room
                console.clear()
                _show(rows, more)
                if (look := next(looks, None)) is None:
                    break
                rows, more = look
    finally:
        _show(rows, more)


def _show(rows: list[Row], more: bool) -> None:
    if rows:
        show_table(_TABLE, rows)
    shown = sum(row["state"] == "running" for row in rows)
    say(f"The newest {counted(shown, 'live run')}. There are more." if more else f"{counted(shown, 'live run')}.")
