"""Brings each part's tables up to date, and refuses a ledger that a newer killcord wrote."""

from dataclasses import dataclass

from killcord.storage.database import Database, Lock, Row, Tx, Unavailable, WrongDatabase

LEDGER_MARK = "SELECT * FROM schemas WHERE name = 'storage'"
_WAITS = 15


class NewerFormat(Exception):
    """The data was written by a later release."""


@dataclass(frozen=True)
class Schema:
    """One part's tables. Each step is statements separated by `;`. A released step never changes: add another."""

    name: str
    steps: tuple[str, ...]


def is_ledger(mark: list[Row]) -> bool:
    """Whether these rows, from `LEDGER_MARK`, are ours and not those of another program's table of that name."""
    return [tuple(map(type, row)) for row in mark] == [(str, int)]


def migrate(db: Database, *schemas: Schema) -> None:
    def upgrade(tx: Tx) -> None:
        tx.lock(Lock.SCHEMA)
        tx.execute("CREATE TABLE IF NOT EXISTS schemas (name TEXT PRIMARY KEY, version BIGINT NOT NULL)")
        versions: dict[str, int] = dict(tx.rows("SELECT name, version FROM schemas"))
        for schema in schemas:
            version = versions.get(schema.name, 0)
            if version > len(schema.steps):
                raise NewerFormat(
                    f"The ledger's {schema.name} tables are at version {version}, and this killcord knows only "
                    f"version {len(schema.steps)}. Upgrade killcord."
                )
            for step in schema.steps[version:]:
                for statement in filter(str.strip, step.format(**db.column_types).split(";")):
                    tx.execute(statement)
            tx.execute(
                "INSERT INTO schemas VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET version = excluded.version",
                (schema.name, len(schema.steps)),
            )

    # Sidecars that start together wait for the one that migrates, which may take longer than one wait for a lock.
    for _ in range(_WAITS):
        try:
            return db.transact(upgrade)
        except WrongDatabase:
            raise
        except Unavailable:
            continue
    return db.transact(upgrade)
