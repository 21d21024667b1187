"""Background work on the rows that are due, a slice at a time. A row that fails never holds up the others."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from killcord.storage.database import MINUTE, Database, Tx, Unavailable

SLICE = 100
RETRY_AFTER = MINUTE


class BadRows(Exception):
    """The work failed on some rows, which are set aside. It was done on all the others."""


def sweep(
    db: Database,
    table: str,
    column: str,
    work: Callable[[Tx, list[Any]], object],
    until: int | None = None,
    most: int = SLICE,
) -> bool:
    """Call `work` with the ids of rows whose `column` has come, or is at most `until`. Returns whether any had.

    The ids are read with no lock, so `work` must check that each is still due, and leave it not due.
    """
    until = db.clock() if until is None else until
    due = f"SELECT id FROM {table} WHERE {column} <= ? ORDER BY {column} LIMIT {most}"
    ids = [row_id for (row_id,) in db.read(lambda tx: tx.rows(due, (until,)))]

    def put_off(row_id: Any, tx: Tx) -> None:
        sql = f"UPDATE {table} SET {column} = ? WHERE id = ? AND {column} <= ?"
        tx.execute(sql, (tx.now + RETRY_AFTER, row_id, until))

    isolating(db, table, ids, work, put_off)
    return bool(ids)


def when_due(db: Database, steps: Mapping[tuple[str, str], Callable[[], bool]]) -> list[Callable[[], bool]]:
    """These steps, given by table and column, after one that finds which have nothing due. So a quiet round is a query.

    Once a step has run, the rest look for themselves, as it may have made something due.
    """
    query = "SELECT " + ", ".join(f"(SELECT MIN({column}) FROM {table} WHERE {column} <= ?)" for table, column in steps)
    quiet: set[tuple[str, str]] = set()

    def look() -> bool:
        quiet.clear()
        (earliest,) = db.read(lambda tx: tx.rows(query, [tx.now] * len(steps)))
        quiet.update(place for place, due in zip(steps, earliest, strict=True) if due is None)
        return False

    def unless_quiet(place: tuple[str, str]) -> bool:
        if place in quiet:
            quiet.remove(place)
            return False
        quiet.clear()
        return steps[place]()

    return [look, *(partial(unless_quiet, place) for place in steps)]


def isolating(
    db: Database,
    table: str,
    ids: list[Any],
    work: Callable[[Tx, list[Any]], object],
    set_aside: Callable[[Any, Tx], None],
) -> None:
    """Do `work` on all these rows at once. If that fails, do it on each alone, and set aside those that still fail."""

    def attempt(some: list[Any]) -> Exception | None:
        try:
            db.transact(lambda tx: work(tx, some))
        except Unavailable:
            raise
        except Exception as error:
            return error
        return None

    if ids and attempt(ids) and (failures := [(row_id, error) for row_id in ids if (error := attempt([row_id]))]):
        for row_id, _ in failures:
            db.transact(partial(set_aside, row_id))
        row_id, error = failures[0]
        raise BadRows(f"{len(failures)} of the ledger's {table}, such as {row_id!r}: {error!r}") from error
