"""What the ending of a delivery does to its run's dead letters. The caller holds the run's lock."""

from killcord.recovery.dead_letters import filing, redrives
from killcord.recovery.dead_letters.filing import AUTOMATIC, WORKER_LOST, AboutRun
from killcord.recovery.ids import digest
from killcord.recovery.records import DeadLetter
from killcord.storage.database import Tx

_RESUMED = "The run was resumed, and completed."
_RETRIED = "The run was delivered again."


def failed(
    tx: Tx, run: AboutRun, reason: str, agent: str | None, error: str | None, at_ns: int, needed_person: bool
) -> None:
    """A run that fails again keeps its dead letter, unless that was re-driven or belongs to another version."""
    letter = filing.draft(tx, run, digest(run.id, at_ns), "failure", reason, agent, error)
    letter.at_ns = at_ns
    for earlier in filing.open_of(tx, run.id, "failure"):
        if earlier.redriven_ns is not None:
            continue
        if _is_own(earlier, run, needed_person):
            letter.id = earlier.id
        else:
            filing.resolve(tx, earlier, AUTOMATIC, _RETRIED)
    filing.mark_redelivered(tx, run.id, filing.open_of(tx, run.id, "stage"), False)
    filing.file(tx, letter)


def went_on(tx: Tx, run: AboutRun, state: str, began_ns: int, needed_person: bool) -> None:
    """The run is not dead after all. If no person had to help, it no longer counts as having been."""
    if not tx.row("SELECT 1 FROM dead_letters WHERE run_id = ? LIMIT 1", (run.id,)):
        return
    got_past = []
    for letter in (*filing.open_of(tx, run.id, "failure"), *filing.open_of(tx, run.id, "kill")):
        # One agent's kill does not end a delivery, so it is still news when that delivery ends.
        if letter.kind == "failure" or letter.received_ns <= began_ns:
            filing.resolve(tx, letter, AUTOMATIC, _RESUMED if state == "completed" else _RETRIED)
            got_past += [filing.require(tx, letter.id)] if letter.kind == "failure" else []
    stages = [letter for letter in filing.of_run(tx, run.id, "stage") if not letter.deleted]
    redone = [letter for letter in stages if letter.resolved_by == AUTOMATIC and letter.at_ns <= began_ns]
    got_past += redone if got_past else [letter for letter in redone if (letter.resolved_ns or 0) >= began_ns]
    if state == "will_retry":
        got_past += [letter for letter in stages if filing.is_open(letter)]
    if not needed_person and all(letter.redriven_ns is None for letter in got_past):
        filing.mark_redelivered(tx, run.id, [letter for letter in got_past if _is_own(letter, run, False)], True)
    if state == "completed":
        redrives.completed(tx, run.id)
        filing.mark_redelivered(tx, run.id, filing.open_of(tx, run.id, "stage"), False)


def revived(tx: Tx, run_id: str) -> None:
    lost = [letter for letter in filing.open_of(tx, run_id, "failure") if letter.reason == WORKER_LOST]
    filing.withdraw(tx, run_id, lost, "Its worker was alive.")


def _is_own(letter: DeadLetter, run: AboutRun, needed_person: bool) -> bool:
    """Whether the run's present version answers for it. Only a queue takes over from another version's lost worker."""
    return letter.version in (None, run.version) or (letter.reason == WORKER_LOST and not needed_person)
