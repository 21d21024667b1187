"""The routes of `killcord.protocol.recovery_api`, and those by which an operator deals with what needs a person."""

from collections.abc import Callable
from typing import Annotated, Self, TypeVar

from fastapi import APIRouter, Depends, Path, Query
from pydantic import BaseModel, Field, StringConstraints, model_validator

from killcord.budgets.ledger.unit_of_work import UnknownRun
from killcord.budgets.rules import Ledger
from killcord.protocol import recovery_api
from killcord.protocol.budget_api import RunStatus
from killcord.protocol.fields import ApiReply, ApiRequest, Count, Name, Quantity, Text
from killcord.protocol.operator_api import Logged
from killcord.recovery import results
from killcord.recovery.dead_letters import filing
from killcord.recovery.errors import AlreadyDecided
from killcord.recovery.listings import queries, views
from killcord.recovery.listings.queries import Paging
from killcord.recovery.operations import approvals, claims, compensation, evidence, reconciling
from killcord.recovery.stages import checkpointing
from killcord.sidecar.api.operating import redrives
from killcord.sidecar.api.operating.deciding import DryRun, decide
from killcord.sidecar.api.problems import post_route
from killcord.sidecar.api.redacting import redacted
from killcord.storage import decisions
from killcord.storage.database import Database, Lock, Tx

R = TypeVar("R", bound=recovery_api.InRun)

MAX_RESOLVED_AT_ONCE = 200
_RESOLUTIONS_TOLD = 5
Filter = Annotated[Text | None, Query()]
Lag = Annotated[Quantity | None, Query()]
Filters = dict[str, str | None]


class Resolve(ApiRequest):
    """Resolves these dead letters, or the oldest 200 open ones that have this fingerprint."""

    ids: Annotated[list[Name], Field(max_length=MAX_RESOLVED_AT_ONCE)] = Field(default_factory=list)
    fingerprint: Name | None = None
    note: Annotated[Text, StringConstraints(strip_whitespace=True, min_length=1)]
    by: Name = "operator"

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.ids) == bool(self.fingerprint):
            raise ValueError("give either ids or a fingerprint")
        return self


class Resolved(ApiReply):
    resolved: int
    more: bool
    """Others with the fingerprint are still open."""
    already: list[str]
    """For each that was resolved otherwise before: by whom, when and with what note. If all were, the reply is 409."""
    decided: list[Logged]
    """A row of the log for each of the rest."""


class SettleUnknown(ApiRequest):
    """Ends an unknown outcome with the receipt that a person found, or with their word that nothing happened."""

    id: Name
    receipt: recovery_api.Receipt | None = None
    not_done: bool = False
    attempts: Count | None = None
    """How many attempts the person saw. "Not done" is refused if there have been more."""
    corrects: Name | None = None
    """The operation's `correctable`, to overrule a person's "not done" with this receipt."""
    note: Text | None = None
    by: Name = "operator"

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.not_done == (self.receipt is not None) or (self.receipt or "").isspace():
            raise ValueError("give either a receipt or not_done")
        if self.corrects and self.not_done:
            raise ValueError("only a receipt corrects a decision")
        return self


class SettledOperation(views.OperationView):
    decided: Logged | None
    """Null if the ledger had this receipt already, so that there was nothing to decide."""


class Reconcile(ApiRequest):
    """What a lookup found outside any run: a receipt, or with null, nothing. It does not count as a person's word."""

    id: Name
    receipt: Annotated[recovery_api.Receipt, StringConstraints(pattern=r"^[^\x00]*[^\s\x00][^\x00]*$")] | None
    listed_at: Annotated[float, Field(ge=0, le=2**33)]
    """From GET /v1/lookups, before the lookup began. Finding nothing counts only if lease and lag were over by then."""
    lag: Quantity | None = None
    """Seconds, for attempts known from spans, which declare no lease or lag."""


class Decide(ApiRequest):
    id: Name
    grant: bool
    valid_for: Annotated[Quantity, Field(gt=0)] | None = None
    """Seconds, if not as long as was asked for."""
    note: Text | None = None
    by: Name = "operator"


class DecidedApproval(views.ApprovalView):
    decided: Logged | None
    """Null for the repeat of a decision that is older than the log."""


