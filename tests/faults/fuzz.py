"""Coverage-guided fuzzing of killcord's own decoders and parsers. Only a refusal is an acceptable failure.

Run it with `python -m tests.faults.fuzz TARGET [-max_total_time=60]`. Further options go to libFuzzer.
"""

import asyncio
import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["killcord"]):
    from killcord._gate.reading import Reading
    from killcord.budgets.policy.file import PolicyError, parse_policy
    from killcord.collector.content import drop_content
    from killcord.collector.otlp import json_encoding
    from killcord.collector.otlp.errors import Refusal
    from killcord.collector.otlp.span_table import span_table
    from killcord.sidecar.assembly import SCHEMAS
    from killcord.storage.migrations import migrate
    from killcord.storage.queues.spool import Spool
    from killcord.storage.sqlite import Sqlite
    from killcord.testing import Reply, ToolCall
    from tests.ledger import Bench

from tests import otlp
from tests.budgets.test_policy_file import POLICY
from tests.collector import test_coding_agents as coding
from tests.sdk.gate import test_events as gate


def exporting(folder, path, seeds, as_json=False):
    """The whole way in, and then on to history's table."""
    db, loop, spool = Sqlite(folder / "ledger.db"), asyncio.new_event_loop(), Spool()
    migrate(db, *SCHEMAS)
    receiver = Bench(db).receiver
    signal = next(signal for signal in receiver.signals if signal.path == path)

    def target(data):
        with suppress(Refusal):
            request = json_encoding.to_protobuf(data, signal.request) if as_json else data
            loop.run_until_complete(receiver.export(signal, request))
        if ids := [member[0] for member in db.read(spool.waiting)]:
            items = db.read(lambda tx: spool.load(tx, ids))
            span_table(items).validate(full=True)
            drop_content(items[0].request)
        db.transact(lambda tx: [tx.execute(f"DELETE FROM {table}") for table in ("spool", "outbox", "traces")])

    return target, seeds


def traces(folder):
    root = otlp.agent("a", {"killcord.run.id": "r", "killcord.tag.tenant": "t"}, error="no")
    attempt = {"killcord.operation.id": "o", "killcord.operation.outcome": "confirmed", "killcord.operation.receipt": 1}
    made = [otlp.request(root, otlp.chat(parent=root), otlp.tool(parent=root), otlp.span(attempt, parent=root))]
    captured = [one for capture in otlp.CAPTURES for one in otlp.single_spans(otlp.capture(capture)[0])[:2]]
    return exporting(folder, "/v1/traces", made + captured)


def traces_as_json(folder):
    seeds = [path.read_bytes() for capture in otlp.CAPTURES for path in capture.glob("0*.json")]
    return exporting(folder, "/v1/traces", seeds, as_json=True)


def logs(folder):
    return exporting(folder, "/v1/logs", [coding.logs({"event.name": "api_request", **coding.CLAUDE_USAGE})])


def metrics(folder):
    return exporting(folder, "/v1/metrics", [coding.metered()(100)])


def policy(_):
    def target(data):
        with suppress(PolicyError):
            parse_policy(data)

    return target, [POLICY.encode(), b"prices: {m: &p {input: $1, output: 2k}}\nfallback_price: {<<: *p}"]


def streams(_):
    seeds, readers = zip(
        *(gate.streamed(api, Reply(tool_calls=[ToolCall("search", {"q": 1})])) for api in gate.PATHS), strict=True
    )

    def target(data):
        for new_reader in readers:
            reader = new_reader(reading := Reading())
            assert reader.feed(data[:50]) + reader.feed(data[50:]) + reader.rest() == data
            reading.tool_fingerprints()

    return target, seeds


TARGETS = {target.__name__: target for target in (traces, traces_as_json, logs, metrics, policy, streams)}

if __name__ == "__main__":
    logging.disable()
    scratch = Path(tempfile.mkdtemp(prefix="killcord-fuzz-"))
    test_one, corpus = TARGETS[sys.argv[1]](scratch)
    (scratch / "corpus").mkdir()
    for number, seed in enumerate(corpus):
        (scratch / "corpus" / str(number)).write_bytes(seed)
    options = ["-timeout=10", "-max_total_time=60", f"-artifact_prefix={scratch}/", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], str(scratch / "corpus"), *options], test_one)
    atheris.Fuzz()
