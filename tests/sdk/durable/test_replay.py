import json
import runpy

import pytest

import killcord
from tests import command

MODULE = """
from __future__ import annotations

import datetime
import os
import pathlib

import pydantic

import killcord


def append(op):
    with pathlib.Path(__file__).with_name("effects").open("a") as effects:
        effects.write(op.name)
    return "L1"


@killcord.stage(key=lambda day, note="": day.isoformat())
def book(day: datetime.date, note="") -> list[str]:
    receipt = killcord.operation("book", key=__file__, params=os.environ.get("ROOM"), perform=append)
    if "ELSEWHERE" in os.environ:
        with killcord.run("other", id=__file__[-200:]):
            killcord.operation("escape", key=__file__, perform=append)
    return [day.strftime("%A"), note, receipt]


class Translator:
    def __init__(self, language):
        self.language = language

    @killcord.stage()
    def translate(self, text: str, *more: datetime.date) -> str:
        return f"{text} in {self.language}, {more[0].year}"


french, german = Translator("French"), Translator("German")


@killcord.stage()
def untyped(day):
    return day.year


@killcord.stage()
def log_in(password: pydantic.SecretStr):
    return len(password)
"""


@pytest.fixture
def replay(sidecar, key, tmp_path):
    (tmp_path / "booking.py").write_text(MODULE)
    module = runpy.run_path(str(tmp_path / "booking.py"))
    with killcord.run("job", id=key, tags={"tenant": "acme"}):
        module["book"](module["datetime"].date(2027, 1, 4), note="window")
        day = module["datetime"].date(2027, 1, 4)
        module["french"].translate("hi", day)
        module["german"].translate("hi", day)
        module["untyped"](day)
        module["log_in"](module["pydantic"].SecretStr("abc"))

    def run(function="booking:book", stage_key="2027-01-04", **env):
        return command.killcord(
            "replay", key, function, "--key", stage_key, "--data", sidecar.data, cwd=tmp_path, env=env
        )

    yield run
    assert (tmp_path / "effects").read_text() == "book"


def test_a_replay_gets_typed_input_and_the_original_receipt(replay):
    done = replay()
    report = json.loads(done.stdout)
    assert (done.returncode, report["replay"]["result"]) == (0, ["Monday", "window", "L1"])


@pytest.mark.parametrize("change", ["ROOM", "ELSEWHERE"])
def test_a_replay_makes_no_new_effect_and_no_dead_letter(replay, progress, change):
    done = replay(**{change: "1"})
    assert (done.returncode, "A replay makes no side effect" in done.stderr) == (1, True)
    assert progress(json.loads(done.stdout)["replay"]["run_id"])["dead_letters"] == []


def test_a_method_is_replayed_through_its_own_instance(replay):
    report = json.loads(replay("booking:german.translate", "").stdout)
    assert report["original"]["result"] == report["replay"]["result"] == "hi in German, 2027"
    assert "through an instance" in replay("booking:Translator.translate", "").stderr


@pytest.mark.parametrize(("function", "reason"), [("untyped", "'day' held date"), ("log_in", "held a secret")])
def test_an_input_that_would_come_back_changed_is_not_replayed(replay, function, reason):
    done = replay(f"booking:{function}", "")
    assert (done.returncode, done.stdout, reason in done.stderr) == (1, "", True)


def test_mistakes_are_named(replay):
    assert "Cannot load" in replay("bookings:book").stderr
    assert "not a function made with" in replay("booking:append").stderr
    assert "has no stage 'book' with key 'x'" in replay(stage_key="x").stderr