def agent_routes(
    db: Database, ledger: Ledger, *, drop_content: bool = False, before_claim: Callable[[], None] = lambda: None
) -> APIRouter:
    router = APIRouter(tags=["recovery"])

    def route(path: str, model: type[R], reply: type[BaseModel], rule: Callable[[Tx, RunStatus, R], BaseModel]) -> None:
        def apply(tx: Tx, request: R) -> BaseModel:
            tx.lock(Lock.RUN, [request.run_id])
            run = ledger.status(tx, request.run_id) or compensation.forgotten_run(tx, request)
            if run is None:
                raise UnknownRun(request.run_id)
            return rule(tx, run, request)

        async def endpoint(request: R) -> BaseModel:
            redacted(request, drop_content)
            if isinstance(request, recovery_api.Claim):
                before_claim()
            answer = await db.run(lambda tx: apply(tx, request))
            if isinstance(answer, recovery_api.Instruction) and answer.next == "perform":
                # An intent that a power cut erased would let its effect happen again, unseen.
                await db.sync()
            return answer

        post_route(router, path, model, reply, endpoint)

    route("/v1/operations/claim", recovery_api.Claim, recovery_api.Instruction, claims.claim)
    route("/v1/operations/finish", recovery_api.Finish, recovery_api.Instruction, evidence.finish)
    route("/v1/operations/lookup", recovery_api.LookedUp, recovery_api.Instruction, evidence.looked_up)
    route("/v1/operations/undo", recovery_api.AskUndo, recovery_api.ToUndo, compensation.next_to_undo)
    route("/v1/stages/begin", recovery_api.BeginStage, recovery_api.Checkpoint, checkpointing.begin)
    route("/v1/stages/end", recovery_api.EndStage, recovery_api.Checkpoint, checkpointing.end)
    route("/v1/stages/last-good", recovery_api.AskLastGood, recovery_api.Checkpoint, checkpointing.last_good)
    route("/v1/verifications", recovery_api.Verify, recovery_api.RecoveryReply, results.verify)
    return router


def _paging(
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    after: Annotated[str | None, Query(max_length=300, pattern=queries.CURSOR)] = None,
) -> Paging:
    return Paging(limit, after)


def _filters(service: Filter = None, version: Filter = None, reason: Filter = None) -> Filters:
    return {"service": service, "version": version, "reason": reason}


Paged = Annotated[Paging, Depends(_paging)]
Filtered = Annotated[Filters, Depends(_filters)]


def operator_routes(db: Database, ledger: Ledger) -> APIRouter:
    router = APIRouter(tags=["recovery"])
    router.include_router(redrives.routes(db, ledger))

    @router.get("/v1/dead-letters")
    def dead_letters(
        filters: Filtered, paging: Paged, fingerprint: Filter = None, run_id: Filter = None, resolved: bool = False
    ) -> views.Page[views.DeadLetterView]:
        """Open dead letters, or those resolved in the last 30 days. The newest first."""
        filters |= {"fingerprint": fingerprint, "run_id": run_id}
        return db.read(lambda tx: queries.dead_letters(tx, filters, paging, resolved=resolved))

    @router.get("/v1/dead-letters/patterns")
    def patterns(filters: Filtered, paging: Paged, fingerprint: Filter = None) -> views.Page[views.Pattern]:
        """Open dead letters by fingerprint, the most frequent first."""
        return db.read(lambda tx: queries.patterns(tx, filters | {"fingerprint": fingerprint}, paging))

    @router.get("/v1/dead-letters/{id}")
    def dead_letter(id: Annotated[Name, Path()]) -> views.WholeDeadLetter:
        return db.read(lambda tx: queries.dead_letter(tx, id))

    @router.post("/v1/dead-letters/resolve")
    def resolve(request: Resolve, dry_run: DryRun = False) -> Resolved:
        return decide(db, lambda tx: _resolve(tx, ledger, request), dry_run)

    @router.get("/v1/unknowns")
    def unknowns(paging: Paged, service: Filter = None) -> views.MeasuredPage[views.OperationView]:
        """Operations whose outcome is unknown, the oldest first."""
        return db.read(lambda tx: queries.unknowns(tx, service, paging))

    @router.get("/v1/operations")
    def operation(id: Annotated[Name, Query()]) -> views.OperationView:
        return db.read(lambda tx: queries.operation(tx, id))

    @router.post("/v1/operations/settle")
    def settle(request: SettleUnknown, dry_run: DryRun = False) -> SettledOperation:
        return decide(db, lambda tx: _settle(tx, request), dry_run)

    @router.get("/v1/lookups")
    def lookups(paging: Paged, service: Filter = None, lag: Lag = None) -> views.Page[views.ToLookUp]:
        """Unknown outcomes with what a lookup needs, the oldest first."""
        return db.read(lambda tx: queries.to_look_up(tx, service, lag, paging))

    @router.post("/v1/operations/reconcile")
    def reconcile(request: Reconcile) -> views.OperationView:
        found = request.model_dump(exclude={"id"})
        return db.transact(lambda tx: views.OperationView.of(reconciling.record(tx, request.id, **found), tx.now))

    @router.get("/v1/approvals")
    def pending_approvals(paging: Paged, service: Filter = None) -> views.Page[views.ApprovalView]:
        """Requests for approval that nobody has decided, the oldest first."""
        return db.read(lambda tx: queries.pending_approvals(tx, service, paging))

    @router.get("/v1/approvals/{id}")
    def approval(id: Annotated[Name, Path()]) -> views.ApprovalView:
        """One that waits, or was decided in the last 30 days."""
        return views.ApprovalView.of(db.read(lambda tx: approvals.read(tx, id)))

    @router.post("/v1/approvals/decide")
    def decide_approval(request: Decide, dry_run: DryRun = False) -> DecidedApproval:
        return decide(db, lambda tx: _decide_approval(tx, request), dry_run)

    @router.get("/v1/progress")
    def progress(run_id: Annotated[Name, Query()]) -> views.Progress:
        """One run's stages, operations, approvals and dead letters."""
        return db.read(lambda tx: queries.progress(tx, run_id))

    @router.get("/v1/stages")
    def stage(
        run_id: Annotated[Name, Query()], name: Annotated[Name, Query()], key: Annotated[Text, Query()] = ""
    ) -> views.WholeStage:
        return db.read(lambda tx: queries.stage(tx, run_id, name, key))

    return router


