"""What happens by the sidecar's own clock: leases end, and what is no longer live is let go."""

from collections.abc import Callable
from functools import partial

import msgspec

from killcord.recovery.operations import store
from killcord.recovery.operations.model import StoredOperation
from killcord.recovery.operations.store import Operations
from killcord.storage.cleanup.sweeping import sweep, when_due
from killcord.storage.database import DAY, Database, Lock, Tx

_LOOK_AGAIN = 7 * DAY
_HAS_OPEN_LETTER = "SELECT 1 FROM dead_letters WHERE run_id = ? AND kind IN ({}) AND is_open = 1 LIMIT 1".format(
    "'kill', 'failure', 'span', 'stage', 'verification'"
)
_HAS_UNKNOWN = (
    "SELECT 1 FROM run_operations JOIN operations ON operations.id = operation_id "
    "WHERE run_id = ? AND unknown_ns IS NOT NULL LIMIT 1"
)
_HAS_PENDING_APPROVAL = "SELECT 1 FROM approvals WHERE run_id = ? AND keep_until_ns + 0 IS NULL LIMIT 1"


def steps(db: Database) -> list[Callable[[], bool]]:
    """Each does one slice of what is due in one table, and returns whether there may be more."""
    works: dict[tuple[str, str], Callable[[Tx, list[str]], object]] = {
        ("run_results", "keep_until_ns"): _forget_runs,
        ("dead_letters", "keep_until_ns"): _forget_letters,
        ("operations", "due_ns"): _review_operations,
        ("approvals", "keep_until_ns"): _forget_approvals,
        **{(table, "keep_until_ns"): partial(_forget, table) for table in ("job_inputs", "redrives", "dead_inside")},
    }
    return when_due(db, {place: partial(sweep, db, *place, work) for place, work in works.items()})


def _forget_approvals(tx: Tx, ids: list[str]) -> None:
    tx.rows_in("DELETE FROM approvals WHERE keep_until_ns <= ? AND id IN ({}) RETURNING id", ids, (tx.now,))


def _unresolved(tx: Tx, run_id: str) -> bool:
    return any(tx.row(query, (run_id,)) for query in (_HAS_OPEN_LETTER, _HAS_UNKNOWN, _HAS_PENDING_APPROVAL))


def _forget(table: str, tx: Tx, due: list[str]) -> list[str]:
    """Delete these runs' rows, and say which. They stay for as long as anything of the run waits for a person."""
    tx.lock(Lock.RUN, due)
    still_due, gone = "WHERE id = ? AND keep_until_ns <= ?", []
    for run_id in due:
        if _unresolved(tx, run_id):
            tx.execute(f"UPDATE {table} SET keep_until_ns = ? {still_due}", (tx.now + _LOOK_AGAIN, run_id, tx.now))
        elif tx.execute(f"DELETE FROM {table} {still_due}", (run_id, tx.now)):
            gone.append(run_id)
    return gone


def _forget_runs(tx: Tx, due: list[str]) -> None:
    for run_id in _forget("run_results", tx, due):
        tx.execute("DELETE FROM stages WHERE run_id = ?", (run_id,))


def _forget_letters(tx: Tx, ids: list[str]) -> None:
    """The one that a run is counted under stays while others are open, so that the run is not counted again."""
    due = "SELECT id, run_id, is_first FROM dead_letters WHERE keep_until_ns <= ? AND id IN ({})"
    for letter_id, run_id, is_first in tx.rows_in(due, ids, (tx.now,)):
        if is_first and tx.row(_HAS_OPEN_LETTER, (run_id,)):
            tx.execute("UPDATE dead_letters SET keep_until_ns = ? WHERE id = ?", (tx.now + _LOOK_AGAIN, letter_id))
        else:
            tx.execute("DELETE FROM dead_letters WHERE id = ? AND is_open = 0", (letter_id,))


def _review_operations(tx: Tx, ids: list[str]) -> None:
    store.lock(tx, ids)
    rows = tx.rows_in("SELECT state FROM operations WHERE due_ns <= ? AND id IN ({})", ids, (tx.now,))
    due = [store.decode(state) for (state,) in rows]
    Operations(tx, [operation.id for operation in due if operation.in_flight]).save()
    for operation in due:
        if not operation.in_flight:
            _retire(tx, operation)


def _retire(tx: Tx, operation: StoredOperation) -> None:
    """Keep the receipt of one of the shim's operations for good: to forget it would let its effect happen again."""
    runs = [
        run_id for (run_id,) in tx.rows("SELECT run_id FROM run_operations WHERE operation_id = ?", (operation.id,))
    ]
    in_use = "SELECT 1 FROM run_results WHERE id = ?"
    if any(tx.row(_HAS_OPEN_LETTER, (run_id,)) or tx.row(in_use, (run_id,)) for run_id in runs):
        tx.execute("UPDATE operations SET due_ns = ? WHERE id = ?", (tx.now + _LOOK_AGAIN, operation.id))
        return
    intent = operation.intent
    if intent is None or intent.remember_ns is not None:
        store.forget(tx, operation.id)
        return
    tx.execute("DELETE FROM run_operations WHERE operation_id = ?", (operation.id,))
    intent.params, intent.latest_repeats = "null", []
    for entry in operation.entries.values():
        entry.error = None
    state = msgspec.msgpack.encode(operation)
    tx.execute("UPDATE operations SET due_ns = NULL, state = ? WHERE id = ?", (state, operation.id))
