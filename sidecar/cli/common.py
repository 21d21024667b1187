"""What the commands that report on history share: their options, opening it, and words for people."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from killcord.budgets.policy.quantities import parse_seconds
from killcord.sidecar.cli.options import Format
from killcord.sidecar.cli.output import show
from killcord.sidecar.terminal import CommandError, warn

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

EPOCH = datetime.fromtimestamp(0, UTC)
_LATEST = datetime(2200, 1, 1, tzinfo=UTC)
_GAP = 3

# A string, since a path would lose the second slash of a URL.
HistoryOption = Annotated[
    str,
    typer.Option(
        "--data", envvar="KILLCORD_DATA", help="A data folder, or a history's s3:// URL.", show_default="~/.killcord"
    ),
]
SinceOption = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only runs that started since, such as 7d or 2027-01-31.", show_default=False),
]
ServiceOption = Annotated[str | None, typer.Option(help="Only of this service.")]


@contextmanager
def open_history(data: str) -> Iterator[DuckDBPyConnection]:
    import duckdb

    from killcord.exporters.history.reader import connect

    if "://" not in data and not os.path.isdir(os.path.expanduser(data)):
        warn(f"There is no data folder at {data}. Name yours with --data.")
    try:
        with connect(data) as connection:
            yield connection.execute("SET enable_progress_bar = false")
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except duckdb.Error as error:
        raise CommandError(
            f"History cannot be read: {error}\nIf a file is damaged, `killcord sql --repair` sets it aside."
        ) from error


def moment(text: str | None, option: str, default: datetime = EPOCH) -> datetime:
    """A duration before now, or an ISO 8601 time, which is UTC unless it says otherwise."""
    if text is None:
        return default
    try:
        # A bare number could be seconds, days or a year.
        if text.strip()[-1:].isalpha() and "-" not in text:
            found = datetime.now(UTC) - timedelta(seconds=float(parse_seconds(text)))
        else:
            found = datetime.fromisoformat(text.strip())
    except ValueError:
        raise CommandError(f"{option} is {text!r}. Write it like 90m, 7d, 2027-01-31 or 2027-01-31T09:00Z.") from None
    return min(max(found if found.tzinfo else found.replace(tzinfo=UTC), EPOCH), _LATEST)


def nanoseconds(when: datetime) -> int:
    return (when - EPOCH) // timedelta(microseconds=1) * 1000


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dollars(amount: float | Decimal) -> str:
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"


def show_record(record: Mapping[str, Any]) -> None:
    """As JSON, which is an array of objects for every command."""
    show(list(record), [list(record.values())], Format.JSON)


def show_rows(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], format: Format) -> None:
    show(columns, ([row[name] for name in columns] for row in rows), format)


def show_table(columns: str, rows: Iterable[Mapping[str, Any]]) -> None:
    """For people. A column whose name ends in `?` is left out if it is empty, or if the terminal is too narrow."""
    rows = list(rows)
    table = {name: _column(name.rstrip("?"), rows) for name in columns.split()}
    table = {name: cells for name, cells in table.items() if name[-1] != "?" or any(map(str.strip, cells[1:]))}
    widths = {name: max(map(len, cells)) + _GAP for name, cells in table.items()}
    for name in reversed(list(table)):
        if name[-1] == "?" and sys.stdout.isatty() and sum(widths.values()) - _GAP > shutil.get_terminal_size().columns:
            del table[name], widths[name]
    header, *body = zip(*table.values(), strict=True)
    show(header, body)


def _column(name: str, rows: list[Mapping[str, Any]]) -> list[str]:
    """Its heading and its cells. Numbers are lined up."""
    cells = [name, *(_for_people(name, row[name]) for row in rows)]
    if not any(isinstance(row[name], int | float | Decimal) for row in rows):
        return cells
    width = max(map(len, cells))
    return [cell.rjust(width) for cell in cells]


def _for_people(name: str, value: Any) -> str:
    match value:
        case None:
            return ""
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
        case float() | Decimal():
            return format(value, ",.4f" if "usd" in name else ",.1f" if "seconds" in name else ",.12g")
        case int():
            return f"{value:,}"
        case list():
            return " ".join(map(str, value))
    return str(value).replace("\n", "\\n")
