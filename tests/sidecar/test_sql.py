import os
import pty

import duckdb
import pytest

from tests import command, otlp
from tests.exporters.history.harness import History, call, on
from tests.sidecar.commands.stores import killcord

pytestmark = on("sqlite")


@pytest.fixture
def data(db, tmp_path):
    history = History(db, tmp_path / "data")
    history.store(otlp.request(otlp.span({"n": 1}, name="=cmd()")), call("c", agent="triage", nano_usd=250_000_000))
    return history.data


def test_a_query_prints_json_or_csv(data):
    query = "SELECT name, attributes, usd FROM spans, calls"
    assert killcord("sql", "--data", data, "--format", "json", query).json == [
        {"name": "=cmd()", "attributes": {"n": 1}, "usd": 0.25}
    ]
    piped = command.killcord(
        "sql", "--format", "csv", input=f"CREATE TABLE t AS {query}; FROM t;", env={"KILLCORD_DATA": data}
    )
    assert piped.stdout.splitlines() == ["name,attributes,usd", '\'=cmd(),"{""n"":1}",0.25']


def test_a_mistaken_query_is_a_message_and_a_missing_folder_is_empty(data, tmp_path):
    mistaken = killcord("sql", "--data", data, "SELECT agnet FROM calls")
    assert (mistaken.status, mistaken.out) == (1, "")
    assert '"agent"' in mistaken.err and "Traceback" not in mistaken.err and "--repair" not in mistaken.err
    empty = killcord("sql", "--data", tmp_path / "typo", "--format", "json", "FROM runs")
    assert (empty.status, empty.out) == (0, "[]\n")
    assert "no data folder" in empty.err


def test_the_views_can_be_printed_for_a_folder_that_has_moved(data):
    moved = data.rename(data.with_name("moved"))
    connection = duckdb.connect().execute(killcord("sql", "--data", moved, "--views").out)
    assert connection.sql("SELECT agent FROM calls").fetchall() == [("triage",)]


def test_with_no_query_a_terminal_gets_a_shell_that_outlives_mistakes(data):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b".views\nnonsense;\n.format csv\nSELECT 'a;\nb' AS text, agent\nFROM calls; -- done\n.quit\n")
    session = command.killcord("sql", "--data", data, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert session.returncode == 0
    assert "cost_by_agent" in session.stdout and '"a;\nb",triage' in session.stdout
    assert "nonsense" in session.stderr
