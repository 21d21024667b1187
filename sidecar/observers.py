"""Turns what happens to runs into dead letters and events, in the same transaction."""

import uuid

from killcord.budgets.records import RunRecord
from killcord.protocol.budget_api import Kill
from killcord.protocol.recovery_api import REPLAY_TAG
from killcord.recovery.dead_letters import filing
from killcord.recovery.ids import digest
from killcord.storage.database import Tx
from killcord.storage.queues import events

_WAITING = {"OutcomeUnknown": "outcome_unknown", "ApprovalRequired": "approval_required"}
"""The errors that leave a run waiting for a person, and the reason that each is given."""
_RESUMED = "The run was resumed, and completed."


class DeadLetterObserver:
    def killed(self, tx: Tx, run: RunRecord, kill: Kill) -> None:
        about = {"run_id": run.id, "run_name": run.name, "service": run.service, "version": run.version}
        events.emit(tx, "run.killed", about | {"trace_id": run.trace_id} | kill.model_dump(mode="json"))
        agent = None if kill.budget == "operator" else kill.agent or kill.by
        filing.file(tx, filing.draft(tx, run, uuid.uuid4().hex, "kill", kill.reason.value, agent, kill.message))

    def failed(self, tx: Tx, run: RunRecord, agent: str | None) -> None:
        if REPLAY_TAG not in run.tags:
            at_ns = run.ended_ns or tx.now
            earlier = filing.open_of(tx, run.id, "failure")
            reason = _WAITING.get((run.error or "").partition(":")[0], "unhandled_error")
            letter_id = earlier[0].id if earlier else digest(run.id, at_ns)
            letter = filing.draft(tx, run, letter_id, "failure", reason, agent, run.error)
            letter.at_ns = at_ns
            filing.file(tx, letter)

    def completed(self, tx: Tx, run: RunRecord) -> None:
        """A dead letter can be older than all that the ledger knows of its run."""
        for letter in (*filing.open_of(tx, run.id, "failure"), *filing.open_of(tx, run.id, "kill")):
            if letter.received_ns < run.received_ns:
                filing.resolve(tx, letter, filing.AUTOMATIC, _RESUMED)

    def recovered(self, tx: Tx, run: RunRecord) -> None:
        if run.deleted:
            filing.withdraw_failures(tx, run.id)
        else:
            filing.resolve_kinds(tx, run.id, ("kill", "failure"), _RESUMED)
