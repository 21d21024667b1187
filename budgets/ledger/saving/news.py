"""What has happened to runs in one unit of work, and telling an observer of it once they are saved."""

from collections.abc import Collection, Mapping

from killcord.budgets.ledger.saving import outcomes
from killcord.budgets.ledger.saving.observer import Replay, RunObserver
from killcord.budgets.ledger.stored.accounts import StoredKill, StoredRun
from killcord.storage.database import Tx

_GOES_ON = ("completed", "paused", "will_retry")


class News:
    def __init__(self) -> None:
        self.kills: list[tuple[StoredRun, StoredKill]] = []
        self.revived: list[StoredRun] = []
        self.replays: list[Replay] = []
        self.failures: list[StoredRun] = []

    def tell(self, tx: Tx, observer: RunObserver, gone: Collection[str]) -> None:
        """`gone` has the runs that have proved to be none."""
        for run in (*(run for run, _ in self.kills), *self.failures):
            if run.outer or run.parent:
                observer.died_inside(tx, run.id, list(run.outer))
        for run, kill in self.kills:
            observer.killed(tx, run.record(), kill.to_wire())
        for run in self.revived:
            observer.revived(tx, run.record())
        for late in self.replays:
            outcomes.replay(tx, late._replace(endings=[]) if late.run_id in gone else late, observer)
        for run in self.failures:
            if run.state in ("failed", "lost") and run.id not in gone:
                observer.failed(tx, run.record(), run.error_agent, run.needs_person)


def tell_ending(
    tx: Tx, observer: RunObserver, run: StoredRun, before: str, loaded: Mapping[str, StoredRun], *, gone: bool
) -> None:
    """The run has come to a new ending, from the state `before`."""
    state, was_dead = run.state, before in ("failed", "lost", "killed")
    if gone:
        if was_dead:
            observer.withdrawn(tx, run.record(deleted=True))
    elif state in _GOES_ON and (was_dead or run.resumable or state == "will_retry"):
        last = outcomes.deciding(run) or run.deliveries[-1]
        began_ns = tx.now + 1 if (last.implied or last.seen) and was_dead else last.received_ns
        observer.went_on(tx, run.record(), began_ns, last.needed_person or run.needs_person)
    if run.has_input and state == "completed":
        observer.done(tx, run.id)
    if run.outer and state == "completed":
        around = (outer for outer_id in run.outer if (outer := loaded.get(outer_id)))
        helped = [one.id for one in around if one.needs_person or any(d.needed_person for d in one.deliveries)]
        if helped:
            observer.completed_inside(tx, run.record(), helped)
        sender = loaded.get(next(reversed(run.outer)))
        if sender and sender.needs_person and not sender.running and sender.deliveries:
            observer.stood_in(tx, sender.id, sender.deliveries[-1].received_ns, run.record())
