"""Data folders with a known history, and the command line run in this process."""

import asyncio
import io
import json
import re
import sys
from base64 import b64decode
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from killcord import connect
from killcord.budgets.policy.file import parse_policy
from killcord.sidecar.assembly import Assembly
from killcord.sidecar.background import expiry
from killcord.sidecar.cli import main
from killcord.sidecar.settings import Settings
from tests import otlp
from tests.ledger import finish


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def killcord(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with patch.object(sys, "argv", ["killcord", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(err):
        try:
            main.main()
        except SystemExit as end:
            status = end.code
    return Result(status, out.getvalue(), err.getvalue())


def query(data, sql):
    return connect(data).execute(sql).fetchall()


class Recorder:
    """A whole sidecar but for its server."""

    def __init__(self, sidecar, runner):
        self.sidecar, self.run = sidecar, runner.run

    def policy(self, text):
        self.sidecar.ledger.policy = parse_policy(text)

    def send(self, request):
        return self.run(self.sidecar.receiver.signals[0].accept(request))

    def do(self, rule, request):
        return self.sidecar.db.transact(lambda tx: getattr(self.sidecar.ledger, rule)(tx, request))

    def sweep(self):
        finish(*self.sidecar.ledger.sweeps(self.sidecar.db))

    def expire(self):
        finish(*expiry.steps(self.sidecar.db, lambda: True))


@contextmanager
def recording(data, clock=None, policy=None, **settings):
    """History has it all when the block ends."""
    sidecar = Assembly(Settings(data, policy, **settings), clock)
    try:
        with asyncio.Runner() as runner:
            yield Recorder(sidecar, runner)
    finally:
        sidecar.close()


def as_json(request, request_type=ExportTraceServiceRequest, indent=None):
    text = json.dumps(MessageToDict(request_type.FromString(request), use_integers_for_enums=True), indent=indent)
    return re.sub(r'(?<=Id": ")[^"]+', lambda found: b64decode(found[0]).hex(), text).encode()


def lines(requests):
    return b"".join(as_json(request) + b"\n" for request in requests)


def pipeline(base=otlp.NOW):
    """The planner calls two researchers at once, then a writer. Each makes one call, of $0.0035."""
    root = otlp.span(name="handle", end=20, base=base)
    planner = otlp.agent("planner", parent=root, start=1, end=19, base=base)
    agents = {1: planner}
    for name, start, end in [("researcher", 2, 8), ("researcher", 4, 10), ("writer", 11, 14)]:
        agents[start] = otlp.agent(name, parent=planner, start=start, end=end, base=base)
    calls = [otlp.chat(1000, 100, parent=agent, start=at, end=at + 0.5, base=base) for at, agent in agents.items()]
    return [root, *agents.values(), *calls]
