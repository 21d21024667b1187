"""A span's columns in history, which the collector fills and the exporters store."""

from killcord.storage.tables.columns import INT32, JSON, SHARED, TEXT, TIME, UINT32, UINT64, list_of, struct_of

CELERY_ACTION, CELERY_ID = "celery.action", "messaging.message.id"
TEMPORAL_EXECUTION, TEMPORAL_ID = "temporalRunID", "temporalWorkflowID"
"""Of each pair, the first shows that a span is a worker's, and the second is then its run's id."""

EVENT = struct_of({"name": TEXT, "time": TIME, "time_ns": UINT64, "attributes": JSON, "dropped_attributes": UINT32})
LINK = struct_of(
    {
        "trace_id": TEXT,
        "span_id": TEXT,
        "trace_state": TEXT,
        "flags": UINT32,
        "attributes": JSON,
        "dropped_attributes": UINT32,
    }
)
SPANS = {
    "trace_id": TEXT,
    "span_id": TEXT,
    "parent_span_id": TEXT,
    "run_id": SHARED,
    "name": TEXT,
    "kind": INT32,
    "service": SHARED,
    "version": SHARED,
    "started_at": TIME,
    "started_ns": UINT64,
    "ended_ns": UINT64,
    "status": INT32,
    "status_message": TEXT,
    "attributes": JSON,
    "events": list_of(EVENT),
    "links": list_of(LINK),
    "resource": SHARED,
    "resource_details": SHARED,
    "scope": SHARED,
    "scope_version": SHARED,
    "scope_details": SHARED,
    "trace_state": TEXT,
    "flags": UINT32,
    "dropped_attributes": UINT32,
    "dropped_events": UINT32,
    "dropped_links": UINT32,
    "received_at": TIME,
}
