"""Whether a URL leads to a place for a ledger. These checks only read, so a refusal leaves nothing behind."""

from contextlib import closing

import psycopg

from killcord.storage.database import WrongDatabase
from killcord.storage.migrations import LEDGER_MARK, is_ledger
from killcord.storage.postgres.pool import SIZE, Connection, Pool

_ROUNDS = 6


def find_schema(pool: Pool) -> str:
    """The name of the schema that has the ledger, or will. Raises `WrongDatabase`."""
    with closing(pool.open()) as connection:
        _require_sessions(pool, connection)
        with pool.watched(connection):
            return _schema(connection)


def name_taken(what: str) -> WrongDatabase:
    return WrongDatabase(
        f"The ledger's tables cannot be made in this PostgreSQL schema: {what}, and is not killcord's. "
        "Give the ledger a database of its own, or run CREATE SCHEMA killcord and add "
        "?options=-csearch_path%3Dkillcord to --ledger."
    )


def _require_sessions(pool: Pool, first: Connection) -> None:
    """Behind a pooler in transaction mode, two clients share a server process or one client moves between several."""

    def process(connection: Connection) -> int:
        with pool.watched(connection):
            return int(connection.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])

    # A pooler makes up the process id that it greets a client with.
    if (own := process(first)) == first.info.backend_pid:
        return
    with closing(pool.open()) as second:
        try:
            # Uneven turns: taken in step with a pooler that goes round its connections, each would keep its own.
            shared = any((process(asker) == own) != (asker is first) for asker in (second, first, first) * _ROUNDS)
        except psycopg.errors.ConnectionTimeout:
            raise WrongDatabase(
                f"--ledger leads to a pooler that has no second connection to give. Allow each sidecar {SIZE + 1}."
            ) from None
    if shared:
        raise WrongDatabase(
            "--ledger leads to a pooler in transaction or statement mode, which cannot keep a sidecar's locks or "
            "pass on its kills. Use the database's direct address, or a pooler in session mode."
        )


def _schema(connection: Connection) -> str:
    ((current, found),) = connection.execute(
        "SELECT current_schema(), (SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
        "WHERE pg_class.oid = to_regclass('schemas'))"
    ).fetchall()
    if current is None:
        raise WrongDatabase(
            "PostgreSQL's search_path names no schema that exists and that this user may use. "
            "Make one with CREATE SCHEMA."
        )
    try:
        ours = found and is_ledger(connection.execute(LEDGER_MARK).fetchall())
    except (psycopg.ProgrammingError, psycopg.DataError) as error:
        if found == current and isinstance(error, psycopg.errors.InsufficientPrivilege):
            raise
        ours = False
    if found == current and not ours:
        raise name_taken('relation "schemas" already exists')
    if found != current and ours:
        # A new ledger would hide that one, and with it every kill and receipt.
        raise WrongDatabase(
            f"There is a ledger in the schema {found}, but PostgreSQL's search_path puts {current} first. To use it, "
            f"add ?options=-csearch_path%3D{found} to --ledger. For a new ledger, name {current} there instead."
        )
    return str(current)
