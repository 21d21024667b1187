"""Freezing and unfreezing. The freeze commits first, and the live runs that it covers are killed after that."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import msgspec

from killcord.budgets.control.runs import NotApplicable
from killcord.budgets.ledger import killing
from killcord.budgets.ledger.stored import freezes
from killcord.budgets.ledger.stored.accounts import decode_run
from killcord.budgets.ledger.stored.freezes import StoredFreeze
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.protocol import operator_api
from killcord.storage import decisions
from killcord.storage.cleanup.sweeping import SLICE
from killcord.storage.database import MINUTE, SECOND, Contended, Database, Lock, Tx
from killcord.storage.decisions import UNCHANGED, AlreadyDecided
from killcord.storage.queues import events

MAX_FREEZES = 1000


def _asked(tx: Tx, request: operator_api.Freeze) -> tuple[StoredFreeze, StoredFreeze | None]:
    """The freeze that the request describes, and the same one if it stands."""
    labels = {name: value for name in ("service", "version") if (value := getattr(request, name))} | request.tags
    asked = StoredFreeze(uuid.uuid4().hex, labels, tx.now, request.by, request.note)
    tx.lock(Lock.SCHEMA, ["freezes"])
    return asked, next((each for each in freezes.standing(tx) if each.labels == labels), None)


def freeze(tx: Tx, request: operator_api.Freeze) -> operator_api.Frozen:
    asked, standing = _asked(tx, request)
    if standing and (first := decisions.latest(tx, "subject", f"freeze:{asked.key}")):
        if (first.decided_by, first.note) != (request.by, request.note):
            raise AlreadyDecided(f"{decisions.said(first)} {UNCHANGED}")
        return operator_api.Frozen(decided=first.to_wire())
    if tx.rows("SELECT COUNT(*) FROM freezes")[0][0] >= MAX_FREEZES:
        raise NotApplicable(f"There are {MAX_FREEZES:,} freezes, which is the most. Give tenants a limit of 0 instead.")
    row = (asked.key, tx.now + SECOND, msgspec.msgpack.encode(asked))
    tx.execute("INSERT INTO freezes VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row)
    live = sum(1 for _ in _covered(tx, [asked]))
    summary = (
        f"Every run of {asked.name} is stopped, and new ones are refused until it is unfrozen. "
        f"That kills {live:,} live run{'' if live == 1 else 's'}."
    )
    return operator_api.Frozen(decided=_log(tx, "freeze", asked, summary), killed=live)


def unfreeze(tx: Tx, request: operator_api.Freeze) -> operator_api.Frozen:
    asked, standing = _asked(tx, request)
    last = decisions.latest(tx, "subject", f"freeze:{asked.key}")
    if not standing and last and (last.decided_by, last.note) == (request.by, request.note):
        return operator_api.Frozen(decided=last.to_wire())
    if last and (not standing or request.seen not in (None, standing.id)):
        raise AlreadyDecided(f"{decisions.said(last)} {UNCHANGED}")
    before = decisions.latest(tx, "subject", f"freeze:{asked.key}", skip=1) if request.seen is None else None
    resent = before and (before.decided_by, before.note) == (request.by, request.note)
    if resent and last and last.decided_by != request.by and tx.now < last.decided_ns + decisions.JUST_NOW:
        again = "To lift this one too, give another `--note`."
        raise AlreadyDecided(f"It was frozen again after your unfreeze. {decisions.said(last)} {UNCHANGED} {again}")
    others = [each for each in freezes.standing(tx) if each.labels != asked.labels]
    if not standing:
        frozen = "; ".join(each.name for each in others[:5]) or "nothing"
        raise NotApplicable(f"There is no freeze of exactly {asked.name}. Frozen: {frozen}.")
    tx.execute("DELETE FROM freezes WHERE id = ?", (asked.key,))
    summary = f"Runs of {asked.name} are let in again. Those that were killed may be resumed or re-driven."
    if wider := [each.name for each in others if each.labels.items() <= asked.labels.items()]:
        summary = f"The freeze of {asked.name} is lifted, but that of {wider[0]} still stops its runs."
    elif overlapping := [each.name for each in others if each.labels | asked.labels == asked.labels | each.labels]:
        summary += f" Any of them that the freeze of {overlapping[0]} covers are still stopped."
    return operator_api.Frozen(decided=_log(tx, "unfreeze", asked, summary))


def _log(tx: Tx, kind: str, asked: StoredFreeze, summary: str) -> operator_api.Logged:
    subject = f"freeze:{asked.key}"
    about = {"labels": asked.labels, "by": asked.by, "note": asked.note, "message": summary}
    events.emit(tx, "freeze.created" if kind == "freeze" else "freeze.lifted", about)
    return decisions.log(
        tx, kind, subject, summary, by=asked.by, note=asked.note, request_id=asked.id, details=asked.labels
    ).to_wire()


def listed(tx: Tx) -> list[operator_api.FreezeView]:
    """The newest first."""
    views = []
    for each in sorted(freezes.standing(tx), key=lambda each: -each.at_ns):
        tags = dict(each.labels)
        named = {name: tags.pop(name, None) for name in ("service", "version")}
        at = each.at_ns / SECOND
        views.append(operator_api.FreezeView(id=each.id, **named, tags=tags, at=at, by=each.by, note=each.note))
    return views


def _covered(tx: Tx, standing: list[StoredFreeze]) -> Iterator[str]:
    for (state,) in tx.rows("SELECT state FROM runs WHERE due_ns IS NOT NULL") if standing else ():
        with suppress(msgspec.DecodeError):  # The sweep of deadlines reports it.
            run = decode_run(state)
            if any(each.covers(run, run.version) for each in standing):
                yield run.id


def kill_covered(db: Database, unit_of: Callable[[Tx], UnitOfWork]) -> None:
    def kill(run_ids: list[str], tx: Tx) -> None:
        (unit := unit_of(tx)).load(run_ids)
        for run in unit.runs.values():
            if run.running and (found := unit.freeze_of(run, run.version)):
                killing.stop(unit, run, found.kill(run, tx.now))
        unit.save()

    def await_openings(tx: Tx) -> None:
        tx.wait_briefly()
        tx.lock(Lock.FREEZES)

    with suppress(Contended):  # A sidecar has stalled. `look_again` finds its runs.
        db.transact(await_openings)
    covered = db.read(lambda tx: list(_covered(tx, freezes.standing(tx))))
    for start in range(0, len(covered), SLICE):
        db.transact(partial(kill, covered[start : start + SLICE]))


def look_again(db: Database, unit_of: Callable[[Tx], UnitOfWork]) -> bool:
    """For a run whose sidecar stalled while it opened, or a sidecar that died before it had killed them all."""

    def put_off(due: list[StoredFreeze], tx: Tx) -> None:
        for each in due:
            age = tx.now - each.at_ns
            tx.execute("UPDATE freezes SET due_ns = ? WHERE id = ?", (tx.now + age if age < MINUTE else None, each.key))

    if rows := db.read(lambda tx: tx.rows("SELECT state FROM freezes WHERE due_ns <= ?", (tx.now,))):
        kill_covered(db, unit_of)
        db.transact(partial(put_off, [freezes.decode(state) for (state,) in rows]))
    return False
