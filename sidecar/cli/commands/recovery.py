"""Commands for what needs a person: dead letters, unknown outcomes and approvals."""

from typing import Annotated
from urllib.parse import quote

import typer

from killcord.budgets.policy.quantities import parse_seconds
from killcord.sidecar.cli import listing
from killcord.sidecar.cli.listing import Limit
from killcord.sidecar.cli.operator import Operator
from killcord.sidecar.cli.options import DataOption, Format, FormatOption, ServiceOption, UrlOption
from killcord.sidecar.settings import DEFAULT_DATA
from killcord.sidecar.terminal import CommandError, say, warn

app = typer.Typer()
dead_letters = typer.Typer(no_args_is_help=True, help="List, group, show and resolve dead letters.")
app.add_typer(dead_letters, name="dead-letters")

Version = Annotated[str | None, typer.Option(help="Only of this version.")]
Reason = Annotated[str | None, typer.Option(help="Only with this reason.")]
Note = Annotated[str | None, typer.Option(help="What you found, for the record.")]
By = Annotated[str | None, typer.Option(help="Who decided.", show_default="your user name")]


@dead_letters.command("list")
def list_dead_letters(
    service: ServiceOption = None,
    version: Version = None,
    reason: Reason = None,
    fingerprint: Annotated[str | None, typer.Option(help="Only of this pattern.")] = None,
    run: Annotated[str | None, typer.Option(help="Only of this run.")] = None,
    resolved: Annotated[bool, typer.Option("--resolved", help="Those resolved in the last 30 days instead.")] = False,
    limit: Limit = 50,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """List open dead letters, the newest first."""
    filters = {"service": service, "version": version, "reason": reason, "fingerprint": fingerprint, "run_id": run}
    items = listing.pages(Operator(data, url), "/v1/dead-letters", limit, resolved=resolved, **filters)
    listing.table(items, f"id reason agent? version? at? {'resolved_by? note?' if resolved else 'error?'}", format)


@dead_letters.command()
def group(
    service: ServiceOption = None,
    version: Version = None,
    reason: Reason = None,
    limit: Limit = 20,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """Group open dead letters by pattern, the most frequent first."""
    filters = {"service": service, "version": version, "reason": reason}
    items = listing.pages(Operator(data, url), "/v1/dead-letters/patterns", limit, **filters)
    for item in items:
        item |= {name: item["example"][name] for name in ("service", "agent", "stage", "reason")}
        if format is Format.TABLE:
            item["versions"] = ", ".join(f"{name} ({count:,})" for name, count in item["versions"].items() if name)
    listing.table(items, "fingerprint count reason agent? versions? pattern?", format)


@dead_letters.command("show")
def show_dead_letter(
    id: str, format: FormatOption = Format.TABLE, data: DataOption = DEFAULT_DATA, url: UrlOption = None
) -> None:
    """Show a dead letter with its input, each attempt's output and error, and what its run had done."""
    operator = Operator(data, url)
    letter = operator.get(f"/v1/dead-letters/{quote(id, safe='')}")
    run = operator.get("/v1/progress", run_id=letter["run_id"])
    if format is Format.TABLE:
        for number, attempt in enumerate(letter.pop("attempts"), 1):
            letter |= {f"attempt {number} {name}": attempt[name] for name in ("output", "error")}
    listing.fields(letter | {"confirmed": run["confirmed"], "uncertain": run["uncertain"]}, format)


@dead_letters.command()
def resolve(
    note: Annotated[str, typer.Option(help="What was done about it.")],
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", show_default=False)] = None,
    fingerprint: Annotated[str | None, typer.Option(help="Every open dead letter of this pattern.")] = None,
    by: By = None,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """Resolve dead letters, by id or by pattern."""
    if bool(ids) == bool(fingerprint):
        raise CommandError("Name the dead letters by their ids, or by --fingerprint, but not both.")
    operator = Operator(data, url)
    request = {"ids": ids or [], "fingerprint": fingerprint, "note": note, "by": by or operator.name}
    count, more = 0, True
    while more:
        reply = operator.post("/v1/dead-letters/resolve", request)
        count, more = count + reply["resolved"], reply["more"]
        for first in reply["already"]:
            say(first)
    typer.echo(f"Resolved {count:,} dead letter{'' if count == 1 else 's'}.")


@app.command()
def unknowns(
    service: ServiceOption = None,
    limit: Limit = 50,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """List the operations whose outcome is unknown, the oldest first."""
    items = listing.pages(operator := Operator(data, url), "/v1/unknowns", limit, service=service)
    if not items and not operator.get("/v1/unknowns", service=service)["measured"]:
        warn("Not measured: no side effect has been reported. To begin, name tools under side_effects in the policy.")
        if format is Format.TABLE:
            return
    listing.table(items, "id age_seconds name key? run_id? params?", format)


@app.command()
def settle(
    id: Annotated[str, typer.Argument(metavar="OPERATION")],
    receipt: Annotated[str | None, typer.Option(help="It happened, and this is the outside system's id.")] = None,
    not_done: Annotated[bool, typer.Option("--not-done", help="It did not happen, and may be tried again.")] = False,
    corrects: Annotated[str | None, typer.Option(help="The id of a wrong --not-done, as its refusal gave it.")] = None,
    attempts: Annotated[int | None, typer.Option(min=0, help="How many attempts you looked into.")] = None,
    note: Note = None,
    by: By = None,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """End an unknown outcome with what you found in the outside system."""
    if not_done == (receipt is not None):
        raise CommandError("Say what you found: either --receipt ID or --not-done.")
    if corrects and not_done:
        raise CommandError("Only a --receipt corrects a decision.")
    operator = Operator(data, url)
    found = {"receipt": receipt, "not_done": not_done, "attempts": attempts, "corrects": corrects}
    request = {"id": id, **found, "note": note, "by": by or operator.name}
    listing.table([operator.post("/v1/operations/settle", request)], "id state receipts decided_by", Format.TABLE)


@app.command()
def approvals(
    service: ServiceOption = None,
    limit: Limit = 50,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """List the operations that wait for approval, the oldest first."""
    items = listing.pages(Operator(data, url), "/v1/approvals", limit, service=service)
    listing.table(items, "id scope name params key? requested_at?", format)


@app.command()
def approve(
    id: Annotated[str, typer.Argument(metavar="APPROVAL")],
    deny: Annotated[bool, typer.Option("--deny", help="Refuse it instead.")] = False,
    valid_for: Annotated[str | None, typer.Option(help="Such as 30m.", show_default="as asked")] = None,
    note: Note = None,
    by: By = None,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """Grant an approval, for the parameters that were shown and no others."""
    try:
        seconds = None if valid_for is None else float(parse_seconds(valid_for))
    except ValueError as error:
        raise CommandError(f"--valid-for: {error}.") from None
    operator = Operator(data, url)
    request = {"id": id, "grant": not deny, "valid_for": seconds, "note": note, "by": by or operator.name}
    listing.table(
        [operator.post("/v1/approvals/decide", request)], "name key state decided_by expires_at", Format.TABLE
    )


@app.command()
def progress(
    run: str, format: FormatOption = Format.TABLE, data: DataOption = DEFAULT_DATA, url: UrlOption = None
) -> None:
    """Show how far a run got: its stages, its operations and their receipts."""
    found = Operator(data, url).get("/v1/progress", run_id=run)
    if format is Format.JSON:
        return listing.fields(found, format)
    rows = [stage | {"kind": "stage", "detail": stage["error"]} for stage in found["stages"]]
    rows += [each | {"kind": "operation", "detail": ", ".join(each["receipts"])} for each in found["operations"]]
    rows += [
        each | {"kind": "approval", "started_at": each["requested_at"], "detail": each["id"]}
        for each in found["approvals"]
    ]
    if not rows:
        raise CommandError(f"The ledger has no stage or operation of run {run!r}.")
    return listing.table(
        sorted(rows, key=lambda row: row["started_at"]), "started_at kind name key agent state detail", format
    )
