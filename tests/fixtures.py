from contextlib import ExitStack, closing, contextmanager

import pytest

from killcord.storage.migrations import migrate
from killcord.storage.postgres.database import Postgres
from killcord.storage.schema import SCHEMA
from killcord.storage.sqlite import Sqlite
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


@contextmanager
def ledger(request, folder, clock):
    with ExitStack() as stack:
        if request.param == "sqlite":
            database = Sqlite(folder / "ledger.db", clock)
        else:
            server = request.getfixturevalue("postgres")
            shared = not {"bench", "desk"}.isdisjoint(request.fixturenames)
            database = Postgres(stack.enter_context(server.used_ledger()) if shared else server.new_ledger(), clock)
        migrate(stack.enter_context(closing(database)), SCHEMA)
        yield database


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
