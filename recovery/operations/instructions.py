"""What an operation's state asks of the next worker."""

from killcord.protocol.recovery_api import AttemptTerms, Instruction
from killcord.recovery.operations.model import Entry, StoredOperation
from killcord.storage.database import SECOND

_USUAL = AttemptTerms()


def instruction_for(operation: StoredOperation, now: int, lease: float = 0) -> Instruction:
    """Here "perform" means only that nothing has happened yet. `lease` is the lease of a possible next attempt."""
    standing = operation.standing()
    instruction = Instruction(next="perform", id=operation.id, generation=operation.generation)
    if standing.receipts:
        instruction.next, instruction.receipt = "done", standing.receipts[0]
    elif operation.in_flight:
        instruction.next = "wait"
    elif standing.doubts:
        instruction.next = "look"
        instruction.absent_in = max(max(map(absent_after, standing.doubts)) - now, 0) / SECOND
        # The window opened with the first request that the system may have seen, and must outlast the next.
        instruction.may_resend = now + lease * SECOND < min(
            attempt.idempotent_until_ns for attempt in operation.attempts
        )
    return instruction


def absent_after(attempt: Entry) -> int:
    """An attempt reported by a span declared no terms, and gets the usual ones."""
    return attempt.absent_after_ns or attempt.received_ns + round((_USUAL.lease + _USUAL.lag) * SECOND)
