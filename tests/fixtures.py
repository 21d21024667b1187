from contextlib import ExitStack, closing, contextmanager

import pytest

from killcord.storage.migrations import migrate
from killcord.storage.postgres.database import Postgres
from killcord.storage.schema import SCHEMA
from killcord.storage.sqlite.database import Sqlite
from tests.ledger import Bench
from tests.postgres import PostgresServer
from tests.sidecar.commands.stores import recording
from tests.support import FakeClock


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


def empty(db):
    """Leave a ledger's tables as its migrations made them."""
    names = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    if isinstance(db, Sqlite):
        names = "SELECT name FROM sqlite_master WHERE type = 'table'"

    def delete(tx):
        for name in {name for (name,) in tx.rows(names)} - {"schemas"}:
            tx.execute("UPDATE archive_edge SET forgotten_ns = 0" if name == "archive_edge" else f"DELETE FROM {name}")

    db.transact(delete)


@contextmanager
def ledger(request, folder, clock):
    shared = request.param == "postgres" and not {"bench", "desk"}.isdisjoint(request.fixturenames)
    with ExitStack() as stack:
        if request.param == "sqlite":
            database = Sqlite(folder / "ledger.db", clock)
        else:
            server = request.getfixturevalue("postgres")
            database = Postgres(stack.enter_context(server.used_ledger()) if shared else server.new_ledger(), clock)
        migrate(stack.enter_context(closing(database)), SCHEMA)
        yield database
        if shared:
            empty(database)


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path, clock):
    """An empty ledger with storage's own tables, on a clock that the test moves."""
    with ledger(request, tmp_path, clock) as database:
        yield database


@pytest.fixture
def bench(db):
    return Bench(db)


@pytest.fixture
def settings():
    """More fields of `whole_sidecar`'s settings."""
    return {}


@pytest.fixture(params=["sqlite", "postgres"])
def whole_sidecar(request, tmp_path, clock, settings):
    """Every part of a sidecar but its server and its threads, on a clock that the test moves."""
    ledger = request.getfixturevalue("postgres").new_ledger() if request.param == "postgres" else None
    with recording(tmp_path / "data", clock, ledger=ledger, **settings) as recorder:
        yield recorder