def _logged(tx: Tx, subject: str, by: str, note: str | None) -> Logged | None:
    """The row that this request wrote, now or when it was first sent."""
    row = decisions.latest(tx, "subject", subject)
    return row.to_wire() if row and (row.decided_by, row.note) == (by, note) else None


def _settle(tx: Tx, request: SettleUnknown) -> SettledOperation:
    signed = request.by, request.note
    operation = evidence.settle(tx, request.id, request.receipt, *signed, request.attempts, request.corrects)
    view = views.OperationView.of(operation, tx.now)
    return SettledOperation(**dict(view), decided=_logged(tx, f"operation:{request.id}", *signed))


def _decide_approval(tx: Tx, request: Decide) -> DecidedApproval:
    view = views.ApprovalView.of(approvals.decide(tx, request.id, **request.model_dump(exclude={"id"})))
    return DecidedApproval(**dict(view), decided=_logged(tx, f"approval:{request.id}", request.by, request.note))


def _resolve(tx: Tx, ledger: Ledger, request: Resolve) -> Resolved:
    if request.fingerprint:
        found = filing.alike(tx, request.fingerprint, MAX_RESOLVED_AT_ONCE + 1)
        found = found or filing.latest_resolved(tx, request.fingerprint)
    else:
        found = [filing.require(tx, letter_id) for letter_id in request.ids]
    chosen = found[:MAX_RESOLVED_AT_ONCE]
    tx.lock(Lock.RUN, {letter.run_id for letter in chosen})
    # Each is read again, now that nobody else can change it.
    current = [filing.read(tx, letter_id) for letter_id in dict.fromkeys(letter.id for letter in chosen)]
    already = [first for letter in current if (first := filing.other_resolution(letter, request.by, request.note))]
    more = len(found) > len(chosen)
    if already and len(already) == len(current) and not more:
        raise AlreadyDecided(" ".join([*already[:_RESOLUTIONS_TOLD], "Nothing was changed."]))
    resolved = [letter for letter in current if letter and filing.resolve(tx, letter, request.by, request.note)]
    for letter in resolved:
        summary = f"A dead letter of run {letter.run_id!r} ({letter.reason}) is resolved. Nothing is run again."
        subject = f"dead_letter:{letter.id}"
        decisions.log(tx, "resolve", subject, summary, by=request.by, note=request.note, run_id=letter.run_id)
    for run_id in sorted({letter.run_id for letter in chosen if letter.kind == "kill"}):
        if not filing.open_of(tx, run_id, "kill"):
            ledger.release(tx, run_id)
    rows = (_logged(tx, f"dead_letter:{letter.id}", request.by, request.note) for letter in current if letter)
    return Resolved(resolved=len(resolved), more=more, already=already, decided=list(filter(None, rows)))
