"""The operator's lists. Each page is found through an index, so the ledger's size adds only the time of a count."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from killcord.recovery import metrics, results
from killcord.recovery.dead_letters import filing
from killcord.recovery.errors import NotFound
from killcord.recovery.listings.views import (
    ApprovalView,
    DeadLetterView,
    MeasuredPage,
    OperationView,
    Page,
    Pattern,
    Progress,
    StageView,
    ToLookUp,
    WholeDeadLetter,
    WholeStage,
    in_words,
)
from killcord.recovery.operations import approvals, store
from killcord.recovery.stages import checkpoints
from killcord.storage import counters
from killcord.storage.database import SECOND, Tx

T = TypeVar("T")

MAX_OF_RUN = 200
CURSOR = r"^\d{1,18}:[^\x00]*$|^[1-8]\d{18}:[^\x00]*$"
_IN_SUMMARY = 5


class Paging(NamedTuple):
    limit: int = 50
    after: str | None = None


def _where(base: str, filters: Mapping[str, str | None]) -> tuple[str, list[Any]]:
    given = {column: value for column, value in filters.items() if value is not None}
    return " AND ".join([base, *(f"{column} = ?" for column in given)]), list(given.values())


def _page(
    tx: Tx, table: str, where: tuple[str, list[Any]], order: str, paging: Paging, view: Callable[[bytes], T]
) -> Page[T]:
    condition, params = where
    time, _, direction = order.partition(" ")
    total = tx.rows(f"SELECT COUNT(*) FROM {table} WHERE {condition}", params)[0][0]
    if paging.after:
        at, _, last_id = paging.after.partition(":")
        condition += f" AND ({time}, id) {'<' if direction else '>'} (?, ?)"
        params = [*params, int(at), last_id]
    query = f"SELECT {time}, id, state FROM {table} WHERE {condition} ORDER BY {order}, id {direction} LIMIT ?"
    rows = tx.rows(query, [*params, paging.limit + 1])
    shown = rows[: paging.limit]
    cursor = f"{shown[-1][0]}:{shown[-1][1]}" if len(rows) > len(shown) else None
    return Page(items=[view(row[2]) for row in shown], total=total, next=cursor)


def dead_letters(
    tx: Tx, filters: Mapping[str, str | None], paging: Paging, *, resolved: bool = False
) -> Page[DeadLetterView]:
    """The newest first. `filters` is by column."""
    # The sum keeps SQLite from walking every open one in order of time, to find the few of one run.
    is_open = "is_open" if filters.get("run_id") is None else "is_open + 0"
    where = _where(f"{is_open} = {int(not resolved)}" + (" AND is_merged = 0" if resolved else ""), filters)
    return _page(tx, "dead_letters", where, "at_ns DESC", paging, lambda state: DeadLetterView.of(filing.decode(state)))


def dead_letter(tx: Tx, letter_id: str) -> WholeDeadLetter:
    return WholeDeadLetter.of(filing.require(tx, letter_id))


def patterns(tx: Tx, filters: Mapping[str, str | None], paging: Paging) -> Page[Pattern]:
    """The open dead letters by fingerprint, the most frequent first."""
    condition, params = _where("is_open = 1", filters)
    among = f"FROM dead_letters WHERE {condition}"
    offset = int((paging.after or "0").partition(":")[0])
    rows = tx.rows(
        f"SELECT fingerprint, COUNT(*), MIN(at_ns), MAX(at_ns), COUNT(*) OVER () {among} GROUP BY fingerprint "
        "ORDER BY 2 DESC, 4 DESC, 1 LIMIT ? OFFSET ?",
        [*params, paging.limit, offset],
    )
    found, total = [], rows[0][-1] if rows else 0
    for fingerprint, count, first, last, _ in rows:
        alike, alike_params = f"{among} AND fingerprint = ?", [*params, fingerprint]
        example = filing.decode(tx.rows(f"SELECT state {alike} AND at_ns = ? LIMIT 1", [*alike_params, last])[0][0])
        versions = tx.rows(f"SELECT version, COUNT(*) {alike} GROUP BY version ORDER BY 2 DESC LIMIT 10", alike_params)
        found.append(
            Pattern(
                fingerprint=fingerprint,
                pattern=filing.pattern(example.error),
                count=count,
                first_at=first / SECOND,
                last_at=last / SECOND,
                versions=dict(versions),
                example=DeadLetterView.of(example),
            )
        )
    end = offset + len(found)
    return Page(items=found, total=total, next=f"{end}:" if end < total else None)


def unknowns(tx: Tx, service: str | None, paging: Paging) -> MeasuredPage[OperationView]:
    """The oldest first."""
    where = _where("unknown_ns IS NOT NULL", {"service": service})
    page = _page(
        tx, "operations", where, "unknown_ns", paging, lambda state: OperationView.of(store.decode(state), tx.now)
    )
    measured = page.total > 0 or counters.has_counted(
        tx, metrics.OPERATIONS.name, () if service is None else (service,)
    )
    return MeasuredPage(**dict(page), measured=measured)


def to_look_up(tx: Tx, service: str | None, lag: float | None, paging: Paging) -> Page[ToLookUp]:
    where = _where("unknown_ns IS NOT NULL", {"service": service})
    return _page(
        tx, "operations", where, "unknown_ns", paging, lambda state: ToLookUp.of(store.decode(state), lag, tx.now)
    )


def operation(tx: Tx, operation_id: str) -> OperationView:
    if found := store.read(tx, operation_id):
        return OperationView.of(found, tx.now)
    raise store.not_found(operation_id)


def pending_approvals(tx: Tx, service: str | None, paging: Paging) -> Page[ApprovalView]:
    """The oldest first."""
    where = _where("keep_until_ns IS NULL", {"service": service})
    return _page(tx, "approvals", where, "requested_ns", paging, lambda state: ApprovalView.of(approvals.decode(state)))


def stage(tx: Tx, run_id: str, name: str, key: str) -> WholeStage:
    if found := checkpoints.read(tx, run_id, name, key):
        return WholeStage.of(found)
    keyed = f" with key {key!r}" if key else ""
    raise NotFound(f"Run {run_id!r} has no stage {name!r}{keyed}. `killcord progress RUN` lists its stages.")


def progress(tx: Tx, run_id: str) -> Progress:
    """Empty for a run of which recovery knows nothing."""
    latest = [
        [state for (state,) in tx.rows(f"SELECT state FROM {query} DESC LIMIT {MAX_OF_RUN + 1}", (run_id,))]
        for query in (
            "stages WHERE run_id = ? ORDER BY started_ns",
            "run_operations JOIN operations ON operations.id = operation_id WHERE run_id = ? ORDER BY number",
            "approvals WHERE run_id = ? ORDER BY requested_ns",
            "dead_letters WHERE run_id = ? AND is_merged = 0 ORDER BY at_ns",
        )
    ]
    its_stages, its_operations, its_approvals, its_letters = (reversed(states[:MAX_OF_RUN]) for states in latest)
    steps = [StageView.of(checkpoints.decode(state)) for state in its_stages]
    effects = [OperationView.of(store.decode(state), tx.now) for state in its_operations]
    asked = [ApprovalView.of(approvals.decode(state)) for state in its_approvals]
    result = results.read(tx, run_id)
    return Progress(
        run_id=run_id,
        summary=_summary(steps, effects, asked),
        confirmed=[effect.words for effect in effects if effect.state == "confirmed" and not effect.compensated],
        uncertain=[effect.words for effect in effects if effect.state in ("unknown", "pending")],
        plan=result.plan if result else 1,
        degraded=bool(result and result.degraded),
        verified=result.verified if result else None,
        stages=steps,
        operations=effects,
        approvals=asked,
        dead_letters=[WholeDeadLetter.of(filing.decode(state)) for state in its_letters],
        truncated=any(len(states) > MAX_OF_RUN for states in latest),
    )


def _summary(steps: list[StageView], effects: list[OperationView], asked: list[ApprovalView]) -> str:
    """Describe the operations and unfinished stages. Finished stages are mentioned only if there is nothing else."""
    told = [effect.words for effect in effects if not (effect.compensates and effect.state == "confirmed")]
    told += [in_words(approval.name, "awaiting approval") for approval in asked if approval.state == "pending"]
    told += [step.words for step in steps if step.state not in ("done", "superseded")]
    told = (told or [step.words for step in steps])[-_IN_SUMMARY:]
    return "; ".join(
        [*told[:1], *(words if words[:2].isupper() else words[0].lower() + words[1:] for words in told[1:])]
    )
