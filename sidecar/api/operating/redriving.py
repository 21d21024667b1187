"""The rules of a re-drive: which dead runs may be handed over, and what is done to one just before and after."""

from typing import Annotated, Literal

from pydantic import Field

from killcord.budgets.control.redelivery import Prospect
from killcord.budgets.policy.dimensions import describe, from_wire
from killcord.budgets.rules import Ledger
from killcord.protocol.budget_api import Limits
from killcord.protocol.fields import ApiReply, ApiRequest, Name
from killcord.protocol.operator_api import TopUp
from killcord.recovery.dead_letters import filing, inputs, nesting, redrives
from killcord.recovery.dead_letters.inputs import StoredInput
from killcord.recovery.dead_letters.redrives import StoredRedrive
from killcord.recovery.records import DeadLetter
from killcord.recovery.stages import rewinding
from killcord.storage import decisions
from killcord.storage.database import SECOND, Lock, Tx

Verdict = Literal["ready", "closed", "held", "running", "waiting", "already", "covered", "killed"]
Handed = Literal["closed", "handed_over", "failed"]
MAX_AT_ONCE = 100


class RedriveTerms(ApiRequest):
    from_stage: Name | None = None
    top_up: Limits = Field(default_factory=Limits)
    """A killed run is ready only if this names each limit that killed it."""
    again_before: Annotated[float, Field(ge=0, le=2**33)] | None = None
    """A run that was handed over before this Unix time is ready again."""
    named: bool = False
    """The operator chose the run itself, so it is ready even if a re-drive of another would start it again."""
    needs_input: bool = True
    """A run around it whose input was not kept whole cannot be re-driven, and so does not cover it."""


class PreviewRedrive(RedriveTerms):
    run_ids: Annotated[list[Name], Field(max_length=MAX_AT_ONCE)]


class TakeRedrive(RedriveTerms):
    """Claims a run, if it is ready, for 15 s. It is topped up and rewound now."""

    run_id: Name
    claim: Name
    """The caller's own id for this hand-over."""
    by: Name = "operator"


class RenewRedrives(ApiRequest):
    claims: Annotated[dict[Name, Name], Field(max_length=MAX_AT_ONCE)]
    """By run."""


class EndRedrive(ApiRequest):
    run_id: Name
    claim: Name
    failed: bool = False
    """The user's code failed. If the run has had no new delivery, it is ready again."""


class DeadRun(ApiReply):
    run_id: str
    verdict: Verdict
    why: str | None = None
    """Unless it is ready."""
    name: str | None = None
    service: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    command: bool = False
    input: str | None = None
    """JSON."""
    input_kinds: list[str] = Field(default_factory=list)
    input_fault: str | None = None
    has_stage: bool = False


class EndedRedrive(ApiReply):
    outcome: Handed


def preview(tx: Tx, ledger: Ledger, run_id: str, terms: RedriveTerms) -> DeadRun:
    letters, prospect = filing.all_open(tx, run_id), ledger.prospect(tx, run_id)
    return _describe(tx, run_id, letters, prospect, terms, *_judge(tx, letters, prospect, terms))


def take(tx: Tx, ledger: Ledger, request: TakeRedrive) -> DeadRun:
    run_id = request.run_id
    prospect = ledger.prospect(tx, run_id, lock=True)
    letters, earlier = filing.all_open(tx, run_id), redrives.read(tx, run_id)
    resent = earlier is not None and earlier.claim == request.claim and bool(letters)
    verdict, why = ("ready", None) if resent else _judge(tx, letters, prospect, request)
    if verdict == "ready" and not resent:
        if prospect.killed_for:
            ledger.lift_kills(tx, TopUp(id=request.claim[:200], run_id=run_id, add=request.top_up))
        ledger.note_person(tx, run_id)
        unfinished = earlier and (earlier.claim is None or prospect.lost or not _arrived(earlier, prospect))
        if request.from_stage and not (earlier and unfinished and earlier.rewound_to == request.from_stage):
            rewinding.rewind(tx, run_id, rewinding.onwards(tx, run_id, request.from_stage) or [])
        if given := _input(letters):
            inputs.keep(tx, run_id, given)
        redrives.mark(tx, letters, request.by, tx.now)
        ends_ns, before = tx.now + redrives.LEASE, prospect.delivery
        redrive = StoredRedrive(run_id, request.by, request.claim, ends_ns, tx.now, before, request.from_stage)
        if earlier:
            redrive.handed_ns, redrive.handed_by = earlier.handed_ns, earlier.handed_by
        redrive.covers = _cover(tx, ledger, request)
        redrives.write(tx, redrive)
        _log(tx, request, bool(prospect.killed_for))
    return _describe(tx, run_id, letters, prospect, request, verdict, why)


def _cover(tx: Tx, ledger: Ledger, request: TakeRedrive) -> list[str]:
    """Make way for the dead runs that this one will start again, and return their dead letters."""
    covers = []
    for run_id in nesting.inside(tx, request.run_id):
        if not filing.all_open(tx, run_id):
            continue
        prospect = ledger.prospect(tx, run_id, lock=True)
        if _still_killed(prospect, request):
            continue
        if prospect.killed_for:
            ledger.lift_own_kills(tx, TopUp(id=request.claim[:200], run_id=run_id, add=request.top_up))
        ledger.note_person(tx, run_id)
        redrives.mark(tx, letters := filing.all_open(tx, run_id), request.by, tx.now)
        covers += [letter.id for letter in letters]
    return covers


