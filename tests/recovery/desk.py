"""Recovery's rules behind their real routes, on the budget ledger and the collector, with no server process."""

import itertools
import json
import warnings

import msgspec
from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from killcord.budgets.records import DELIVERIES, DeliveryRecord
from killcord.budgets.rules import Ledger
from killcord.collector.ingest import Ingest
from killcord.protocol import operator_api
from killcord.recovery import metrics, records, schema, sweep
from killcord.sidecar.api import problems, recovery
from killcord.sidecar.observers import DeadLetterObserver
from killcord.storage.migrations import migrate
from killcord.storage.queues import events
from killcord.storage.queues.spool import Spool
from tests import otlp
from tests.ledger import Bench, finish

with warnings.catch_warnings(action="ignore"):
    from fastapi.testclient import TestClient

_ids = itertools.count()
_RECORDS = {
    DELIVERIES: DeliveryRecord,
    records.OPERATIONS: records.OperationRecord,
    records.ATTEMPTS: records.AttemptRecord,
    records.DEAD_LETTERS: records.DeadLetter,
    records.APPROVALS: records.ApprovalRecord,
    records.RUN_RESULTS: records.RunResult,
}


def attempt(outcome, receipt=None, *, id="op", at=0, more=(), **where):
    """The span of an attempt that takes a second."""
    given = {"id": id, "name": "create_label", "outcome": outcome, "receipt": receipt, **dict(more)}
    attributes = {f"killcord.operation.{name}": value for name, value in given.items() if value is not None}
    return otlp.span(attributes, start=at - 100, end=at - 99, **where)


def lookup(outcome, receipt=None, **options):
    return attempt(outcome, receipt, more={"lookup": True}, **options)


class Desk(Bench):
    def __init__(self, db):
        super().__init__(db)
        migrate(db, schema.SCHEMA, events.SCHEMA)
        self.ledger = Ledger(observers=[DeadLetterObserver()])
        self.ingest = Ingest(db, self.ledger, Spool(), CollectorRegistry())
        app = FastAPI()
        problems.install(app)
        app.include_router(recovery.agent_routes(db, self.ledger))
        app.include_router(recovery.operator_routes(db, self.ledger))
        self.http = TestClient(app)

    def spans(self, *spans, version="1.0"):
        self.send(otlp.request(*spans, resource={"service.version": version}))

    def get(self, path, status=200, **params):
        reply = self.http.get(f"/v1/{path}", params=params)
        assert reply.status_code == status, reply.text
        return reply.json()

    def post(self, path, status=200, **body):
        reply = self.http.post(f"/v1/{path}", json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    def claim(self, name="create_label", *, run="r", key="k", params=None, attempt=None, **fields):
        """The turn, with the run and the attempt that it was asked for."""
        mine = {"run_id": run, "attempt": attempt or f"a{next(_ids)}"}
        return self.post("operations/claim", name=name, key=key, params=json.dumps(params), **mine, **fields) | mine

    def finish(self, turn, outcome, receipt=None):
        mine = {name: turn[name] for name in ("run_id", "id", "attempt")}
        return self.post("operations/finish", outcome=outcome, receipt=receipt, **mine)

    def found(self, turn, receipt=None):
        mine = {name: turn[name] for name in ("run_id", "id", "generation")}
        return self.post("operations/lookup", receipt=receipt, **mine)

    def confirm(self, name="create_label", receipt="L1", **fields):
        turn = self.claim(name, **fields)
        assert self.finish(turn, "confirmed", receipt)["next"] == "done"
        return turn

    def stage(self, step, name="plan", *, run="r", input=1, **fields):
        fields |= {"id": f"e{next(_ids)}"} if step == "end" else {}
        return self.post(f"stages/{step}", run_id=run, name=name, input=json.dumps(input), **fields)

    def kill(self, run="r"):
        return self.do("kill", operator_api.KillRun(run_id=run))

    def sweep_all(self):
        self.sweep()
        finish(*sweep.steps(self.db))

    def gauges(self):
        return self.db.read(metrics.gauges)

    def letters(self, **filters):
        return self.get("dead-letters", **filters)["items"]

    def history(self, topic):
        return self._history(topic, _RECORDS[topic])

    def events(self, type):
        bodies = [msgspec.json.decode(event.body) for event in self.db.read(lambda tx: events.due(tx, 10_000))]
        return [body["data"] for body in bodies if body["type"] == type]

    def rows(self, table):
        return self.db.read(lambda tx: tx.row(f"SELECT COUNT(*) FROM {table}"))[0]
