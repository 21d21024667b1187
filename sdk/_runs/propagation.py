"""Carrying the current run into threads, pools and child processes. Asyncio tasks inherit it by themselves."""

import inspect
import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from opentelemetry import context as otel

from killcord._client import sender
from killcord._client.client import TICKET_VARIABLE
from killcord._patches import install
from killcord._runs import context
from killcord._runs.context import Mark, Ticket
from killcord._runs.scope import Scope
from killcord.errors import Halt

BOOTSTRAP = str(Path(__file__).with_name("bootstrap"))
_POPEN = inspect.signature(subprocess.Popen.__init__)


class Carried:
    """A function that runs in the scope that it was handed over in, in whichever thread or process."""

    def __init__(self, function: Callable[..., Any], scope: Scope, spans: otel.Context, mark: Mark) -> None:
        self._function = function
        self._scope = scope
        self._spans = spans
        self._mark = mark
        self._guard = context.guard.get()
        self._pid: int | None = os.getpid()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = context.guard.set(self._guard)
        try:
            with (
                context.entered(self._scope, self._spans),
                context.marked(stage=self._mark.stage, rework=self._mark.rework),
            ):
                return self._function(*args, **kwargs)
        except Halt as halt:
            # Some pools lose a worker to a BaseException, and leave its caller waiting for ever.
            raise halt.error from None
        finally:
            context.guard.reset(token)
            if self._pid != os.getpid():
                sender.flush_all()  # A worker process ends without running exit handlers.

    def __reduce__(self) -> tuple[Any, ...]:
        with context.entered(self._scope, self._spans):
            return _arrive, (self._function, Ticket.of(self._scope), context.headers(), self._mark)


def _arrive(function: Callable[..., Any], ticket: Ticket, headers: dict[str, str], mark: Mark) -> Carried:
    install()
    carried = Carried(function, ticket.scope(), context.extract(headers), mark)
    carried._pid = None
    return carried


def _carry(function: Callable[..., Any], scope: Scope) -> Carried:
    return Carried(function, scope, otel.get_current(), context.mark.get())


def start_thread(original: Callable[..., Any], worker: Any, args: Any, kwargs: Any) -> Any:
    """A thread or process started in a run belongs to it."""
    # The process's own run needs no carrying, and a server's threads must not be tied to one request's run.
    if scope := context.active.get():
        worker.run = _carry(worker.run, scope)
    return original(*args, **kwargs)


def start_process(original: Callable[..., Any], process: Any, args: Any, kwargs: Any) -> Any:
    if scope := context.active.get():
        # A fresh interpreter unpickles the process before its methods can be looked up, so the class's is named.
        process.run = _Bound(_carry(type(process).run, scope), process)
    try:
        return original(*args, **kwargs)
    finally:
        if scope:
            vars(process).pop("run", None)


class _Bound:
    def __init__(self, method: Carried, process: Any) -> None:
        self._method = method
        self._process = process

    def __call__(self) -> Any:
        return self._method(self._process)


def submit(original: Callable[..., Any], pool: Any, args: Any, kwargs: Any) -> Any:
    """A pool's job belongs to the run that submitted it, and the workers that this may start belong to none."""
    if not (scope := context.current()):
        return original(*args, **kwargs)
    if args:
        args = (_carry(args[0], scope), *args[1:])
    elif "func" in kwargs:
        kwargs["func"] = _carry(kwargs["func"], scope)
    return outside_runs(original, pool, args, kwargs)


def outside_runs(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    with context.entered(None):
        return original(*args, **kwargs)


def environment(scope: Scope, base: Mapping[str, str]) -> dict[str, str]:
    """`base`, with what makes a Python child guard its calls, and any child's spans count, under the scope's run."""
    paths = [path for path in base.get("PYTHONPATH", "").split(os.pathsep) if path and path != BOOTSTRAP]
    others = base.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",")
    attributes = [pair for pair in others if pair and not pair.strip().startswith(f"{context.RUN_ID}=")]
    return {
        **base,
        TICKET_VARIABLE: Ticket.of(scope).model_dump_json(),
        "PYTHONPATH": os.pathsep.join([BOOTSTRAP, *paths]),
        "OTEL_RESOURCE_ATTRIBUTES": ",".join([*attributes, f"{context.RUN_ID}={quote(scope.run_id, safe='')}"]),
    }


def popen(original: Callable[..., Any], process: Any, args: Any, kwargs: Any) -> Any:
    if not (scope := context.current()):
        return original(*args, **kwargs)
    call = _POPEN.bind(process, *args, **kwargs)
    given = call.arguments.get("env")
    base = {os.fsdecode(name): os.fsdecode(value) for name, value in (os.environ if given is None else given).items()}
    call.arguments["env"] = environment(scope, base)
    return original(*call.args[1:], **call.kwargs)
