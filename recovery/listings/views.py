"""What an operator is shown, as JSON. Times are Unix seconds."""

import json
from typing import Any, Generic, Self, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from killcord.protocol.fields import ApiReply
from killcord.recovery.operations import reconciling
from killcord.recovery.operations.model import Entry, StoredOperation
from killcord.recovery.records import ApprovalRecord, DeadLetter
from killcord.recovery.stages.checkpoints import StoredStage
from killcord.storage.database import SECOND

T = TypeVar("T")


def _fields(*structs: Struct) -> dict[str, Any]:
    """The structs' fields, with each `NAME_ns` also in seconds, as `NAME_at`. A view takes those that it declares."""
    fields = {name: value for struct in structs for name, value in asdict(struct).items()}
    times = {name[:-3]: None if ns is None else ns / SECOND for name, ns in fields.items() if name.endswith("_ns")}
    return fields | {f"{name}_at": time for name, time in times.items()}


def _parsed(text: str | None) -> Any:
    return None if text is None else json.loads(text)


class Page(ApiReply, Generic[T]):
    items: list[T]
    total: int
    next: str | None
    """Pass this as `after` for the next page."""


class MeasuredPage(Page[T], Generic[T]):
    measured: bool
    """False if no operation has been reported, so that an empty list says nothing."""


class DeadLetterView(ApiReply):
    id: str
    run_id: str
    run_name: str | None
    trace_id: str | None
    span_id: str | None
    kind: str
    reason: str
    stage: str | None
    agent: str | None
    service: str | None
    version: str | None
    error: str | None
    fingerprint: str
    at: float
    resolved_at: float | None
    resolved_by: str | None
    note: str | None
    redriven_at: float | None
    redriven_by: str | None

    @classmethod
    def of(cls, letter: DeadLetter) -> Self:
        fields = _fields(letter) | {"at": letter.at_ns / SECOND}
        if cls is not DeadLetterView:
            fields |= {"input": _parsed(letter.input), "attempts": _parsed(letter.attempts) or []}
            fields["job_input"] = _parsed(letter.job_input)
        return cls.model_validate(fields)


class WholeDeadLetter(DeadLetterView):
    job_input: Any
    job_input_fault: str | None
    """Why `job_input` is missing, or is not what went in."""
    input: Any
    """The stage's, or the span's."""
    attempts: list[dict[str, Any]]
    """Each has the fields of `killcord.protocol.recovery_api.Failure`."""


class Pattern(ApiReply):
    fingerprint: str
    pattern: str
    """The error, with its particulars left out."""
    count: int
    first_at: float
    last_at: float
    versions: dict[str, int]
    """The ten that have the most."""
    example: DeadLetterView
    """The latest."""


class Happening(ApiReply):
    """An attempt, a lookup, a late receipt or a person's decision."""

    kind: str
    outcome: str | None
    """None while in flight, when `ended_at` is the end of its lease."""
    receipt: str | None
    error: str | None
    generation: int | None
    run_id: str
    agent: str | None
    trace_id: str | None
    span_id: str | None
    started_at: float
    ended_at: float
    by: str | None
    note: str | None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls.model_validate(_fields(entry.origin, entry))


class OperationView(ApiReply):
    id: str
    name: str | None
    key: str | None
    tenant: str | None
    run_id: str
    trace_id: str | None
    stage: str | None
    agent: str | None
    service: str | None
    version: str | None
    state: str
    words: str
    """Its state for a person: "Shipping label awaiting confirmation"."""
    params: Any
    receipts: list[str]
    attempts: int
    started_at: float
    unknown_since_at: float | None
    age_seconds: float | None
    """Of an unknown outcome."""
    settled_at: float | None
    decided_by: str | None
    decision_note: str | None
    correctable: str | None
    """The id of a person's "not done". Send it as `corrects`, with a receipt, if they were wrong."""
    compensates: str | None
    compensated: bool
    irreversible: bool
    history: list[Happening]
    """The latest 20, oldest first."""

    @classmethod
    def of(cls, operation: StoredOperation, now: int) -> Self:
        record, intent = operation.record(), operation.intent
        state = "compensated" if record.compensated else record.state
        words = in_words((intent.label if intent else None) or record.name or "Operation", state)
        if record.duplicates:
            words += f" ({len(record.receipts)} receipts for one operation)"
        entries = [*operation.timeline(), *filter(None, [operation.in_flight])]
        since = record.unknown_since_ns
        return cls.model_validate(
            _fields(record)
            | {
                "words": words,
                "correctable": operation.correctable,
                "params": _parsed(intent.params) if intent else None,
                "age_seconds": None if since is None else max(now - since, 0) / SECOND,
                "irreversible": bool(intent and intent.irreversible),
                "history": [Happening.of(entry) for entry in entries[-20:]],
            }
        )


