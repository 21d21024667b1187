"""Different stages get their own results, and a stage that is delivered again gets its checkpoint."""

import asyncio
import itertools
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial, wraps
from types import SimpleNamespace

import pytest
from pydantic import AnyUrl, BaseModel, Field

import killcord
from killcord.durable import StageFailed

pytestmark = pytest.mark.usefixtures("sidecar")
numbers = itertools.count()
stage = killcord.stage()


def fresh(text):
    """A result that is never made twice."""
    return f"{text} {next(numbers)}"


class Agent:
    @stage
    def run(self, text):
        return fresh(text)

    @classmethod
    @stage
    def make(cls, text):
        return fresh(text)

    @killcord.stage("named")
    def named(self, text):
        return fresh(text)


class Writer(Agent):
    pass


class Reviewer(Agent):
    pass


class Editor(Agent):
    @stage
    def run(self, text):
        return fresh(super().run(text))


class Translator(Agent):
    def __init__(self, language, client=None, *, temperature=0, api_key="", started=None, calls=0):
        super().__init__()
        self._prompt = f"Translate to {language}"
        self.id = uuid.uuid4().hex
        self.client, self.temperature, self.api_key = client, temperature, api_key
        self.started = started
        self.calls = calls
        self.messages, self.born = [], time.monotonic()

    def __call__(self, text):
        self.calls += 1
        return fresh(text)


class Copied(Agent):
    def __init__(self, **options):
        self.id = uuid.uuid4().hex
        for name, value in options.items():
            setattr(self, name, value)


class Updated(Agent):
    def __init__(self, **options):
        self.__dict__.update(options)


@dataclass(frozen=True, slots=True)
class Shard:
    number: int
    session: str = field(default_factory=lambda: uuid.uuid4().hex)

    @stage
    def run(self, text):
        return fresh(text)


class Configured(BaseModel):
    shard: Shard
    session: str = Field(default_factory=lambda: uuid.uuid4().hex)
    history: list[str] = []

    @stage
    def run(self, text):
        return fresh(text)


def closure(language, client=None):
    calls = 0

    @stage
    def translate(text):
        nonlocal calls
        calls += 1
        return fresh((text, language, client))

    return translate


def translate(language, text):
    return fresh(text)


def module(name, body, **names):
    names |= {"__name__": name, "stage": stage, "fresh": fresh}
    exec(f"@stage\ndef run(text): return {body}", names)
    return names["run"]


PAIRS = {
    "subclasses": lambda: (Writer().run, Reviewer().run),
    "classmethods": lambda: (Writer.make, Reviewer.make),
    "a given name": lambda: (Writer().named, Reviewer().named),
    "an override": lambda: (partial(Agent.run, Editor()), Editor().run),
    "instances": lambda: (Translator("French").run, Translator("German").run),
    "a number": lambda: (Translator("French").run, Translator("French", temperature=1).run),
    "setattr": lambda: (Copied(language="French").run, Copied(language="German").run),
    "a dictionary update": lambda: (Updated(language="French").run, Updated(language="German").run),
    "namespaces": lambda: [Updated(config=SimpleNamespace(language=to)).run for to in ("French", "German")],
    "URLs": lambda: [Updated(site=AnyUrl(f"https://{to}.example")).run for to in ("fr", "de")],
    "dataclasses": lambda: (Shard(1).run, Shard(2).run),
    "models": lambda: (Configured(shard=Shard(1)).run, Configured(shard=Shard(2)).run),
    "closures": lambda: (closure("French"), closure("German")),
    "defaults": lambda: [stage(lambda text, to=to: fresh(text)) for to in ("French", "German")],
    "lambdas": lambda: (stage(lambda text: fresh(text)), stage(lambda text: fresh(text.upper()))),
    "partials": lambda: [stage(partial(translate, to)) for to in ("French", "German")],
    "callables": lambda: [stage(Translator(to)) for to in ("French", "German")],
    "bound methods": lambda: [stage(Translator(to).__call__) for to in ("French", "German")],
    "modules": lambda: (module("writer", "fresh(text)"), module("reviewer", "fresh(text * 2)")),
    "modules' prompts": lambda: [module(name, "fresh(PROMPT)", PROMPT=name) for name in ("writer", "reviewer")],
}


@pytest.fixture
def deliver(key):
    return lambda function, *args, **kwargs: killcord.run("job", id=key)(lambda: function(*args, **kwargs))()


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_each_has_its_own_result_and_finds_it_again_in_any_order(deliver, pair, together):
    first = deliver(lambda: [each("hi") for each in pair()]) if together else [deliver(each, "hi") for each in pair()]
    assert first[0] != first[1]
    assert deliver(lambda: [each("hi") for each in reversed(pair())]) == first[::-1]


def test_clients_counters_timestamps_keys_and_messages_do_not_hide_a_checkpoint(deliver):
    results = set()
    for calls, started in enumerate((time.time(), time.time_ns(), datetime.now(), datetime.now().isoformat())):
        agent = Translator("French", object(), started=started, calls=calls)
        agent.messages += ["earlier"] * calls
        results.add(deliver(agent.run, "hi"))
    keyed = {deliver(Translator("French", api_key=api_key).run, "hi") for api_key in ("first", "rotated")}
    assert len(results) == len(keyed) == 1


