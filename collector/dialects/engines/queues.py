"""Celery's and Temporal's spans. Each names its task or workflow, and that is its run."""

import re
from typing import Any

from killcord.collector.dialects import attributes
from killcord.collector.dialects.engines import errors
from killcord.collector.dialects.model import EngineFacts, Role, TraceSpan
from killcord.collector.dialects.values import short
from killcord.storage.tables.span_schema import CELERY_ACTION, CELERY_ID, TEMPORAL_EXECUTION, TEMPORAL_ID

_CELERY_ENDINGS = {
    "SUCCESS": "completed",
    "IGNORED": "completed",
    "RETRY": "will_retry",
    # The span does not say whether the message went back to its queue.
    "REJECTED": "will_retry",
    "FAILURE": "failed",
    "REVOKED": "failed",
}
_RETRY_IN = re.compile(r"Retry (?:in \S+s|at \S+ \S+): ")


def read(span: TraceSpan, sent: Any, name: str) -> None:
    """`sent` is the OTLP span. One that names another run is only a span of that run."""
    found = attributes.scalars(sent.attributes)
    is_celery = CELERY_ACTION in found
    at_work = found[CELERY_ACTION] == "run" if is_celery else TEMPORAL_EXECUTION in found
    job = short(found.get(CELERY_ID if is_celery else TEMPORAL_ID, ""))
    if not (at_work and job):
        span.engine = EngineFacts(Role.SENDS)
    elif span.run in (None, job):
        span.run = job
        span.engine = (_celery if is_celery else _temporal)(span, found, name, errors.raised(sent))


def _celery(span: TraceSpan, found: dict[str, str], name: str, raised: str | None) -> EngineFacts:
    state = found.get("celery.state", "")
    ending = _CELERY_ENDINGS.get(state) or ("failed" if span.error else "completed")
    reason = errors.from_repr(_RETRY_IN.sub("", found.get("celery.retry.reason", ""), 1))
    span.error = None if ending == "completed" else raised or reason or span.error or f"The task's state is {state}."
    span.name = short(found.get("celery.task_name", name))
    return EngineFacts(Role.DELIVERY, ending)


def _temporal(span: TraceSpan, found: dict[str, str], name: str, raised: str | None) -> EngineFacts:
    action, _, subject = name.partition(":")
    span.name = subject if action in ("RunWorkflow", "CompleteWorkflow") else None
    if action == "RunActivity":
        span.error = span.error and (raised or span.error)
        part = short(found.get("temporalActivityID", subject))
        return EngineFacts(Role.DELIVERY, "will_retry" if span.error else "completed", part)
    # `TracingInterceptor` marks a workflow's start and end with spans of no length, and sets no status on them.
    if action == "CompleteWorkflow" or (action == "RunWorkflow" and span.end > span.start):
        span.error = raised or span.error
        return EngineFacts(Role.ENDS, "failed" if span.error else "completed")
    return EngineFacts(Role.WITHIN)
