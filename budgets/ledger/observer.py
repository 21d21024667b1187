"""How other parts learn what happens to runs, inside the transaction in which it happens."""

from typing import Protocol

from killcord.budgets.records import RunRecord
from killcord.protocol.budget_api import Kill
from killcord.storage.database import Tx


class RunObserver(Protocol):
    def killed(self, tx: Tx, run: RunRecord, kill: Kill) -> None:
        """An enforced kill of the run or, when `kill.agent` is set, of one agent in it."""

    def failed(self, tx: Tx, run: RunRecord, agent: str | None) -> None:
        """The run ended in the unhandled error `run.error`, and was not killed."""

    def completed(self, tx: Tx, run: RunRecord) -> None:
        """A run with an id of its own has completed, and the ledger knows of no earlier failure or kill."""

    def recovered(self, tx: Tx, run: RunRecord) -> None:
        """A run that had failed or been killed has since completed, or (`run.deleted`) proved to be no run."""
