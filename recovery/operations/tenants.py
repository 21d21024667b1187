"""Which tenant an operation belongs to. A run may get its tenant late, and another tenant may reuse its id."""

from collections.abc import Iterator

from killcord.protocol import recovery_api
from killcord.protocol.budget_api import RunStatus
from killcord.recovery.ids import digest
from killcord.recovery.operations import store
from killcord.recovery.operations.model import StoredOperation
from killcord.recovery.operations.store import Operations
from killcord.storage.database import Tx


def of_run(run: RunStatus) -> str | None:
    return run.tags.get("tenant")


def contradict(one: str | None, other: str | None) -> bool:
    return bool(one and other and one != other)


def load_claimed(tx: Tx, run: RunStatus, request: recovery_api.Claim) -> tuple[Operations, str]:
    """The operation that a claim means, with its id: the tenant's, or one from before the run had a tenant."""
    tenant = request.tenant or of_run(run)
    usual, untagged = (digest(whose, request.name, request.key, request.revision) for whose in (tenant, None))
    if tenant is None or tenant != of_run(run):
        return Operations(tx, [usual]), usual
    store.lock(tx, [usual, untagged])
    early = store.read(tx, untagged)
    chosen = untagged if early and _carries_on(tx, run, early, usual) else usual
    return Operations(tx, [chosen]), chosen


def _carries_on(tx: Tx, run: RunStatus, early: StoredOperation, usual: str) -> bool:
    if early.intent is None or contradict(early.intent.tenant, of_run(run)):
        return False
    run_id = run.tags.get(recovery_api.REPLAY_TAG, run.id)
    linked = "SELECT 1 FROM run_operations WHERE operation_id = ? AND run_id = ?"
    if not (early.intent.tenant or run_id in early.runs or tx.row(linked, (early.id, run_id))):
        return False
    return early.standing().state in ("confirmed", "unknown", "pending") or store.read(tx, usual) is None


def latest_first(tx: Tx, run_id: str, where: str = "", *params: str) -> Iterator[StoredOperation]:
    """A run's operations, less its compensations, whose names may be those of other operations too."""
    query = f"SELECT number, operation_id FROM run_operations WHERE run_id = ? {where} AND number < ?"
    number = 2**62
    while row := tx.row(f"{query} ORDER BY number DESC LIMIT 1", (run_id, *params, number)):
        number, operation = row[0], store.read(tx, row[1])
        if operation and not (operation.intent and operation.intent.undoes_receipt):
            yield operation
