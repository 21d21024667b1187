"""Checkpointed stages, and side effects that happen once."""

from killcord.durable._operations.api import Approval, operation
from killcord.durable._operations.compensation import Undo, compensate
from killcord.durable._operations.lookups import Operation
from killcord.durable._stages.api import stage
from killcord.durable._stages.definition import Attempt, Gap, attempt
from killcord.durable._values.encoding import Params
from killcord.durable._verification import verify
from killcord.durable.errors import ApprovalRequired, OutcomeUnknown, Rejected, Retryable, StageFailed
from killcord.errors import Conflict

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
