"""Killing one run, and topping it up."""

import json

from killcord.budgets.ledger import bounds, killing, status
from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.ledger.saving import outcomes
from killcord.budgets.ledger.stored.accounts import Account, SharedAccount, StoredKill, StoredRun
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import DIMENSIONS, SPEND, Limits, describe, from_wire
from killcord.protocol import operator_api
from killcord.protocol.budget_api import Reason
from killcord.storage import decisions
from killcord.storage.decisions import UNCHANGED, AlreadyDecided, DecisionRecord


class NotApplicable(Exception):
    """An operator's request that does not fit the run as it is."""


def kill_run(unit: UnitOfWork, request: operator_api.KillRun) -> operator_api.DecidedRun:
    tx, run = unit.tx, unit.run(request.run_id)
    subject, name, seen = f"run:{run.id}", f"Run {run.id!r}", run.revision
    # A freeze's or a shared account's kill passes by itself, so an operator may want one that does not.
    passing = (kill := run.account.kill) and run.resumable and (kill.freeze or kill.account)
    if kill and not passing:
        first = decisions.latest(tx, "subject", subject) if kill.budget == "operator" else None
        if first and (first.decided_by, first.note) == (request.by, request.note):
            return _reply(unit, run, first)
        raise AlreadyDecided(
            f"{name} is already killed. {decisions.said(first) if first else kill.message} {UNCHANGED}"
        )
    # A run with an id of its own can be delivered again, so its kill means something even after a failure.
    over = run.state == "completed" if request.seen is None else request.seen != seen
    if not passing and run.state not in outcomes.UNFINISHED and (over or not run.resumable):
        more = f" To refuse its later deliveries, send this again with `--seen {seen}`." if run.resumable else ""
        raise NotApplicable(f"{name} has already ended ({run.state}), so there is nothing to kill.{more}")
    decisions.check(tx, subject, name, revision=seen, seen=request.seen, by=request.by, adds=False, run_id=run.id)
    if passing:
        run.account.kill, effect = None, "Its later deliveries are refused, even after an unfreeze, a raise or a reset."
    elif not run.running:
        effect = "Its later deliveries are refused."
    elif run.account.guarded:
        effect = "Its calls in flight are interrupted, and it gets no more."
    else:
        effect = "It is known only from spans, so it may not stop: its program has to ask for its status."
    run.active_ns = unit.now
    message = f"Run {run.name or run.id!r} was killed by {request.by}" + (f": {request.note}" if request.note else ".")
    killing.stop(unit, run, StoredKill(Reason.OPERATOR, message, "operator", unit.now, by=request.by))
    summary = f"{name} is killed, and gets a dead letter. {effect}"
    row = decisions.log(tx, "kill", subject, summary, by=request.by, note=request.note, run_id=run.id, seen=seen)
    # Reading the status locks accounts, which must come before the dead letter that saving files.
    reply = _reply(unit, run, row)
    unit.save()
    return reply


def top_up(unit: UnitOfWork, request: operator_api.TopUp) -> operator_api.DecidedRun:
    tx, run, added = unit.tx, unit.run(request.run_id), from_wire(request.add)
    subject, name, seen = f"run:{run.id}", f"Run {run.id!r}", run.revision
    details = {"add": request.add.model_dump(exclude_none=True), "agent": request.agent}
    if first := decisions.repeated(tx, request_id := f"{subject}/{request.id}", details):
        return _reply(unit, run, first)
    if request.agent and request.agent not in run.agents:
        raise NotApplicable(f"{name} has no agent {request.agent!r}. It has: {', '.join(run.agents) or 'none'}.")
    decisions.check(tx, subject, name, revision=seen, seen=request.seen, by=request.by, run_id=run.id)
    agents = [request.agent] if request.agent else list(run.agents)
    kills = [kill for account in run.accounts(agents) if (kill := account.kill)]
    if not (kills or any(added.values())):
        raise NotApplicable(f"{name} is not killed, and there is nothing to add. Give an amount, such as `--usd 1`.")
    unit.shared(run, [*run.agents], unit.now)
    raised = _raise_limits(unit, run, request.agent, kills, added)
    said = [lift(run, kills)] + [_new_limits(unit, run, account, added, raised) for account in raised]
    if not kills and unit.shares(run):
        said.append("Budgets that it shares with other runs are as they were: `killcord budgets raise` adds to those.")
    run.active_ns, run.resumable, run.revision = unit.now, True, seen + 1
    row = decisions.log(
        tx,
        "top_up",
        subject,
        " ".join(filter(None, said)),
        by=request.by,
        note=request.note,
        run_id=run.id,
        seen=seen,
        request_id=request_id,
        details=details,
        also_raised=[_subject(unit, run, account) for account in raised[1:]],
    )
    tx.notify(KILLS, run.id)
    unit.save()
    return _reply(unit, run, row)


def _all_bounds(unit: UnitOfWork, run: StoredRun) -> list[bounds.Bound]:
    found = unit.bounds(run, run.agents, unit.shared(run, [*run.agents], unit.now))
    return [bound for bound in found if not bound.shadow]


