"""Why the ledger refuses an operator's request."""

from datetime import UTC, datetime

from killcord.storage.database import SECOND


class NotFound(Exception):
    """The ledger has nothing by that id."""


class AlreadyDecided(Exception):
    """Someone else decided first, or the state has changed since the operator saw it."""


def told(subject: str, what: str, by: str | None, at_ns: int | None, note: str | None) -> str:
    """ "Approval a1 was already denied by ops at 2027-01-02 03:04:05 UTC, with the note 'Too dear'." """
    when = datetime.fromtimestamp((at_ns or 0) // SECOND, UTC)
    noted = f", with the note {note!r}" if note else ""
    return f"{subject} was already {what} by {by} at {when:%Y-%m-%d %H:%M:%S} UTC{noted}."