def test_a_function_that_is_edited_or_moved_finds_its_checkpoint(deliver):
    deploys = [("old", "fresh(text)"), ("old", "fresh(text * 2)"), ("new", "fresh(text * 2)")]
    assert len({deliver(module(*deploy), "hi") for deploy in deploys}) == 1


def test_a_script_and_its_import_in_other_processes_share_checkpoints(key, tmp_path):
    (tmp_path / "job.py").write_text(f"""
import os, killcord
class Agent:
    def __init__(self, tools):
        self.tools = frozenset(tools)
    @killcord.stage(key=lambda self, topics: topics)
    def run(self, topics):
        return os.getpid()
with killcord.run("job", id={key!r}):
    print(Agent("abcdef").run(set("uvwxyz")))
""")
    printed = {
        subprocess.check_output([sys.executable, *how], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": str(seed)})
        for seed, how in enumerate((["job.py"], ["-c", "import job"]))
    }
    assert len(printed) == 1


def speaking(language):
    @wraps(fresh)
    def wrapper(text):
        return fresh((text, language))

    return wrapper


@pytest.mark.parametrize(
    ("pair", "advice"),
    [
        (
            [Translator("French", object()).run for _ in range(2)],
            r"self\.client.*`key`.*omit=\['born', 'client', 'id'\]",
        ),
        ([closure("French", object()) for _ in range(2)], r"omit=\['client'\]"),
        ([module(name, "fresh(text)") for name in ("writer", "reviewer")], "a name of its own"),
        ([killcord.stage("same")(each) for each in (fresh, lambda text: text)], "a name of its own"),
        ([killcord.stage(agent=name)(fresh) for name in ("writer", "reviewer")], "differs in agent"),
        ([stage(speaking(to)) for to in ("French", "German")], "differs in language"),
    ],
)
def test_two_that_cannot_be_told_apart_for_good_conflict(pair, advice):
    with killcord.run("job"):
        first = pair[0]("hi")
        with pytest.raises(killcord.Conflict, match=advice):
            pair[1]("hi")
        assert pair[0]("hi") == first


def test_two_that_run_at_once_conflict_too():
    def make(client):
        @stage
        async def ask():
            await asyncio.sleep(0)
            return id(client)

        return ask()

    async def job():
        async with killcord.run("job"):
            return await asyncio.gather(make(first), make(second), return_exceptions=True)

    first, second = object(), object()
    result, refusal = asyncio.run(job())
    assert (result, type(refusal)) == (id(first), killcord.Conflict)


def test_an_equal_or_omitted_instance_shares_and_one_that_failed_gives_way():
    class Asker:
        def __init__(self, client):
            self.client = client

        @stage
        def ask(self):
            return fresh(self.client.pop())

        @killcord.stage(omit="client")
        def shared(self):
            return fresh(self.client)

    with killcord.run("job"):
        assert Writer().run("hi") == Writer().run("hi")
        assert closure("French")("hi") == closure("French")("hi")
        assert Asker("one").shared() == Asker("other").shared()
        with pytest.raises(StageFailed):
            Asker([]).ask()
        assert Asker(["spare"]).ask().startswith("spare")


def test_an_argument_that_repeats_its_default_is_the_same_input(deliver):
    ask = killcord.stage("ask")(lambda text, model="small": fresh(text))
    assert deliver(ask, "hi", model="small") == deliver(ask, "hi") == deliver(ask, text="hi")
    with pytest.raises(killcord.Conflict):
        deliver(ask, "hi", "large")


def test_a_key_that_shows_an_address_is_refused(deliver):
    with pytest.raises(TypeError, match="object's address"):
        deliver(killcord.stage(key=lambda text: object())(fresh), "hi")


def test_replanning_one_instance_leaves_the_other(deliver):
    french, german = Translator("French"), Translator("German")
    before = [deliver(each.run, "hi") for each in (french, german)]
    anew = deliver(Agent.run.replan, "too formal", french, "hi")
    assert [deliver(each.run, "hi") for each in (french, german)] == [anew, before[1]] != before
    with pytest.raises(TypeError, match=r"Agent\.run\.replan\(why, instance"):
        deliver(french.run.replan, "too formal", "hi")


def test_a_last_good_result_is_never_another_instances(key):
    def ask(language, replies):
        return killcord.run("job")(
            killcord.stage(degrade="last_good", attempts=1, schema=int)(partial(pop, language, replies))
        )

    def pop(language, replies, text):
        return replies.pop()

    assert ask("French", [1])(key) == ask("French", ["bad"])(key) == 1
    with pytest.raises(StageFailed):
        ask("German", ["bad"])(key)


def test_a_checkpoint_under_the_bare_name_is_found_by_one_instance(deliver, operator, key):
    stored = {"id": key, "run_id": key, "name": "run", "input": '{"text":"hi"}', "result": '"stored"'}
    deliver(operator.post, "/v1/stages/end", stored)
    for _ in range(2):
        assert [deliver(Translator(to).run, "hi") == "stored" for to in ("French", "German")] == [True, False]