def _log(tx: Tx, request: TakeRedrive, topped_up: bool) -> None:
    run_id, added = request.run_id, request.top_up.model_dump(exclude_none=True) if topped_up else {}
    summary = f"Run {run_id!r} is handed over to be delivered again"
    summary += f", from stage {request.from_stage!r}." if request.from_stage else "."
    if added:
        summary += f" Its kill is lifted, with {describe(from_wire(request.top_up))} more."
    details = {"from_stage": request.from_stage, "add": added}
    decisions.log(tx, "redrive", f"run:{run_id}", summary, by=request.by, run_id=run_id, details=details)


def renew(tx: Tx, request: RenewRedrives) -> None:
    tx.lock(Lock.RUN, request.claims)
    for run_id, claim in request.claims.items():
        if (redrive := redrives.read(tx, run_id)) and redrive.claim == claim:
            redrive.lease_ends_ns = tx.now + redrives.LEASE
            redrives.write(tx, redrive)


def end(tx: Tx, ledger: Ledger, request: EndRedrive) -> EndedRedrive:
    run_id = request.run_id
    prospect = ledger.prospect(tx, run_id, lock=True)
    letters, redrive = filing.all_open(tx, run_id), redrives.read(tx, run_id)
    arrived = redrive is not None and _arrived(redrive, prospect)
    if redrive and redrive.claim == request.claim:
        redrive.claim = None
        if arrived or not request.failed:
            redrive.handed_ns, redrive.handed_by, redrive.rewound_to = redrive.taken_ns, redrive.by, None
        else:
            redrives.mark(tx, [*letters, *redrives.covered(tx, redrive)], redrive.handed_by, redrive.handed_ns)
        redrives.write(tx, redrive)
    if prospect.working or prospect.waiting:
        return EndedRedrive(outcome="failed" if request.failed and not prospect.waiting else "handed_over")
    return EndedRedrive(outcome="closed" if not letters else "failed" if request.failed or arrived else "handed_over")


def _arrived(redrive: StoredRedrive, prospect: Prospect) -> bool:
    return prospect.delivery not in (None, redrive.delivery_before)


def _judge(tx: Tx, letters: list[DeadLetter], prospect: Prospect, terms: RedriveTerms) -> tuple[Verdict, str | None]:
    if not letters:
        return "closed", "Its dead letter is closed."
    redrive = redrives.read(tx, letters[0].run_id)
    if redrive and redrive.claim and (tx.now < redrive.lease_ends_ns or prospect.working):
        return "held", f"A re-drive by {redrive.by} has it."
    handed_ns, by = (redrive.handed_ns, redrive.handed_by) if redrive else (None, None)
    if redrive and redrive.claim:
        # Its operator died. Unless the job is known to have had its go, it goes again.
        had_its_go = _arrived(redrive, prospect) and not prospect.lost
        handed_ns, by = (redrive.taken_ns, redrive.by) if had_its_go else (None, None)
    if handed_ns is not None and handed_ns >= (terms.again_before or 0) * SECOND:
        return "already", f"It was handed over by {by}. Add --again to repeat that."
    if prospect.working:
        return "running", "It is running."
    if prospect.waiting:
        return "waiting", "It is paused." if prospect.waiting == "paused" else "Its queue is going to retry it."
    if why := _still_killed(prospect, terms):
        return "killed", why
    for outer_id in () if terms.named else nesting.around(tx, letters[0].run_id):
        if _can_go_again(filing.all_open(tx, outer_id), terms):
            return "covered", f"Re-driving run {outer_id} starts it again. To send it by itself, name it with --run."
    with_outer = not (terms.named or redrive) and all(letter.redriven_ns for letter in letters)
    if with_outer and (letters[-1].redriven_ns or 0) >= (terms.again_before or 0) * SECOND:
        return "already", "A run around it was re-driven, and may yet start it. If not, name it with --run."
    return "ready", None


def _can_go_again(letters: list[DeadLetter], terms: RedriveTerms) -> bool:
    given = _input(letters)
    return bool(letters) and (not terms.needs_input or (given is not None and not given.fault))


def _still_killed(prospect: Prospect, terms: RedriveTerms) -> str | None:
    if "freeze" in prospect.killed_for:
        return "It is frozen. `killcord freeze` lists the freezes."
    if "operator" in prospect.killed_for:
        return "An operator killed it. Only `killcord top-up` lifts that."
    if unraised := [name for name in prospect.killed_for if getattr(terms.top_up, name) is None]:
        if prospect.shared_budget:
            return (
                f"The shared budget {prospect.shared_budget!r} killed it. Raise that with `killcord budgets raise`, "
                f"or try it as it is with {' '.join(f'--top-up {name}=0' for name in unraised)}."
            )
        return f"It is killed. Add {' '.join(f'--top-up {name}=AMOUNT' for name in unraised)}."
    return None


def _input(letters: list[DeadLetter]) -> StoredInput | None:
    return next(filter(None, map(StoredInput.of, reversed(letters))), None)


def _describe(
    tx: Tx,
    run_id: str,
    letters: list[DeadLetter],
    prospect: Prospect,
    terms: RedriveTerms,
    verdict: Verdict,
    why: str | None,
) -> DeadRun:
    run = DeadRun(run_id=run_id, verdict=verdict, why=why)
    if letters:
        latest, given = letters[-1], _input(letters)
        run.name, run.service, run.command = latest.run_name, latest.service, prospect.is_command
        run.tags = latest.tags if prospect.tags is None else prospect.tags
        if given:
            run.input, run.input_kinds, run.input_fault = given.text, given.kinds, given.fault
        run.has_stage = bool(terms.from_stage and rewinding.onwards(tx, run_id, terms.from_stage) is not None)
    return run
