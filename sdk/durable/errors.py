"""What stages and operations raise, and what your functions raise to them."""

from killcord.errors import KillcordError


class Rejected(KillcordError):
    """The effect did not happen, and trying again would not help. Raise it from `perform` when that is certain."""


class Retryable(KillcordError):
    """Nothing happened, and another try may work. Raise it from `perform` or from a stage."""


class OutcomeUnknown(KillcordError):
    """The effect may have happened, and nothing here can tell. It waits for a person."""

    def __init__(self, message: str, operation_id: str = "") -> None:
        super().__init__(message)
        self.operation_id = operation_id


class ApprovalRequired(KillcordError):
    """Nothing was attempted. Call again once an operator has granted the approval."""

    def __init__(self, message: str, approval_id: str = "") -> None:
        super().__init__(message)
        self.approval_id = approval_id


class StageFailed(KillcordError):
    """The stage gave no valid result, and is a dead letter."""

    def __init__(self, message: str, reason: str = "", dead_letter: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.dead_letter = dead_letter