class SpanPlace(ApiReply):
    trace_id: str | None
    span_id: str
    at: float


class ToLookUp(ApiReply):
    id: str
    name: str | None
    key: str | None
    tenant: str | None
    run_id: str
    trace_id: str | None
    service: str | None
    version: str | None
    started_at: float
    generation: int
    undoes: str | None
    params: Any
    kinds: list[str]
    """What `params` held that JSON does not have."""
    is_tool: bool
    arguments_in: SpanPlace | None
    """Of a tool's call: the span that has its arguments."""
    listed_at: float
    ready: bool
    """A lookup may begin."""
    conclusive: bool
    """The lease and the lag are over, so finding nothing shows that nothing happened."""

    @classmethod
    def of(cls, operation: StoredOperation, lag: float | None, now: int) -> Self:
        intent, conclusive = operation.intent, reconciling.is_conclusive(operation, lag, now)
        spans = (span for span in operation.tool_spans if span.use.arguments == (operation.arguments or ""))
        places = ({"trace_id": s.origin.trace_id, "span_id": s.span_id, "at": s.started_ns / SECOND} for s in spans)
        return cls.model_validate(
            _fields(operation.record())
            | {
                "generation": operation.generation,
                "undoes": intent and intent.undoes_receipt,
                "params": intent and _parsed(intent.params),
                "kinds": intent.kinds if intent else [],
                "is_tool": bool(operation.tool_spans),
                "arguments_in": next(places, None),
                "listed_at": now / SECOND,
                # A tool's retry whose span is still on its way would make the effect found now look like a second.
                "ready": conclusive or not (operation.tool_spans or operation.in_flight),
                "conclusive": conclusive,
            }
        )


class ApprovalView(ApiReply):
    id: str
    operation_id: str
    run_id: str
    name: str
    key: str
    agent: str | None
    service: str | None
    scope: str
    params: Any
    digest: str
    state: str
    requested_at: float
    valid_for: float
    decided_at: float | None
    decided_by: str | None
    note: str | None
    expires_at: float | None

    @classmethod
    def of(cls, approval: ApprovalRecord) -> Self:
        times = {"requested_at": approval.received_ns / SECOND, "valid_for": approval.valid_ns / SECOND}
        return cls.model_validate(_fields(approval) | times | {"params": _parsed(approval.params)})


class StageView(ApiReply):
    name: str
    key: str
    agent: str | None
    state: str
    words: str
    plan: int
    failed_attempts: int
    degraded_to: str | None
    error: str | None
    started_at: float
    ended_at: float | None
    dead_letter: str | None

    @classmethod
    def of(cls, stage: StoredStage) -> Self:
        fields = _fields(stage, stage.record) | {"words": in_words(stage.record.name, stage.record.state)}
        if cls is not StageView:
            fields |= {name: _parsed(getattr(stage, name)) for name in ("input", "result", "failures")}
        return cls.model_validate(fields)


class WholeStage(StageView):
    tenant: str | None
    input: Any
    kinds: dict[str, list[str]]
    """By argument, what it held that JSON does not have."""
    result: Any
    failures: list[dict[str, Any]]


class Progress(ApiReply):
    run_id: str
    summary: str
    """"Part reservation confirmed; shipping label awaiting confirmation"."""
    confirmed: list[str]
    uncertain: list[str]
    plan: int
    degraded: bool
    verified: bool | None
    stages: list[StageView]
    operations: list[OperationView]
    approvals: list[ApprovalView]
    dead_letters: list[WholeDeadLetter]
    truncated: bool
    """Some list has only its latest entries."""


_WORDS = {
    "pending": "under way",
    "unknown": "awaiting confirmation",
    "retryable": "not done yet",
    "rejected": "refused",
    "not_done": "not done",
    "compensated": "undone",
    "running": "under way",
    "degraded": "done in part",
    "superseded": "replanned",
}


def in_words(name: str, state: str) -> str:
    subject = name.replace("_", " ")
    return f"{subject[:1].upper()}{subject[1:]} {_WORDS.get(state, state)}"
