"""While the ledger cannot be written, health, metrics, agents and commands all say why. Then all recover."""

import asyncio
import math
import resource
import sys
import threading
from contextlib import closing, contextmanager

import httpx
import pytest
import requests

import killcord
from killcord._client.client import Ask, Client
from killcord.protocol.budget_api import Decision, OpenRun
from killcord.sidecar.app import create_app
from killcord.sidecar.assembly import Assembly
from killcord.sidecar.settings import Settings
from killcord.storage import database
from killcord.storage.database import Unavailable
from killcord.storage.migrations import migrate
from killcord.storage.postgres.database import Postgres
from killcord.storage.schema import SCHEMA
from killcord.testing import Sidecar
from tests import command
from tests.exporters.receiver import Receiver
from tests.exporters.scraping import Exporter
from tests.faults.test_faults import linux_only
from tests.fleet.fleet import start_fleet
from tests.fleet.test_fleet import open_run, scraped
from tests.otlp import chat, request
from tests.postgres import PASSWORD, PostgresServer, execute
from tests.support import eventually

pytestmark = pytest.mark.slow

OPEN = Ask("/v1/runs", OpenRun(id="r", name="job"), Decision)


def health(sidecar):
    return requests.get(f"{sidecar.url}/healthz", timeout=30)


def assert_all_say(cause, sidecar, live_run):
    eventually(lambda: cause in health(sidecar).text)
    assert (health(sidecar).status_code, scraped(sidecar, "killcord_ledger_up")) == (503, 0)
    errors = []
    with closing(Client(sidecar.url, patience=0)) as client:
        for ask in (OPEN, Ask("/v1/traces", request(chat()))):
            with pytest.raises(killcord.SidecarUnavailable) as refusal:
                client.send(ask)
            errors.append(str(refusal.value))
    for arguments in (["kill", live_run], ["run", "--", sys.executable, "-c", ""]):
        env = {"KILLCORD_PATIENCE": "0.1", "KILLCORD_URL": sidecar.url, "KILLCORD_DATA": str(sidecar.data)}
        errors.append(command.killcord(*arguments, env=env).stderr)
    assert all(cause in error and "killcord serve" not in error for error in errors), errors


def assert_recovers(sidecar):
    eventually(lambda: health(sidecar).ok)
    assert scraped(sidecar, "killcord_ledger_up") == 1
    for _ in range(20):
        open_run(sidecar)


