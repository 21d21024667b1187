"""No secret in an error is stored or sent, whoever reports it; and under --drop-content no reply either."""

import json

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from killcord import connect
from killcord.sidecar.app import create_app
from killcord.storage.queues import events
from tests import otlp

SECRETS = "HTTPError: 403 for https://h/x?password=FAKEa&sig=FAKEb after --api-key FAKEc -H 'x-api-key: FAKEd'"
REPLY = "OutputParserException: Invalid json output: FAKE Jo has flu"


def report_everywhere(recorder, error):
    """Through each door that takes an error, as a client with no redaction of its own would."""
    client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(recorder.sidecar)), base_url="http://localhost")

    def post(path, **body):
        return recorder.run(client.post(f"/v1/{path}", json=body)).raise_for_status().json()

    post("runs", id="r", name="job")
    turn = post("operations/claim", run_id="r", attempt="a", name="pay", key="k")
    post("operations/finish", run_id="r", id=turn["id"], attempt="a", outcome="rejected", error=error)
    failed = {"run_id": "r", "input": "1", "failures": [{"kind": "validation", "gate": "check", "error": error}]}
    post("stages/end", id="e", name="fails", reason="validation_failed", **failed)
    post("stages/end", id="f", name="degrades", degraded_to="gap", result=json.dumps(SECRETS), **failed)
    post("verifications", run_id="r", passed=False, error=error)
    post("runs", id="s", name="job")
    post("runs/end", run_id="s", error=error)

    letter = otlp.span({"killcord.dead_letter.reason": "bad", "killcord.dead_letter.error": error})
    attempt = otlp.span({"killcord.operation.id": "op", "error.message": error}, error=error)
    raised = otlp.span({"url.full": "https://h/v1?key=FAKEe"})
    raised.events.add(name="exception", attributes=otlp.pairs({"exception.message": error}))
    raised.events.add(name="exception", attributes=otlp.pairs({"exception.stacktrace": f"File a.py\n{error}"}))
    recorder.send(otlp.request(otlp.span(), otlp.agent("a", error=error)) + otlp.request(letter, attempt, raised))
    process = ExportTraceServiceRequest.FromString(otlp.request(otlp.span()))
    arguments = process.resource_spans[0].resource.attributes.add(key="process.command_args").value.array_value
    for argument in ("node", "--api-key", "FAKEf", "--token=FAKEg", "kept"):
        arguments.values.add(string_value=argument)
    recorder.send(process.SerializeToString())


def everything(recorder):
    """All that the webhook, history and the ledger hold."""
    sidecar = recorder.sidecar
    sidecar.history.flush()
    history = connect(sidecar.settings.data)
    views = ("spans", "runs", "attempts", "stages", "dead_letters")
    tables = ("runs", "traces", "operations", "stages", "dead_letters")
    return {
        "webhook": repr(sidecar.db.read(lambda tx: events.due(tx, 100))),
        **{view: repr(history.sql(f"FROM {view}").fetchall()) for view in views},
        "ledger": repr(sidecar.db.read(lambda tx: [tx.rows(f"SELECT * FROM {table}") for table in tables])),
    }


def test_secrets_are_removed_and_the_rest_of_the_error_stays(whole_sidecar):
    report_everywhere(whole_sidecar, SECRETS)
    held = everything(whole_sidecar)
    assert [where for where, text in held.items() if "FAKE" in text] == []
    assert all("403 for https://h/x?password=[key removed]" in text for text in held.values())
    assert '"--api-key","[key removed]","--token=[key removed]","kept"' in held["spans"]


@pytest.mark.parametrize("settings", [{"drop_content": True}])
def test_dropping_content_leaves_only_the_errors_type(whole_sidecar):
    report_everywhere(whole_sidecar, REPLY)
    held = everything(whole_sidecar)
    assert [where for where, text in held.items() if "FAKE" in text] == []
    assert all("OutputParserException: (dropped)" in text for where, text in held.items() if where != "spans")
