"""Turns what happens to runs into dead letters and events, in the same transaction."""

import uuid
from typing import Any

from killcord.budgets.records import RunRecord
from killcord.protocol.budget_api import Kill, OpenRun, Reason
from killcord.protocol.recovery_api import REPLAY_TAG
from killcord.recovery import metrics
from killcord.recovery.dead_letters import endings, filing, inputs, nesting, redrives
from killcord.storage.database import Tx
from killcord.storage.queues import events

_REASONS = {"OutcomeUnknown": "outcome_unknown", "ApprovalRequired": "approval_required"}
"""The errors that a person has to deal with. A shim pauses on the second, but a span may report it as an error."""
_FOR_THE_ACCOUNT = " Other runs that the account stops get no dead letter: `killcord budgets refused` lists them."


class DeadLetterObserver:
    def given(self, tx: Tx, opening: OpenRun) -> None:
        inputs.keep(tx, opening.id, inputs.StoredInput(opening.input, opening.input_kinds, opening.input_fault))
        # A workflow's input is sent in the background, and its first activity may have been killed by then.
        for letter in filing.all_open(tx, opening.id) if opening.paused else ():
            if not inputs.StoredInput.of(letter):
                filing.file(tx, letter)

    def done(self, tx: Tx, run_id: str) -> None:
        inputs.forget(tx, run_id)

    def stood_in(self, tx: Tx, dead_id: str, delivered_ns: int, run: RunRecord) -> None:
        redrives.done_elsewhere(tx, dead_id, delivered_ns, run.id, run.received_ns)

    def completed_inside(self, tx: Tx, run: RunRecord, outer_ids: list[str]) -> None:
        redrives.redone_inside(tx, outer_ids, run.id, run.name, run.received_ns)

    def died_inside(self, tx: Tx, run_id: str, outer_ids: list[str]) -> None:
        nesting.note(tx, run_id, outer_ids)

    def killed(self, tx: Tx, run: RunRecord, kill: Kill) -> None:
        about = {"run_id": run.id, "run_name": run.name, "service": run.service, "version": run.version}
        events.emit(tx, "run.killed", about | {"trace_id": run.trace_id} | kill.model_dump(mode="json"))
        agent = None if kill.reason is Reason.OPERATOR else kill.agent or kill.by
        error = kill.message + (_FOR_THE_ACCOUNT if run.kill_account else "")
        filing.file(tx, filing.draft(tx, run, uuid.uuid4().hex, "kill", kill.reason.value, agent, error))

    def nearly_spent(self, tx: Tx, account: dict[str, Any]) -> None:
        events.emit(tx, "budget.nearly_spent", account)

    def failed(self, tx: Tx, run: RunRecord, agent: str | None, needed_person: bool) -> None:
        if REPLAY_TAG not in run.tags:
            reason = _REASONS.get((run.error or "").partition(":")[0], "unhandled_error")
            reason = filing.WORKER_LOST if run.state == "lost" else reason
            endings.failed(tx, run, reason, agent, run.error, run.ended_ns or tx.now, needed_person)

    def went_on(self, tx: Tx, run: RunRecord, began_ns: int, needed_person: bool) -> None:
        endings.went_on(tx, run, run.state, began_ns, needed_person)

    def revived(self, tx: Tx, run: RunRecord) -> None:
        endings.revived(tx, run.id)

    def withdrawn(self, tx: Tx, run: RunRecord) -> None:
        filing.withdraw(tx, run.id, filing.of_run(tx, run.id, "failure"), "It was part of another run.")

    def outdated(self, tx: Tx, run_id: str, failed_ns: list[int]) -> None:
        letters = (letter for letter in filing.of_run(tx, run_id, "failure") if letter.at_ns in failed_ns)
        untouched = [one for one in letters if one.resolved_by in (None, filing.AUTOMATIC) and not one.redriven_ns]
        filing.withdraw(tx, run_id, untouched, "Later spans have shown more of the run.")

    def recovered(self, tx: Tx, service: str, duration_ns: int, needed_person: bool, sign: int) -> None:
        for measure, labels, amount in metrics.of_recovery(service, duration_ns, needed_person):
            tx.count(measure.name, tuple(label or "" for label in labels), sign * amount)
