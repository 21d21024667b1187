"""`killcord redrive` and `killcord rewind`: delivering a run again."""

import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from killcord.budgets.policy.quantities import PARSERS
from killcord.sidecar.cli.commands.recovery import By, Reason, Version
from killcord.sidecar.cli.history import moment
from killcord.sidecar.cli.operator import Operator
from killcord.sidecar.cli.options import DataOption, Format, FormatOption, ServiceOption, UrlOption, parse_additions
from killcord.sidecar.cli.output import counted, show, show_table
from killcord.sidecar.cli.recovering.arguments import InputForm, WithCommand, command_of, load
from killcord.sidecar.settings import DEFAULT_DATA
from killcord.sidecar.terminal import CommandError, say, warn

if TYPE_CHECKING:
    from killcord.sidecar.cli.recovering.redriver import Redriver, RunOutcome

app = typer.Typer()

_WORDS = {
    "ready": "to hand over",
    "closed": "closed",
    "handed_over": "handed over",
    "failed": "failed",
    "refused": "refused",
    "killed": "killed",
    "running": "running",
    "waiting": "waiting",
    "held": "with another re-drive",
    "covered": "left to another run",
    "already": "handed over before",
    "closed_before": "closed before",
    "not_reached": "not reached",
}
_NEED_ATTENTION = ("failed", "refused", "killed", "not_reached")
_TO_TRY = ("ready", "held")
_PAGE, _SHOWN, _PROGRESS_SECONDS = 500, 20, 5