@contextmanager
def read_only(server, url):
    """As a managed host does it: a session that begins meanwhile stays read-only for as long as it lasts."""
    name = url.rpartition("/")[2]
    execute(server.url, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    execute(server.url, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'")
    yield
    execute(server.url, f"ALTER DATABASE {name} RESET default_transaction_read_only")


@linux_only
def test_a_full_disk(tmp_path):
    with Sidecar(tmp_path / "data") as sidecar:
        run = open_run(sidecar)
        assert health(sidecar).ok
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        assert_all_say("disk may be full", sidecar, run)
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert_recovers(sidecar)


def test_a_read_only_postgres(postgres, tmp_path):
    with start_fleet(tmp_path, url := postgres.new_database(), 2) as fleet:
        run = open_run(fleet[0])
        with read_only(postgres, url):
            assert_all_say("it is read-only", fleet[0], run)
            eventually(lambda: "it is read-only" in health(fleet[1]).text)
            assert scraped(fleet[1], "killcord_ledger_up") == 0
        for sidecar in fleet:
            assert_recovers(sidecar)
        eventually(lambda: sum(scraped(sidecar, "killcord_ledger_leader") for sidecar in fleet) == 1)


def test_a_pooler_is_left_no_read_only_session_to_hand_back(postgres):
    with postgres.pooler(postgres.new_database(), pool_mode="session") as url, closing(Postgres(url)) as db:
        migrate(db, SCHEMA)
        with read_only(postgres, url):
            eventually(lambda: "read-only" in str(db.trouble()))
        eventually(lambda: not db.trouble() and db.leads())


def test_after_a_failover_writes_the_lead_and_notices_move_to_the_new_primary():
    with PostgresServer() as old:
        with closing(Postgres(old.url)) as db:
            migrate(db, SCHEMA)
        with PostgresServer(standby_of=old) as new:
            with pytest.raises(Unavailable, match="it is a standby"):
                Postgres(new.url)
            with closing(Postgres(old.url.replace("/postgres", f",127.0.0.1:{new.port}/postgres"))) as db:
                db.listen("kills", (heard := []).append)
                assert db.trouble() is None
                execute(old.url, "ALTER SYSTEM SET default_transaction_read_only = on")
                execute(old.url, "SELECT pg_reload_conf()")
                eventually(lambda: db.trouble() and not db.leads())
                new.promote()
                eventually(lambda: not db.trouble() and db.leads())
                with closing(Postgres(new.url)) as other:
                    other.transact(lambda tx: tx.notify("kills", "run-1"))
                    assert not other.leads()
                eventually(lambda: "run-1" in heard)


def test_polling_costs_one_write_and_leaves_nothing(db, monkeypatch):
    monkeypatch.setattr(database, "HEALTH_SECONDS", math.inf)
    writes, transact = [], db.transact
    monkeypatch.setattr(db, "transact", lambda work: writes.append(transact(work)))
    assert [db.trouble() for _ in range(50)] == [None] * 50 and len(writes) == 1
    assert db.read(lambda tx: tx.rows("SELECT name FROM schemas")) == [("storage",)]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_room_for_the_probe_alone_is_not_health(db, monkeypatch):
    monkeypatch.setattr(database, "HEALTH_SECONDS", math.inf)
    db.transact(lambda tx: tx.rows("PRAGMA max_page_count = 1"))
    assert db.trouble() is None
    with pytest.raises(Unavailable):
        db.transact(lambda tx: tx.execute("INSERT INTO outbox VALUES (1, '', 0, zeroblob(99999))"))
    assert "disk is full" in db.trouble()


def ask(sidecar, *route, **options):
    transport = httpx.ASGITransport(create_app(sidecar), raise_app_exceptions=False)
    return asyncio.run(httpx.AsyncClient(transport=transport, base_url="http://localhost").request(*route, **options))


def test_health_names_no_host_user_or_database(postgres, tmp_path):
    name = (url := postgres.new_database()).rpartition("/")[2]
    with closing(Assembly(Settings(tmp_path, ledger=url))) as sidecar:
        execute(postgres.url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        execute(postgres.url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")
        eventually(lambda: name in str(sidecar.db.trouble()))
        said = ask(sidecar, "GET", "/healthz").text
        execute(postgres.url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        eventually(lambda: not sidecar.db.trouble())
    assert "not currently accepting connections" in said
    assert not any(private in said for private in (name, "127.0.0.1", str(postgres.port), PASSWORD))


def test_an_unexpected_error_is_still_a_sidecars_answer(tmp_path):
    with closing(Assembly(Settings(tmp_path))) as sidecar, Receiver() as relay:
        sidecar.db.transact(lambda tx: tx.execute("DROP TABLE runs"))
        replies = ask(sidecar, "POST", "/v1/runs", json={"id": "r", "name": "job"}), ask(sidecar, "GET", "/v1/runs/r")
        for reply in replies:
            relay.answer = lambda _, reply=reply: (reply.status_code, {}, reply.content)
            with pytest.raises(killcord.SidecarUnavailable, match=r"is running.*log has the cause\.$"):
                Client(relay.url).send(OPEN)


def test_a_proxys_503_is_not_taken_for_a_sidecars():
    with Receiver() as proxy, pytest.raises(killcord.SidecarUnavailable, match=r"answered 503.*killcord serve"):
        proxy.answer = lambda _: (503, {}, b"<h1>No upstream</h1>")
        Client(proxy.url, patience=0).send(Ask("/v1/traces", b""))


def test_a_last_try_that_times_out_does_not_hide_the_cause():
    done, problem = threading.Event(), b'{"error": "unavailable", "message": "The disk is full."}'
    with Receiver() as slow, pytest.raises(killcord.SidecarUnavailable, match="The disk is full"):
        slow.answer = lambda _: (503, {}, problem) if len(slow.seen) == 1 else done.wait() and None
        try:
            Client(slow.url, patience=1).send(Ask("/v1/runs", OPEN.body, timeout=1))
        finally:
            done.set()


def test_a_ledger_whose_tables_are_gone_is_down_and_fails_no_scrape(db):
    exporter = Exporter(db)
    db.transact(lambda tx: [tx.execute(f"DROP TABLE {table}") for table in ("schemas", "counters")])
    assert [sample.value for sample in exporter.scrape().of("killcord_ledger_up")] == [0]
    assert "schemas" in db.trouble()
