"""The user's function or command that takes a job, and the input in the form that it takes."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from killcord._client.mode import SYNC, run_sync
from killcord._runs import context, redriven
from killcord._runs.decisions import open_for_others
from killcord._runs.on_demand import RedriveStandIn
from killcord._values.recording import read_back
from killcord.errors import Halt
from killcord.sidecar.cli.recovering.arguments import InputForm
from killcord.sidecar.cli.recovering.calling import SharedLoop, run_program
from killcord.sidecar.terminal import CommandError

Run = dict[str, Any]
"""A `DeadRun`."""
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)


class UnfitInput(Exception):
    pass


@dataclass(frozen=True)
class JobHandler:
    call: Callable[[Run, Any], object]
    form: InputForm
    in_run: bool
    hint: Any = Any

    def input_of(self, run: Run) -> Any:
        """The input as it went in. Anything less is refused: the job would do something else with it."""
        if self.form is InputForm.NONE:
            return None
        if run["input_fault"] or run["input"] is None:
            why = run["input_fault"] or "was not recorded"
            raise UnfitInput(f"Its input {why}. To have your code find the job by its run's id, add --input none.")
        if self.form is InputForm.JSON:
            return json.loads(run["input"])
        try:
            return read_back(run["input"], self.hint, run["input_kinds"])
        except (ValueError, TypeError) as error:
            raise UnfitInput(
                f"Its input {error}. Annotate a function's parameter with its type, or add --input json to take the "
                "JSON that was stored."
            ) from None

    def hand_over(self, run: Run, given: Any) -> None:
        """The run is resumed by the code's own `killcord.run`, or else by its first model call, stage or operation."""
        labels = {name: run[name] for name in ("run_id", "service", "tags", "command")}
        stand_in = RedriveStandIn(redriven.Redriven(name=run["name"] or "job", **labels))
        failure = None
        try:
            with context.entered(stand_in.scope):
                if self.in_run:
                    open_for_others(stand_in.scope, working=True)
                    stand_in.scope.check()
                self.call(run, given)
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                failure = error.error if isinstance(error, Halt) else error
        run_sync(stand_in.end(SYNC, failure))
        if failure := failure or stand_in.scope.error():
            raise failure


def of_command(command: Sequence[str], form: InputForm, in_run: bool) -> JobHandler:
    def call(run: Run, given: Any) -> None:
        run_program(command, given, env={"KILLCORD_RUN_ID": run["run_id"]})

    return JobHandler(call, form, in_run)


def of_function(function: Any, label: str, form: InputForm, in_run: bool) -> JobHandler:
    """It is given the input, and the run's id if it has a parameter `run_id`."""
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise CommandError(f"{label} must be a function, and not a generator.")
    signature, loop = inspect.signature(function), SharedLoop()
    first = next((each for each in signature.parameters.values() if each.name != "run_id"), None)
    if first is None:
        form = InputForm.NONE

    def arguments(run_id: str, given: Any) -> tuple[list[Any], dict[str, Any]]:
        named: dict[str, Any] = {"run_id": run_id} if "run_id" in signature.parameters else {}
        if first is None or form is InputForm.NONE:
            return [], named
        if first.kind in _BY_POSITION and next(iter(signature.parameters)) == first.name:
            return [given], named
        return [], named | {first.name: given}

    def call(run: Run, given: Any) -> None:
        args, kwargs = arguments(run["run_id"], given)
        if inspect.isawaitable(result := function(*args, **kwargs)):
            loop.submit(result).result()

    try:
        args, kwargs = arguments("", None)
        signature.bind(*args, **kwargs)
    except TypeError as error:
        wanted = "no input, with --input none" if form is InputForm.NONE else "the input as one argument"
        raise CommandError(f"{label} must take {wanted}, and may take `run_id`: {error}.") from None
    return JobHandler(call, form, in_run, _hint(function, first, label) if form is InputForm.EXACT else Any)


def _hint(function: Any, parameter: Parameter | None, label: str) -> Any:
    if parameter is None or parameter.annotation is Parameter.empty:
        return Any
    only = SimpleNamespace(__annotations__={"input": parameter.annotation})
    try:
        hint = get_type_hints(only, getattr(inspect.unwrap(function), "__globals__", {}), include_extras=True)["input"]
        TypeAdapter(hint)
    except Exception as error:
        raise CommandError(
            f"The type of `{parameter.name}` in {label} cannot be read from JSON ({type(error).__name__}). Change its "
            "annotation, or add --input json."
        ) from None
    return hint
