"""How other parts learn what happens to runs, inside the transaction in which it happens."""

from typing import Any, NamedTuple, Protocol

from killcord.budgets.records import RunRecord
from killcord.protocol.budget_api import Kill, OpenRun
from killcord.storage.database import Tx


class Replay(NamedTuple):
    """Endings that spans have shown late, or several at once."""

    run_id: str
    outdated: list[int]
    """The times of the failures that were told in the wrong order."""
    endings: list[tuple[RunRecord, str | None, bool]]
    """In their true order: the run as each left it, the agent to blame, and whether it took a person."""


class RunObserver(Protocol):
    def given(self, tx: Tx, opening: OpenRun) -> None:
        """A run is being opened with its job's input."""

    def done(self, tx: Tx, run_id: str) -> None:
        """A run that was given an input has completed."""

    def stood_in(self, tx: Tx, dead_id: str, delivered_ns: int, run: RunRecord) -> None:
        """A run has completed that was sent from a dead one, which was last delivered at that time."""

    def completed_inside(self, tx: Tx, run: RunRecord, outer_ids: list[str]) -> None:
        """A run has completed inside these, or as their job. A person has brought each of them back."""

    def died_inside(self, tx: Tx, run_id: str, outer_ids: list[str]) -> None:
        """A run has failed or been killed inside these, or as their job. The outermost is first."""

    def killed(self, tx: Tx, run: RunRecord, kill: Kill) -> None:
        """An enforced kill of the run or, when `kill.agent` is set, of one agent in it."""

    def nearly_spent(self, tx: Tx, account: dict[str, Any]) -> None:
        """A shared account has passed its budget's `warn_at`, for the first time in its window."""

    def failed(self, tx: Tx, run: RunRecord, agent: str | None, needed_person: bool) -> None:
        """The run ended in the unhandled error `run.error`, or its worker was lost. It was not killed."""

    def went_on(self, tx: Tx, run: RunRecord, began_ns: int, needed_person: bool) -> None:
        """A delivery has completed, paused or is to be retried, in a run that may have been dead before it began."""

    def revived(self, tx: Tx, run: RunRecord) -> None:
        """The worker that was taken for lost is alive."""

    def withdrawn(self, tx: Tx, run: RunRecord) -> None:
        """What seemed to be a failed run has proved to be no run."""

    def outdated(self, tx: Tx, run_id: str, failed_ns: list[int]) -> None:
        """The run's failures at these times are about to be told again, in their true order."""

    def recovered(self, tx: Tx, service: str, duration_ns: int, needed_person: bool, sign: int) -> None:
        """A delivery has got past a broken one. A sign of -1 takes that back."""
