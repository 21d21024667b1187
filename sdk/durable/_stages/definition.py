"""What a stage is, and what its functions are told."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal, get_type_hints

from pydantic import TypeAdapter

from killcord.durable._stages.identity import Callee, Identity
from killcord.durable._stages.validators import Validator, Validators
from killcord.errors import KillcordError

Degrade = Literal["gap", "last_good"] | Callable[..., Any]


@dataclass(frozen=True)
class Gap:
    """Stands in for the result of a stage that gave none. It is false."""

    stage: str
    reason: str

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Attempt:
    number: int
    """From 1."""
    input: Mapping[str, Any]
    """The stage's arguments, by name."""
    feedback: str | None = None
    """What was wrong with the last output that failed a validator. Put it in the prompt."""
    previous: Any = None
    """That output."""
    escalate: bool = False
    """This is the last attempt, and an earlier one failed a validator: use a stronger model."""


current_attempt: ContextVar[Attempt] = ContextVar("killcord.attempt")


def attempt() -> Attempt:
    """The attempt under way, inside a stage's function or one of its validators."""
    if (current := current_attempt.get(None)) is None:
        raise KillcordError("killcord.durable.attempt() is for a stage's function and its validators.")
    return current


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    name: str | None
    """If it was given one."""
    schema: Any
    check: Validator | None
    judge: Validator | None
    agent: str | None
    attempts: int
    backoff: float
    degrade: Degrade | None
    key: Callable[..., object] | None
    omit: frozenset[str]

    @cached_property
    def target(self) -> Callee:
        return Callee.of(self.function)

    @property
    def former_name(self) -> str | None:
        """As release 0.1.0 had it."""
        return self.name or getattr(self.function, "__name__", None)

    def identity(self, arguments: Mapping[str, Any]) -> Identity:
        options = {"agent": self.agent, "schema": str(self.schema)}
        return Identity(self.target, self.name, arguments, self.omit, options)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def validators(self) -> Validators:
        return Validators(
            TypeAdapter(self.hint("return") if self.schema is None else self.schema), self.check, self.judge
        )

    def hint(self, name: str) -> Any:
        """Resolve one annotation at a time, so that a name imported only for type checkers cannot break the others."""
        function = self.target.function
        only = SimpleNamespace(__annotations__={name: getattr(function, "__annotations__", {}).get(name, Any)})
        return get_type_hints(only, getattr(function, "__globals__", {}), include_extras=True)[name]
