"""Commands for what needs a person: dead letters, unknown outcomes and approvals."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

import typer

from killcord.budgets.policy.quantities import parse_seconds
from killcord.sidecar.cli.operator import Operator
from killcord.sidecar.cli.options import DataOption, Format, FormatOption, ServiceOption, UrlOption
from killcord.sidecar.cli.output import show, show_rows, show_table
from killcord.sidecar.settings import DEFAULT_DATA
from killcord.sidecar.terminal import CommandError, say

app = typer.Typer()
dead_letters = typer.Typer(no_args_is_help=True, help="List, group, show and resolve dead letters.")
app.add_typer(dead_letters, name="dead-letters")

Limit = Annotated[int, typer.Option(min=1, help="The most rows to show.")]
Version = Annotated[str | None, typer.Option(help="Only of this version.")]
Reason = Annotated[str | None, typer.Option(help="Only with this reason.")]
Note = Annotated[str | None, typer.Option(help="What you found, for the record.")]
By = Annotated[str | None, typer.Option(help="Who decided.", show_default="your user name")]
_PAGE = 500


def _list(operator: Operator, path: str, limit: int, **filters: object) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    page: dict[str, Any] = {"next": None}
    while len(items) < limit:
        page = operator.get(path, limit=min(limit - len(items), _PAGE), after=page["next"], **filters)
        items += page["items"]
        if page["next"] is None:
            return items
    typer.echo(f"Showing {len(items):,} of {page['total']:,}. Raise --limit for more.", err=True)
    return items


def _table(items: Sequence[Mapping[str, Any]], columns: str, format: Format) -> None:
    """People get these columns, as `show_table` picks them, and scripts every field."""
    names = list(items[0]) if items and format is Format.JSON else columns.replace("?", "").split()
    rows = [{name: _cell(name, item[name], format) for name in names} for item in items]
    if format is not Format.TABLE:
        show_rows(names, rows, format)
    elif rows:
        show_table(columns, rows)
    else:
        say("There are none.")


def _cell(name: str, value: Any, format: Format) -> Any:
    if format is Format.JSON or value is None:
        return value
    if name == "at" or name.endswith("_at"):
        return datetime.fromtimestamp(int(value), UTC)
    if name == "age_seconds":
        return int(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _fields(item: Mapping[str, Any], format: Format) -> None:
    if format is Format.TABLE:
        shown = [(name, _cell(name, value, format)) for name, value in item.items()]
        show(("field", "value"), [row for row in shown if row[1] not in (None, "[]")])
    else:
        _table([item], " ".join(item), format)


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
    items = _list(Operator(data, url), "/v1/dead-letters", limit, resolved=resolved, **filters)
    _table(items, f"id reason agent? version? at? {'resolved_by? note?' if resolved else 'error?'}", format)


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
    items = _list(Operator(data, url), "/v1/dead-letters/patterns", limit, **filters)
    for item in items:
        item |= {name: item["example"][name] for name in ("service", "agent", "stage", "reason")}
        if format is Format.TABLE:
            item["versions"] = ", ".join(f"{name} ({count:,})" for name, count in item["versions"].items() if name)
    _table(items, "fingerprint count reason agent? versions? pattern?", format)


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
    _fields(letter | {"confirmed": run["confirmed"], "uncertain": run["uncertain"]}, format)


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
    items = _list(Operator(data, url), "/v1/unknowns", limit, service=service)
    _table(items, "id age_seconds name key? run_id? params?", format)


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
    _table([operator.post("/v1/operations/settle", request)], "id state receipts decided_by", Format.TABLE)


@app.command()
def approvals(
    service: ServiceOption = None,
    limit: Limit = 50,
    format: FormatOption = Format.TABLE,
    data: DataOption = DEFAULT_DATA,
    url: UrlOption = None,
) -> None:
    """List the operations that wait for approval, the oldest first."""
    items = _list(Operator(data, url), "/v1/approvals", limit, service=service)
    _table(items, "id scope name params key? requested_at?", format)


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
    _table([operator.post("/v1/approvals/decide", request)], "name key state decided_by expires_at", Format.TABLE)


@app.command()
def progress(
    run: str, format: FormatOption = Format.TABLE, data: DataOption = DEFAULT_DATA, url: UrlOption = None
) -> None:
    """Show how far a run got: its stages, its operations and their receipts."""
    found = Operator(data, url).get("/v1/progress", run_id=run)
    if format is Format.JSON:
        return _fields(found, format)
    rows = [stage | {"kind": "stage", "detail": stage["error"]} for stage in found["stages"]]
    rows += [each | {"kind": "operation", "detail": ", ".join(each["receipts"])} for each in found["operations"]]
    rows += [
        each | {"kind": "approval", "started_at": each["requested_at"], "detail": each["id"]}
        for each in found["approvals"]
    ]
    if not rows:
        raise CommandError(f"The ledger has no stage or operation of run {run!r}.")
    return _table(
        sorted(rows, key=lambda row: row["started_at"]), "started_at kind name key agent state detail", format
    )
