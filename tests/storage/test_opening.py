"""A place that cannot hold the ledger is refused with the reason, and left as it was."""

import sqlite3
from contextlib import ExitStack, closing
from dataclasses import replace

import psycopg
import pytest

from killcord.sidecar.assembly import SCHEMAS
from killcord.storage.database import Unavailable, WrongDatabase
from killcord.storage.migrations import migrate
from killcord.storage.postgres.database import Postgres
from killcord.storage.sqlite.database import Sqlite
from tests import command
from tests.postgres import PASSWORD, execute
from tests.support import eventually

RELATIONS = "SELECT relname FROM pg_class WHERE relnamespace = current_schema()::regnamespace ORDER BY 1"
SESSION = """
    SELECT pg_backend_pid(),
        array(SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'),
        array(SELECT pg_listening_channels()), array(SELECT name FROM pg_prepared_statements),
        array(SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
"""


def refusal(data, *arguments):
    refused = command.killcord("serve", "--data", data, "--port", 0, "--grpc-port", 0, *arguments)
    assert refused.returncode == 1 and "Traceback" not in refused.stderr and PASSWORD not in refused.stderr
    return refused.stderr


def open_ledger(url, schemas=SCHEMAS):
    with closing(Postgres(url)) as db:
        migrate(db, *schemas)
        assert db.trouble() is None


def sessions(url, count):
    """The state of that many of a pooler's server connections."""
    with ExitStack() as held:
        return sorted(held.enter_context(psycopg.connect(url)).execute(SESSION).fetchone() for _ in range(count))


@pytest.mark.parametrize(("size", "round_robin"), [(1, 0), (4, 0), (2, 1), (5, 1)])
def test_a_pooler_in_transaction_mode_is_refused_and_its_connections_are_untouched(postgres, size, round_robin):
    settings = {"pool_mode": "transaction", "default_pool_size": size, "server_round_robin": round_robin}
    with postgres.pooler(postgres.new_database(), **settings) as url:
        before = sessions(url, size)
        with pytest.raises(WrongDatabase, match=r"transaction or statement mode.*direct address"):
            Postgres(url)
        assert sessions(url, size) == before and execute(url, RELATIONS) == []


@pytest.mark.slow
def test_the_command_explains_a_pooler(postgres, tmp_path):
    with postgres.pooler(postgres.url, pool_mode="statement") as url:
        assert "a pooler in session mode" in refusal(tmp_path, "--ledger", url)


def test_a_pooler_in_session_mode_gives_one_leader_and_passes_notices_on(postgres):
    with (
        postgres.pooler(postgres.new_database(), pool_mode="session") as url,
        closing(Postgres(url)) as first,
        closing(Postgres(url)) as second,
    ):
        migrate(first, *SCHEMAS)
        second.listen("kills", (heard := []).append)
        first.transact(lambda tx: tx.notify("kills", "run-1"))
        assert eventually(lambda: heard) == ["run-1"]
        assert [second.trouble() for _ in range(2)] == [None, None]
        assert eventually(first.leads) and not second.leads()


@pytest.mark.slow
def test_a_pooler_with_one_session_says_how_many_are_needed(postgres):
    with (
        postgres.pooler(postgres.url, pool_mode="session", default_pool_size=1) as url,
        pytest.raises(WrongDatabase, match="Allow each sidecar 13"),
    ):
        Postgres(url)


FOREIGN = {
    "events": "CREATE TABLE events (id INT)",
    "series": "CREATE TABLE series (id INT)",
    "runs": "CREATE VIEW runs AS SELECT 1",
    "accounts": "CREATE TYPE accounts AS ENUM ('free')",
    "runs_due": "CREATE TABLE jobs (due INT); CREATE INDEX runs_due ON jobs (due)",
    "schemas": "CREATE TABLE schemas (id INT)",
    "schemas-alike": "CREATE TABLE schemas (name TEXT PRIMARY KEY, version INT); INSERT INTO schemas VALUES ('a', 1)",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_name_that_is_taken_is_refused_and_the_advice_works(postgres, name):
    execute(url := postgres.new_ledger(), FOREIGN[name])
    before = execute(url, RELATIONS)
    with pytest.raises(WrongDatabase, match=f'"{name.partition("-")[0]}" already exists.*CREATE SCHEMA'):
        open_ledger(url)
    assert execute(url, RELATIONS) == before
    open_ledger(f"{postgres.new_ledger()},{url.rpartition('%3D')[2]}")
    assert execute(url, RELATIONS) == before


def test_the_command_explains_a_taken_name(postgres, tmp_path):
    execute(url := postgres.new_ledger(), FOREIGN["events"])
    assert '"events" already exists' in refusal(tmp_path, "--ledger", url)


def test_a_ledger_of_the_first_release_opens_beside_other_tables(postgres):
    execute(url := postgres.new_ledger(), "CREATE TABLE customers (id INT)")
    open_ledger(url, [replace(schema, steps=schema.steps[:1]) for schema in SCHEMAS])
    execute(url, "INSERT INTO applied VALUES ('kept', 0)")
    open_ledger(url)
    assert execute(url, "SELECT id FROM applied") == [("kept",)]


def test_a_ledger_further_down_the_search_path_is_not_hidden_by_a_new_one(postgres):
    open_ledger(url := postgres.new_ledger())
    with pytest.raises(WrongDatabase, match=f"a ledger in the schema {(schema := url.rpartition('%3D')[2])},"):
        Postgres(f"{postgres.new_ledger()},{schema}")


def test_a_schema_that_does_not_exist_is_refused(postgres):
    with pytest.raises(WrongDatabase, match="names no schema that exists"):
        Postgres(postgres.new_ledger() + "_typo")


@pytest.mark.parametrize("table", ["notes (id)", "events (id)", "schemas (id)", "schemas (name, version)"])
def test_another_programs_sqlite_file_is_refused_untouched(tmp_path, table):
    with closing(sqlite3.connect(path := tmp_path / "ledger.db")) as theirs:
        theirs.execute(f"CREATE TABLE {table}")
    before = path.read_bytes()
    with pytest.raises(WrongDatabase, match="another program's database"):
        Sqlite(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.fixture
def ledger_file(tmp_path):
    with closing(Sqlite(path := tmp_path / "ledger.db")) as db:
        migrate(db, *SCHEMAS)
    return path


@pytest.mark.parametrize("damage", [lambda whole: b"a note" * 99, lambda whole: whole[:8192]], ids=["text", "cut"])
def test_a_damaged_file_is_refused_untouched(ledger_file, damage):
    ledger_file.write_bytes(content := damage(ledger_file.read_bytes()))
    assert "ledger.db is damaged" in refusal(ledger_file.parent)
    assert ledger_file.read_bytes() == content


def test_damage_that_is_met_later_is_named_and_shows_in_health(ledger_file):
    with closing(sqlite3.connect(ledger_file)) as raw:
        ((start,),) = raw.execute(
            "SELECT (rootpage - 1) * page_size FROM sqlite_master, pragma_page_size WHERE name = 'runs'"
        )
    with ledger_file.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 100)
    with closing(Sqlite(ledger_file)) as db:
        with pytest.raises(Unavailable, match=r"cannot be read.*is damaged"):
            db.read(lambda tx: tx.rows("SELECT * FROM runs"))
        assert "is damaged" in db.trouble()
