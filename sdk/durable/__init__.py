"""Checkpointed stages, and side effects that happen once.

Names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from killcord.durable._operations.api import Approval, operation
    from killcord.durable._operations.compensation import Undo, compensate
    from killcord.durable._operations.lookups import Operation
    from killcord.durable._stages.api import stage
    from killcord.durable._stages.definition import Attempt, Gap, attempt
    from killcord.durable._values.encoding import Params
    from killcord.durable._verification import verify
    from killcord.durable.errors import ApprovalRequired, OutcomeUnknown, Rejected, Retryable, StageFailed
    from killcord.errors import Conflict

_HOMES = {
    "Approval": "_operations.api",
    "ApprovalRequired": "errors",
    "Attempt": "_stages.definition",
    "Conflict": "_caller",
    "Gap": "_stages.definition",
    "Operation": "_operations.lookups",
    "OutcomeUnknown": "errors",
    "Params": "_values.encoding",
    "Rejected": "errors",
    "Retryable": "errors",
    "StageFailed": "errors",
    "Undo": "_operations.compensation",
    "attempt": "_stages.definition",
    "compensate": "_operations.compensation",
    "operation": "_operations.api",
    "stage": "_stages.api",
    "verify": "_verification",
}

__all__ = [
    "Approval",
    "ApprovalRequired",
    "Attempt",
    "Conflict",
    "Gap",
    "Operation",
    "OutcomeUnknown",
    "Params",
    "Rejected",
    "Retryable",
    "StageFailed",
    "Undo",
    "attempt",
    "compensate",
    "operation",
    "stage",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
