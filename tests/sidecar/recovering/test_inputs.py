import enum
import io
import json
import logging
from contextlib import suppress
from datetime import date
from functools import reduce

import pytest
from pydantic import BaseModel, SecretStr

import killcord
from killcord._integrations import blocks
from killcord.durable import verify
from killcord.protocol.job_input import MAX_INPUT
from killcord.testing import Sidecar
from tests.sidecar.commands.stores import killcord as command, query
from tests.support import eventually

ORDER = {"id": 17, "note": "The key is under the mat,\0 says ann@example.com", "issue_key": "A-1", "max_tokens": 5}
ORDER |= {"page_token": "abc", "NextToken": "abc"}


class Login(BaseModel):
    user: str
    pin: SecretStr


class Size(enum.StrEnum):
    BIG = "big"


class Order(BaseModel):
    day: date
    size: Size


def crash():
    raise ValueError("no")


@pytest.fixture
def letter(operator, key):
    """The dead letter of a job with this input."""

    def of(given, job=crash, **limits):
        with suppress(Exception), killcord.run(key, id=key, input=given, **limits):
            job()
        (found,) = operator.get("/v1/progress", run_id=key)["dead_letters"]
        return found

    return of


@pytest.mark.parametrize(
    ("kind", "job", "limits"),
    [
        ("failure", crash, {}),
        ("stage", lambda: killcord.stage()(lambda page: crash())(3), {}),
        ("verification", lambda: verify(lambda: False), {}),
        ("kill", crash, {"seconds": 0}),
    ],
)
def test_every_kind_of_dead_letter_has_the_jobs_input(letter, kind, job, limits):
    found = letter(ORDER, job, **limits)
    assert (found["kind"], found["job_input"], found["job_input_fault"]) == (kind, ORDER, None)
    assert found["input"] == ({"page": 3} if kind == "stage" else None)


def test_the_command_and_sql_show_it(letter, sidecar, key):
    found = letter({"order": "A-17"})
    assert '{"order": "A-17"}' in command("dead-letters", "show", found["id"]).out
    sql = f"SELECT job_input ->> 'order' FROM dead_letters WHERE run_id = '{key}'"
    assert eventually(lambda: query(sidecar.data, sql)) == [("A-17",)]


@pytest.mark.parametrize(
    "given",
    [
        {"headers": {"X-Api-Key": "hunter2"}},
        {"url": "https://files.test/a?sig=hunter2"},
        ["curl", "--password", "hunter2"],
        {"note": "use sk-hunter2hunter2"},
        {"note": "use own-hunter2-value"},
        Login(user="ann", pin="hunter2"),
        {"page_token": "EAA" + "hunter2" * 20},
        {"homepage_token": "hunter2"},
    ],
    ids=range(8),
)
def test_a_secret_is_not_recorded_and_the_input_is_not_re_driven(letter, given, app, key, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "own-hunter2-value")
    found = letter(given)
    assert found["job_input"] and "hunter2" not in json.dumps(found)
    app.job = lambda given: pytest.fail("called")
    for form in ("exact", "json"):
        done = command("redrive", "app:job", "--run", key, "--input", form)
        assert (done.status, done.err, "Its input held a secret" in done.out) == (1, "1 refused.\n", True)


def test_the_sidecar_removes_what_another_client_sends(operator, key):
    operator.post("/v1/runs", {"id": key, "name": "job", "input": '{"password": "hunter2", "n": 1}'})
    operator.post("/v1/runs/end", {"run_id": key, "error": "no"})
    (found,) = operator.get("/v1/progress", run_id=key)["dead_letters"]
    assert found["job_input"] == {"password": "[key removed]", "n": 1}


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ("x" * MAX_INPUT, "the limit is 262,144"),
        ("x" * 9_000_000, "9,000,002 characters"),
        (object(), "cannot be stored as JSON"),
        (float("nan"), "cannot be stored as JSON"),
        ("\ud800", "cannot be stored as JSON"),
        (b"\xff", "cannot be stored as JSON"),
        (reduce(lambda inner, _: [inner], range(230), []), "could not be recorded"),
        ((cycle := [], cycle.append(cycle))[0], "could not be recorded"),
    ],
    ids=range(8),
)
def test_an_input_that_cannot_be_kept_fails_no_job(letter, given, fault, key, sidecar, caplog):
    with blocks.delivery("task", f"{key}/task", input=given):
        pass
    assert sidecar.status(f"{key}/task").state == "completed"
    with caplog.at_level(logging.WARNING):
        found = letter(given)
    assert (found["error"], found["job_input"]) == ("ValueError: no", None)
    assert fault in found["job_input_fault"] and fault in caplog.text


def test_an_iterator_is_not_used_up(sidecar):
    given = {"rows": iter([1, 2]), "file": io.StringIO("a\nb")}
    with killcord.run("job", input=given):
        assert (list(given["rows"]), given["file"].read()) == ([1, 2], "a\nb")


@pytest.mark.parametrize(
    ("given", "kind", "stored"),
    [
        (Order(day=date(2027, 1, 4), size="big"), Order, {"day": "2027-01-04", "size": "big"}),
        ((1, 2), tuple[int, int], [1, 2]),
        ({1: "a"}, dict[int, str], {"1": "a"}),
        (Size.BIG, Size, "big"),
    ],
)
def test_a_type_that_json_lacks_comes_back_by_annotation_or_is_refused(letter, given, kind, stored, app, key):
    letter(given)
    got = []

    def typed(job: kind):
        got.append(job)

    app.plain, app.typed = lambda job: got.append(job), typed
    assert "would come back as something else" in command("redrive", "app:plain", "--run", key).out
    command("redrive", "app:typed", "--run", key)
    command("redrive", "app:plain", "--run", key, "--input", "json", "--again", "0s")
    assert [(type(each), each) for each in got] == [(type(given), given), (type(stored), stored)]


@pytest.mark.slow
def test_a_sidecar_that_drops_content_stores_none_and_re_drives_by_id(tmp_path, monkeypatch, app):
    (data := tmp_path / "data").mkdir()
    with Sidecar(data):
        pass
    (data / "drop-content").touch()
    got = []
    app.job, app.by_id = lambda job: got.append(job), lambda run_id: got.append(run_id)
    with Sidecar(data) as sidecar:
        monkeypatch.setenv("KILLCORD_URL", sidecar.url)
        with suppress(ValueError), killcord.run("job", id="r", input="my private prompt"):
            crash()
        assert "drops content" in command("redrive", "app:job", "--all", "--data", data).out
        command("redrive", "app:by_id", "--all", "--data", data)
        files = [file for file in data.rglob("*") if file.is_file() and file.suffix != ".tmp"]
        assert not any(b"private prompt" in file.read_bytes() for file in files if "ledger" in file.name)
    assert (got, query(data, "SELECT job_input FROM dead_letters")) == (["r"], [(None,)])