def _subject(unit: UnitOfWork, run: StoredRun, account: Account) -> str:
    bound = next(bound for bound in _all_bounds(unit, run) if bound.account is account)
    owner = json.dumps([(bound.outer or run).id, bound.agent], ensure_ascii=False)
    return f"account:{bound.shared_id}" if bound.shared_id else f"in-run:{owner}"


def ran_out(unit: UnitOfWork, run: StoredRun, kill: StoredKill) -> bounds.Bound | None:
    """The limit that made this kill, unless it has more room now."""
    for bound in _all_bounds(unit, run):
        dimension, limit = DIMENSIONS[bound.dimension], kill.limit or 0
        if (bound.budget, dimension.reason) != (kill.budget, kill.reason) or bound.dimension == "repeats":
            continue
        unraised = bound.shared_id == kill.account and dimension.outward(bound.limit) == limit
        # Other runs may have used up a raise, or the next window.
        spent_again = bound.shared_id and dimension.outward(bound.left(unit.now)) <= max(limit - (kill.used or 0), 0)
        if (unraised or spent_again) and bound.agent in (None, kill.agent or kill.by):
            return bound
    return None


def _raise_limits(
    unit: UnitOfWork, run: StoredRun, agent: str | None, kills: list[StoredKill], added: Limits
) -> list[Account]:
    """Add to the account that was named, and to each that ran out. Returns them."""
    raised: list[Account] = [run.agent(agent) if agent else run.account]
    for kill in kills:
        if kill.freeze and unit.freeze_of(run, run.version):
            raise NotApplicable(f"{kill.message.rstrip('.')}. Run `killcord unfreeze` first. {UNCHANGED}")
        if bound := ran_out(unit, run, kill):
            if bound.outer and bound.outer.kill_for(run.outer[bound.outer.id]):
                raise NotApplicable(f"The limit is that of run {bound.outer.id!r} around it. Top that up first.")
            if not added.get(bound.dimension):
                option = bound.dimension.replace("_", "-")
                raise NotApplicable(f"It would be killed again at once. Add to what ran out, with `--{option}`.")
            raised += [bound.account] if all(bound.account is not account for account in raised) else []
    for account in raised:
        add_to(account, added)
        if isinstance(account, SharedAccount):
            account.revision, account.topped_up_for = account.revision + 1, run.id
    return raised


def add_to(account: Account, added: Limits) -> None:
    for dimension, amount in added.items():
        if dimension in SPEND or not isinstance(account, SharedAccount):
            account.extra[dimension] = min(account.extra.get(dimension, 0) + amount, 2**61)


def lift(run: StoredRun, kills: list[StoredKill]) -> str:
    for kill in kills:
        if kill.agent:
            account = run.agent(kill.agent)
            account.kill, account.streaks = None, {}
    if own := run.account.kill:
        run.lift()
        whose = f"{own.by}'s kill" if own.budget == "operator" else "The kill"
        return f"{whose} of run {run.id!r} is lifted. It may go on when its program resumes it."
    agents = ", ".join(repr(kill.agent) for kill in kills)
    return f"The kill of agent {agents} in run {run.id!r} is lifted." if kills else f"Run {run.id!r} is not killed."


def _new_limits(unit: UnitOfWork, run: StoredRun, account: Account, added: Limits, raised: list[Account]) -> str:
    own = [bound for bound in _all_bounds(unit, run) if bound.account is account and added.get(bound.dimension)]
    own = [bound for bound in own if bound.budget != bounds.BUILT_IN or len(raised) == 1]
    if not own:
        return ""
    limits = bounds.tightest((bound, bound.limit) for bound in own)
    change = f"rises by {describe({name: added[name] for name in limits})}, to {describe(limits)}"
    if isinstance(account, SharedAccount):
        return f"The limit of budget {account.budget!r} for {account.scope} {change}, for all its runs."
    owner = f"agent {own[0].agent!r}" if own[0].agent else f"run {(own[0].outer or run).id!r}"
    return f"The limit of {owner} {change}."


def _reply(unit: UnitOfWork, run: StoredRun, row: DecisionRecord) -> operator_api.DecidedRun:
    return operator_api.DecidedRun(**dict(status.run_status(unit, run)), decided=row.to_wire())


def note_person(unit: UnitOfWork, run_id: str) -> None:
    """The run's next delivery is a person's doing, so the failure before it stays counted."""
    unit.load([run_id])
    if run := unit.runs.get(run_id):
        # Its dead letter's input is put back, to be let go when it completes.
        run.needs_person, run.has_input, run.active_ns = True, True, unit.now
        unit.save(record=False)


def release(unit: UnitOfWork, run_id: str) -> None:
    """Let a killed run be forgotten in time, now that a person has dealt with it."""
    unit.load([run_id])
    if run := unit.runs.get(run_id):
        run.released, run.active_ns, run.revision = True, unit.now, run.revision + 1
        unit.save(record=False)
