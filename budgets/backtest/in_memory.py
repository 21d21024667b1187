"""An empty ledger in memory, for asking the rules what they would do."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from killcord.budgets import schema
from killcord.storage import schema as storage_schema
from killcord.storage.cleanup import archive
from killcord.storage.database import Database
from killcord.storage.migrations import migrate
from killcord.storage.sqlite import Sqlite


@contextmanager
def in_memory_database() -> Iterator[Database]:
    """Use only `transact`: any other connection would get its own empty in-memory database."""
    with closing(Sqlite(Path(":memory:"))) as db:
        migrate(db, storage_schema.SCHEMA, archive.SCHEMA, schema.SCHEMA)
        yield db
