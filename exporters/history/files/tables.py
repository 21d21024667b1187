"""History's tables. A ledger record's fields become columns by rule, so that a new field needs no change here."""

from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args

import msgspec

from killcord.budgets import records as budgets
from killcord.recovery import records as recovery
from killcord.storage import decisions
from killcord.storage.queues.outbox import Record
from killcord.storage.tables.columns import (
    BOOLEAN,
    DATE,
    FLOAT,
    INT64,
    TEXT,
    TIME,
    ColumnType,
    arrow_schema,
    list_of,
    map_of,
)
from killcord.storage.tables.span_schema import SPANS

_TYPES: dict[Any, ColumnType] = {
    str: TEXT,
    int: INT64,
    float: FLOAT,
    bool: BOOLEAN,
    list[str]: list_of(TEXT),
    dict[str, str]: map_of(TEXT, TEXT),
    dict[str, int]: map_of(TEXT, INT64),
}
_DURATIONS = {"agent_ns", "elapsed_ns", "limit_ns", "recovery_ns", "valid_ns"}
_TIMES = {"at_ns": "created_at", "unknown_since_ns": "unknown_since"}

BOOKKEEPING = {"_key": INT64, "_batch": INT64, "_revises": BOOLEAN}
"""A hash of the id, the batch that brought the row, and whether an earlier file may hold an older state of it."""
REPEATS = "_repeats"
"""True for a span or call that came too late for the ledger to know whether history already has it."""


class Column(NamedTuple):
    field: str
    name: str
    type: ColumnType


@dataclass(frozen=True)
class Table:
    name: str
    record: type[Record] | None = None
    id_column: str = ""
    unresolved: tuple[str, tuple[str | None, ...]] | None = None
    """A column, and the values in it that keep a row past its retention."""

    @cached_property
    def columns(self) -> list[Column]:
        fields = msgspec.structs.fields(self.record) if self.record else ()
        return [self._column(field.name, field.type) for field in fields]

    @cached_property
    def types(self) -> dict[str, ColumnType]:
        """Of every stored column, by its name."""
        if not self.record:
            return SPANS
        columns = {column.name: column.type for column in self.columns}
        # The day is stored, not computed by the view, so that a filter on it can skip files.
        return columns | ({"day": DATE} if "started_at" in columns else {}) | BOOKKEEPING

    @cached_property
    def schema(self) -> Any:
        return arrow_schema(self.types)

    def _column(self, field: str, annotation: Any) -> Column:
        if field.endswith("_ns") and field not in _DURATIONS:
            return Column(field, _TIMES.get(field, field.removesuffix("_ns") + "_at"), TIME)
        if isinstance(annotation, UnionType):
            (annotation,) = set(get_args(annotation)) - {NoneType}
        return Column(field, {"id": self.id_column, "deleted": "_deleted"}.get(field, field), _TYPES[annotation])


TABLES = {
    table.name: table
    for table in (
        Table("spans"),
        Table(budgets.CALLS, budgets.CallRecord, "call_id"),
        Table(budgets.RUNS, budgets.RunRecord, "run_id", ("state", ("running",))),
        Table(budgets.DELIVERIES, budgets.DeliveryRecord, "delivery_id", ("ending", ("running",))),
        Table(budgets.ACCOUNTS, budgets.AccountRecord, "account_id"),
        Table(recovery.OPERATIONS, recovery.OperationRecord, "operation_id", ("state", ("unknown", "pending"))),
        Table(recovery.ATTEMPTS, recovery.AttemptRecord, "attempt_id"),
        Table(recovery.DEAD_LETTERS, recovery.DeadLetter, "dead_letter_id", ("resolved_at", (None,))),
        Table(recovery.APPROVALS, recovery.ApprovalRecord, "approval_id", ("state", ("pending",))),
        Table(recovery.STAGES, recovery.StageRecord, "stage_id"),
        Table(decisions.TOPIC, decisions.DecisionRecord, "decision_id"),
        Table(recovery.RUN_RESULTS, recovery.RunResult, "run_id"),
    )
}