@app.command(cls=WithCommand)
def redrive(
    context: typer.Context,
    function: Annotated[
        str | None, typer.Argument(metavar="[MODULE:FUNCTION | -- COMMAND...]", help="It does the job, or queues it.")
    ] = None,
    id: Annotated[list[str] | None, typer.Option(help="This dead letter. Repeat it for more.")] = None,
    fingerprint: Annotated[str | None, typer.Option(help="Only of this pattern.")] = None,
    service: ServiceOption = None,
    version: Version = None,
    reason: Reason = None,
    name: Annotated[list[str] | None, typer.Option(help="Only of runs with this name. Repeat it for more.")] = None,
    run: Annotated[list[str] | None, typer.Option(help="Only of this run. Repeat it for more.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every open dead letter.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="The most runs to hand over, the oldest first.")] = None,
    rate: Annotated[float, typer.Option(min=0.0001, help="The most runs to begin in a second.")] = 10,
    workers: Annotated[int, typer.Option(min=1, max=100, help="How many to have in hand at once.")] = 1,
    from_stage: Annotated[str | None, typer.Option(help="Do this stage again, and every stage after it.")] = None,
    top_up: Annotated[
        list[str] | None,
        typer.Option(metavar="LIMIT=AMOUNT", help="Include runs that this limit killed, and raise it."),
    ] = None,
    again: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Include runs that were handed over before then, such as 1h.")
    ] = None,
    input: Annotated[InputForm, typer.Option(help="As it went in, the JSON as stored, or none.")] = InputForm.EXACT,
    in_run: Annotated[bool, typer.Option("--in-run", help="Open the run around your code.")] = False,
    stop_after: Annotated[int, typer.Option(min=1, help="Stop when this many in a row have failed.")] = 10,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")] = False,
    by: By = None,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """Hand dead letters' jobs to your function or command. It is safe to interrupt, and to repeat."""
    from killcord.sidecar.cli.recovering import handlers
    from killcord.sidecar.cli.recovering.redriver import Redriver, RunOutcome

    command = command_of(context, function)
    filters = {"service": service, "version": version, "reason": reason, "fingerprint": fingerprint}
    if "" in (run or ()):
        raise CommandError("--run needs a run's id, and was given an empty one.")
    if not (id or run or name or every or any(value is not None for value in filters.values())):
        raise CommandError(
            "Choose dead letters with --id, --fingerprint, --service, --version, --reason, --name, --run or --all."
        )
    again_before = None if again is None else min(moment(again, "--again").timestamp(), time.time())
    terms = {"from_stage": from_stage, "top_up": _limits(top_up or []), "again_before": again_before}
    terms |= {"named": bool(id or run), "needs_input": input is not InputForm.NONE}
    operator = Operator(data, url)
    os.environ["KILLCORD_URL"] = operator.url
    with redirect_stdout(sys.stderr):
        handler = (
            handlers.of_function(load(function), function, input, in_run)
            if function
            else handlers.of_command(command, input, in_run)
        )
        redriver = Redriver(operator, handler, terms, by or operator.name, rate, stop_after)
        previews = list(redriver.preview(_chosen(operator, id or [], run or [], name or [], filters)))
        found = {each.run_id: each for each, _ in previews}
        if found and (unmatched := [run_id for run_id in run or () if run_id not in found]):
            warn(f"No open dead letter matches {', '.join(f'--run {run_id}' for run_id in unmatched)}.")
        to_try = [run_id for run_id, each in found.items() if each.outcome in _TO_TRY]
        if from_stage and to_try and not any(has_stage for _, has_stage in previews):
            raise CommandError(f"None of these runs has a stage {from_stage!r}. `killcord progress RUN` lists a run's.")
        if beyond := to_try[limit or len(to_try) :]:
            warn(f"--limit leaves out {counted(len(beyond), 'run')}.")
            to_try = to_try[:limit]
        for run_id in beyond:
            del found[run_id]
        if not dry_run:
            found |= {run_id: RunOutcome(run_id, "not_reached") for run_id in to_try}
            found |= _drive(redriver, to_try, workers)
    _report(list(found.values()), format, dry_run)


def _limits(pairs: list[str]) -> dict[str, float]:
    given = {name.replace("-", "_"): amount for name, _, amount in (pair.partition("=") for pair in pairs)}
    if not all(name in PARSERS and amount for name, amount in given.items()):
        raise CommandError(f"Write --top-up like usd=0.50 or steps=20. The limits are {', '.join(PARSERS)}.")
    try:
        return parse_additions(**given)
    except CommandError as error:
        raise CommandError(f"--top-up {str(error).removeprefix('--')}") from None


def _chosen(
    operator: Operator, ids: list[str], runs: list[str], names: list[str], filters: dict[str, str | None]
) -> list[str]:
    """The runs of the open dead letters that match, each once, the oldest first."""
    letters = [operator.get(f"/v1/dead-letters/{quote(letter_id, safe='')}") for letter_id in ids]
    if not ids:
        letters = [letter for run in runs or [""] for letter in _listed(operator, filters | {"run_id": run or None})]
    matching = (
        letter
        for letter in sorted(letters, key=lambda letter: letter["at"])
        if all(value in (None, letter[name] or "") for name, value in filters.items())
        and (not runs or letter["run_id"] in runs)
        and (not names or letter["run_name"] in names)
    )
    return list(dict.fromkeys(letter["run_id"] for letter in matching if letter["resolved_at"] is None))


def _listed(operator: Operator, filters: dict[str, str | None]) -> Iterator[dict[str, Any]]:
    after = None
    while True:
        page = operator.get("/v1/dead-letters", limit=_PAGE, after=after, **filters)
        yield from page["items"]
        if (after := page["next"]) is None:
            return


def _drive(redriver: "Redriver", run_ids: list[str], workers: int) -> dict[str, "RunOutcome"]:
    done: dict[str, RunOutcome] = {}
    told_at = time.monotonic()

    def report(found: "RunOutcome") -> None:
        nonlocal told_at
        done[found.run_id] = found
        if found.outcome == "failed":
            warn(f"{found.run_id}: {found.detail}")
        if time.monotonic() - told_at >= _PROGRESS_SECONDS:
            told_at = time.monotonic()
            warn(f"{len(done):,} of {len(run_ids):,}: {_tally(list(done.values()))}.")

    if run_ids:
        warn(f"Re-driving {counted(len(run_ids), 'run')}, at most {redriver.rate:g} a second.")
    with _stopping_gently(redriver):
        redriver.drive(run_ids, workers, report)
    return done


@contextmanager
def _stopping_gently(redriver: "Redriver") -> Iterator[None]:
    """An exception inside a job would fail it, so a second signal ends the process instead, as a crash would."""
    signalled = False

    def stop(number: int, _: object) -> None:
        nonlocal signalled
        if signalled:
            os._exit(128 + number)
        signalled = redriver.stopped = True
        os.write(2, b"Stopping once the jobs in hand have ended. Interrupt again to stop now.\n")

    usual = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _tally(found: list["RunOutcome"]) -> str:
    counts = Counter(each.outcome for each in found)
    return ", ".join(f"{counts[outcome]:,} {words}" for outcome, words in _WORDS.items() if counts[outcome])


def _report(found: list["RunOutcome"], format: Format, dry_run: bool) -> None:
    """People are shown the runs that have something to explain, and scripts all."""
    if format is not Format.TABLE:
        show(("run_id", "outcome", "detail"), found, format)
    elif listed := [each for each in found if dry_run or (each.detail and each.outcome != "closed_before")]:
        listed.sort(key=lambda each: each.outcome not in _NEED_ATTENTION)
        show_table("run_id outcome detail?", (each._asdict() for each in listed[:_SHOWN]))
        if len(listed) > _SHOWN:
            warn(f"These are {_SHOWN} of {len(listed):,}. --format csv or json gives them all.")
    warn(f"{_tally(found) or 'No open dead letter matches'}.{' Nothing was changed.' if dry_run else ''}")
    if not dry_run and any(each.outcome in _NEED_ATTENTION for each in found):
        raise typer.Exit(1)


@app.command()
def rewind(
    run: str,
    stage: Annotated[str, typer.Argument(help="Its name, as `killcord progress` shows it.")],
    by: By = None,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """Have a run's next delivery do this stage again, and every stage after it. Its side effects stand."""
    operator = Operator(data, url)
    stages = operator.post("/v1/stages/rewind", {"run_id": run, "stage": stage, "by": by or operator.name})["stages"]
    say(f"These will run again: {', '.join(stages)}." if stages else "No checkpoint stands from that stage on.")
