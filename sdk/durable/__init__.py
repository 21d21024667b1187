"""Checkpointed stages, and side effects that happen once.

Names load on first use, so that the sidecar can import `wire` without the shim.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from killcord.durable.compensation import Undo, compensate
    from killcord.durable.definitions import Attempt, Gap, attempt
    from killcord.durable.errors import ApprovalRequired, OutcomeUnknown, Rejected, Retryable, StageFailed
    from killcord.durable.lookups import Operation
    from killcord.durable.operations import Approval, operation
    from killcord.durable.stages import stage
    from killcord.durable.values import Params
    from killcord.durable.verification import verify
    from killcord.errors import Conflict

_HOMES = {
    "Approval": "operations",
    "ApprovalRequired": "errors",
    "Attempt": "definitions",
    "Conflict": "callers",
    "Gap": "definitions",
    "Operation": "lookups",
    "OutcomeUnknown": "errors",
    "Params": "values",
    "Rejected": "errors",
    "Retryable": "errors",
    "StageFailed": "errors",
    "Undo": "compensation",
    "attempt": "definitions",
    "compensate": "compensation",
    "operation": "operations",
    "stage": "stages",
    "verify": "verification",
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
