"""A result or parameters come back as they went in, or are refused with the reason."""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Any

import openai
import pytest
from openai.types.chat import ChatCompletion
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, Secret, SecretBytes, SecretStr

import killcord
from killcord.durable import Params, Rejected, StageFailed, Undo, compensate

pytestmark = pytest.mark.usefixtures("sidecar")


class Part(BaseModel):
    sku: int = 7
    note: str = Field("", exclude=True)
    _seen: list[int] = PrivateAttr(default_factory=list)


class Pump(Part):
    litres: int = 3


class Order(BaseModel):
    part: Part
    more: Any = None


class Login(Params):
    password: SecretStr


class Required(BaseModel):
    token: str = Field(exclude=True)


class Bound(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")
    value: float
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


@dataclass
class Point:
    x: int


def seen(part):
    part._seen.append(1)
    return part


@pytest.mark.parametrize(
    ("schema", "value", "reason"),
    [
        (Login, {"password": "s3cr3t"}, "result.password is a secret"),
        (list[SecretBytes], [b"s3cr3t"], r"result\[0\] is a secret"),
        (Secret[int], 7, "is a secret"),
        (Any, {"a": SecretStr("s3cr3t")}, "is a secret"),
        (float, math.inf, "is inf.*ser_json_inf_nan"),
        (float | None, math.nan, "is nan"),
        (Any, [-math.inf], "is -inf"),
        (Part, Part(note="fragile"), "result.note is private or excluded"),
        (Part, seen(Part()), "result._seen is private or excluded"),
        (Required, Required(token="s3cr3t"), "Exclude no required field"),
        (Order, Order(part=Pump()), "result.part is Pump, and would come back as Part"),
        (Order, Order(part=Part(), more=(1,)), r"result.more is tuple\[int\]"),
        (Any, ("a", 1), r"Declare it as `tuple\[str, int\]`"),
        (Any, {1}, r"`set\[int\]`"),
        (Any, {1: "a"}, r"`dict\[int, str\]`"),
        (dict[str, Any], {"at": datetime(2027, 1, 4)}, r"result\['at'\] is datetime"),
        (Any, Decimal("1.5"), "`Decimal`"),
        (Any, b"abc", "`bytes`"),
        (Any, Part(), "`Part`"),
        (Any, Point(1), "`Point`"),
    ],
)
def test_a_result_that_would_change_is_refused_at_once(schema, value, reason, key, progress):
    calls = []
    stage = killcord.stage("make", schema=schema, judge=calls.append, degrade="gap")(lambda: calls.append(1) or value)
    with pytest.raises(StageFailed, match=reason), killcord.run("job", id=key):
        stage()
    assert (calls, "s3cr3t" in progress()["dead_letters"][0]["error"]) == ([1], False)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Any, {"a": [1, 2.5, None, True, 10**30]}),
        (Any, defaultdict(list, a=[1])),
        (tuple[str, set[int], dict[int, Decimal], bytes], ("a", {1, 2}, {1: Decimal("1.50")}, b"abc")),
        (datetime, datetime(2027, 1, 4, tzinfo=UTC)),
        (Order, Order(part=Part())),
        (Point, Point(1)),
    ],
)
def test_a_result_that_its_schema_restores_comes_back(schema, value):
    with killcord.run("job"):
        assert killcord.stage("make", schema=schema)(lambda: value)() == value


def test_values_that_are_not_equal_to_their_copies_are_not_refused(provider):
    def ask():
        with openai.OpenAI() as client:
            return client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hello"}])

    with killcord.run("job"):
        assert math.isnan(killcord.stage("nan", schema=Bound)(lambda: Bound(value=math.nan))().value)
        assert list(killcord.stage("lazy", schema=Iterable[int])(lambda: [1, 2])()) == [1, 2]
        assert killcord.stage(schema=ChatCompletion)(ask)().choices[0].message.content == "Done."


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_bad_value_in_an_instance_is_still_tried_again():
    outputs = iter([Part.model_construct(sku="seven"), Part()])
    with killcord.run("job"):
        assert killcord.stage("make", schema=Part)(lambda: next(outputs))() == Part()


@pytest.mark.parametrize(
    "make",
    [
        lambda text: Login(password=text),
        lambda text: {"keys": {SecretBytes(text.encode() + b"\xff")}},
        lambda text: [Secret[dict]({"pin": text})],
        lambda text: Part(note=text),
        lambda text: Order(part=Pump(litres=len(text))),
    ],
)
def test_a_change_that_is_not_stored_is_still_a_conflict(make, key, progress, operator):
    stage = killcord.stage("use")(lambda value: 1)

    def send(value):
        return killcord.operation("set", key=key, params=value, perform=lambda op: "R1")

    for use in (stage, send):
        with killcord.run("job", id=key):
            assert use(make("s3cr3t")) == use(make("s3cr3t"))
            with pytest.raises(killcord.Conflict, match="secret"):
                use(make("another"))
    assert "s3cr3t" not in str([progress(), operator.get("/v1/stages", run_id=key, name="use")])


def test_an_async_caller_makes_the_same_seal(key):
    async def perform(op):
        return "R2"

    async def send(password):
        async with killcord.run("job"):
            return await killcord.operation("set", key=key, params=Login(password=password), perform=perform)

    with killcord.run("job"):
        killcord.operation("set", key=key, params=Login(password="first"), perform=lambda op: "R1")
    assert asyncio.run(send("first")) == "R1"
    with pytest.raises(killcord.Conflict):
        asyncio.run(send("second"))


class Charge(Params):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


@pytest.fixture
def undo(key):
    def run(params, how):
        with killcord.run("job", id=key):
            killcord.operation("make", key=key, params=params, perform=lambda op: "R1")
            return compensate({"make": how})

    return run


@pytest.mark.parametrize(
    ("params", "kind", "expected"),
    [
        (Part(), Part, Part()),
        ({1: date(2027, 1, 4)}, dict[int, date], {1: date(2027, 1, 4)}),
        (Login(password="s3cr3t"), Any, {"password": "**********"}),
    ],
)
def test_compensation_reads_parameters_as_the_type_that_it_is_given(undo, params, kind, expected):
    got = []
    undo(params, Undo(lambda op: got.append(op.params) or "V1", params=kind))
    assert got == [expected]


@pytest.mark.parametrize(
    ("params", "kind", "reason"),
    [
        (Part(), None, "held Part"),
        (Pump(), Part, "held Pump"),
        (Login(password="x"), Login, "held a secret"),
        (Charge(cents=5), Charge, "another value"),
    ],
)
def test_changed_parameters_stop_only_an_undo_that_reads_them(undo, progress, params, kind, reason):
    with pytest.raises(Rejected, match=rf"{reason}.*Undo\(\.\.\., params="):
        undo(params, Undo(lambda op: str(op.params), params=kind))
    assert len(progress()["operations"]) == 1
    assert undo(params, Undo(lambda op: f"void {op.undoes}", params=kind)) == ["R1"]


def test_changed_parameters_are_refused_to_a_helper_too(undo):
    def helper(op):
        return str(op.params)

    with pytest.raises(killcord.OutcomeUnknown) as raised:
        undo(Part(), Undo(lambda op: helper(op)))
    assert "held Part" in str(raised.value.__cause__)
