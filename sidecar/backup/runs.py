"""Brings back runs' spend, kills and endings. Only what a run lacks is charged, so to do it twice changes nothing."""

from collections.abc import Collection
from datetime import date, timedelta
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from killcord.budgets.ledger import deliveries, killing
from killcord.budgets.ledger.admission import settling
from killcord.budgets.ledger.killing import KILLS
from killcord.budgets.ledger.lifecycle import first_time
from killcord.budgets.ledger.stored import archiving, holds, shared_accounts, terms
from killcord.budgets.ledger.stored.accounts import Spend, StoredKill, StoredRun
from killcord.budgets.ledger.stored.freezes import FREEZE
from killcord.budgets.ledger.stored.holds import HoldStatus
from killcord.budgets.ledger.stored.stored_delivery import StoredDelivery
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.budgets.policy.dimensions import DIMENSIONS, SPEND
from killcord.budgets.policy.model import Policy
from killcord.budgets.records import CALLS, DELIVERIES, RUNS, CallRecord, DeliveryRecord, RunRecord
from killcord.protocol.budget_api import Reason
from killcord.recovery.records import DEAD_LETTERS
from killcord.sidecar.backup import limits
from killcord.sidecar.backup.later import Later, packed, unpack
from killcord.storage.database import HOUR, SECOND, Database, Row, Tx

_RENEW = 5 * SECOND


class RunPart(NamedTuple):
    record: RunRecord
    spent: list[Row]
    """For each path of agents and each hour: those two, the steps, tokens and nanodollars, and the unguarded steps."""
    has_letter: bool
    """A kill of it has made a dead letter."""
    terms: terms.RunTerms | None
    """None in a row that an earlier release wrote."""


def settle_holds(db: Database, policy: Policy, later: Later) -> None:
    """The calls that were in flight at the backup would otherwise be charged again, as estimates."""

    def settle(calls: list[CallRecord], tx: Tx) -> None:
        tx.silent, unit = True, UnitOfWork(tx, policy)
        unit.load({call.run_id for call in calls})
        for call in calls:
            hold = holds.get(tx, call.id)
            if hold and hold.status <= HoldStatus.ESTIMATED and (run := unit.runs.get(hold.call.run_id)):
                settling.close(unit, run, hold, replace(call, received_ns=hold.call.received_ns))
        unit.save()

    open_holds = "SELECT id FROM holds WHERE due_ns IS NOT NULL OR status = ?"
    ids = [call_id for (call_id,) in db.read(lambda tx: tx.rows(open_holds, (int(HoldStatus.ESTIMATED),)))]
    sql = f"SELECT {packed(CALLS)} FROM {later.changed(CALLS)} WHERE call_id IN {later.among(ids)}"
    for rows in later.slices(sql) if ids else ():
        db.transact(partial(settle, [unpack(CALLS, values) for (values,) in rows]))


def bring_back(db: Database, policy: Policy, later: Later, newer: Collection[str]) -> tuple[int, set[str]]:
    """`newer` names the runs whose state in the ledger is later than history's.

    Returns how many runs came back, and those that came with their top-ups. A run comes after the runs around it.
    """
    # A call may arrive shortly before the run that it turns out to belong to.
    since = str(date.fromisoformat(later.first_day(RUNS)) - timedelta(days=1))
    sql = f"""
        WITH changed AS MATERIALIZED {later.changed(RUNS)}, parts AS (
            SELECT run_id, received_at,
                if(received_at = min(received_at) OVER (PARTITION BY run_id), to_timestamp(0), received_at) AS since
            FROM {later.every(RUNS)} SEMI JOIN changed USING (run_id)
        ), hours AS (
            SELECT
                made.run_id, parts.received_at, if(agent ISNULL, [], coalesce(outer_agents, []) || [agent]) AS agents,
                epoch_us(if(guarded, made.received_at, started_at)) // {HOUR // 1000} AS hour, count(*) AS steps,
                sum(coalesce(input_tokens, 0) + coalesce(output_tokens, 0)) AS tokens,
                sum(coalesce(nano_usd, 0)) AS nano_usd, count(*) FILTER (guarded IS NOT true) AS unguarded
            FROM (FROM {later.every(CALLS, since)} SEMI JOIN changed USING (run_id)) AS made
            ASOF JOIN parts ON made.run_id = parts.run_id AND made.received_at >= parts.since
            GROUP BY ALL
        ), spending AS (
            SELECT run_id, received_at, list(row(agents, hour, steps, tokens, nano_usd, unguarded)) AS spent
            FROM hours GROUP BY ALL
        )
        SELECT rows, goes, run_id IN (SELECT run_id FROM {later.changed(DEAD_LETTERS)} WHERE kind = 'kill') FROM (
            SELECT run_id, list(row({packed(RUNS)}, spent)) AS rows, max(len(json_keys(terms, '$.outer'))) AS depth
            FROM changed LEFT JOIN spending USING (run_id, received_at) GROUP BY run_id
        ) LEFT JOIN (
            SELECT run_id, list({packed(DELIVERIES)}) AS goes FROM {later.changed(DELIVERIES)} GROUP BY run_id
        ) USING (run_id) ORDER BY coalesce(depth, 0), run_id
    """
    count, topped_up = 0, set()
    for rows in later.slices(sql):
        topped_up |= db.transact(partial(_apply, policy, rows, newer))
        count += len(rows)
    return count, topped_up


def _apply(policy: Policy, rows: list[Row], newer: Collection[str], tx: Tx) -> set[str]:
    tx.silent, unit, topped_up = True, UnitOfWork(tx, policy), set()
    found = [(_parts(values, has_letter), goes) for values, goes, has_letter in rows]
    ids = {parts[0].record.id for parts, _ in found}
    unit.load(ids | {outer for parts, _ in found for part in parts if part.terms for outer in part.terms.outer})
    archived = {run.id: run for run in archiving.archived_runs(tx, ids - unit.runs.keys())}
    for parts, goes in found:
        listed = [unpack(DELIVERIES, each) for each in goes or ()]
        for part in parts:
            run_id = part.record.id
            known = unit.runs.get(run_id) or archived.get(run_id)
            if known and known.received_ns // 1000 * 1000 > parts[-1].record.received_ns:
                _charge_earlier(unit, known, part, last=part is parts[-1])
            elif run := _run_of(unit, known, part):
                _charge(unit, run, part)
                if run_id not in newer:
                    unknown = part is parts[-1] and (run is not known or limits.was_stopped(run))
                    _follow(unit, run, part, listed)
                    if part.terms:
                        limits.follow(unit, run, part.terms)
                        if limits.has_top_ups(part.terms):
                            topped_up.add(run_id)
                    elif unknown and run.running and run.account.guarded:
                        limits.stop_unknown(unit, run)
                elif part.record.kill_reason and run.running:
                    _set_kill(unit, run, part)
    unit.save()
    return topped_up


def _parts(values: list[Row], has_letter: bool) -> list[RunPart]:
    parts = []
    for packed_record, spent in values:
        record = unpack(RUNS, packed_record)
        parts.append(RunPart(record, spent or [], has_letter, terms.decode(record.terms) if record.terms else None))
    return sorted(parts, key=lambda part: part.record.received_ns)


def _run_of(unit: UnitOfWork, known: StoredRun | None, part: RunPart) -> StoredRun | None:
    """The ledger's run for this row of history, or None if the ledger has been through it and let it go."""
    record = part.record
    if known and known.received_ns // 1000 * 1000 >= record.received_ns:
        if known.received_ns // 1000 * 1000 > record.received_ns or (known.resumable and known.id not in unit.runs):
            return None
        run = known
    else:
        run = archiving.unspent(known) if known else StoredRun(record.id, 0, 0, 0)
        run.received_ns, run.active_ns, run.started_ns = record.received_ns, record.received_ns, record.started_ns
        run.running, run.resumed, run.rooted = False, record.may_repeat, True
    unit.runs[run.id] = run
    around = [{"tenant": record.outer_tenant}] if record.outer_tenant and not run.enclosing else None
    if part.terms:
        run.outer, around = part.terms.outer or run.outer, part.terms.enclosing or None
    unit.label(run, record.name, record.service, record.version, record.tags, around)
    if record.parent_run_id and not run.parent:
        run.parent = record.parent_run_id, record.parent_agents or []
    run.trace_id = run.trace_id or record.trace_id
    run.account.guarded |= record.guarded
    run.evidence = max(run.evidence, 0 if record.guarded else 1)
    return run


def _charge(unit: UnitOfWork, run: StoredRun, part: RunPart) -> None:
    if part.record.version:
        unit.set_version(run, part.record.version)
    for agents, hour, steps, tokens, usd, unguarded in part.spent:
        had = run.hours.setdefault("\0".join(agents), {}).setdefault(hour, Spend())
        lacking = Spend(max(steps - had.steps, 0), max(tokens - had.tokens, 0), max(usd - had.usd, 0))
        had.add(lacking)
        # A call known only from spans counts for its own agent, and not for those around it.
        for account in run.accounts(agents if unguarded < steps else agents[-1:]):
            account.used.add(lacking)
        for dimension in SPEND if run.outer and not part.terms else ():  # The terms of the runs around it have this.
            unit.draw(run, dimension, getattr(lacking, dimension))
        unit.share(run, agents, hour * HOUR, lacking)
    if part.terms:
        limits.add_missing(run, part.terms)
    record, account = part.record, run.account
    run.note_stopped_by(*record.stopped_by or ())
    run.unguarded_calls = max(run.unguarded_calls, sum(row[-1] for row in part.spent))
    account.tools_asked = max(account.tools_asked, record.tool_calls if record.guarded else 0)
    account.tools_seen = max(account.tools_seen, 0 if record.guarded else record.tool_calls)
    account.retries = max(account.retries, record.retries)
    for name, elapsed_ns in (record.agent_ns or {}).items():
        if (agent := run.agent(name)).running_since_ns is None:
            agent.elapsed_ns = max(agent.elapsed_ns, elapsed_ns)
    for name in ("unreported_calls", "estimated_calls", "unpriced_calls"):
        setattr(run, name, max(getattr(run, name), getattr(record, name)))


def _charge_earlier(unit: UnitOfWork, run: StoredRun, part: RunPart, *, last: bool) -> None:
    """The run was opened anew before the ledger could catch up. History keeps the two apart, and adds them up."""
    if run.id in unit.runs and first_time(unit.tx, run, f"restored/{part.record.received_ns}"):
        run.resumed = True
        going = part.terms if last and part.record.state == "running" else None
        if going:
            limits.add_missing(run, going)
            run.outer, run.senders = run.outer or going.outer, run.senders or going.senders
        for agents, hour, steps, tokens, usd, _ in part.spent:
            unit.share(run, agents, hour * HOUR, Spend(steps, tokens, usd))
            if going:
                limits.carry_over(run, going, agents, {"steps": steps, "tokens": tokens, "usd": usd})
        if last and part.record.kill_reason:
            _set_kill(unit, run, part)


def _set_kill(unit: UnitOfWork, run: StoredRun, part: RunPart) -> None:
    record, has_letter = part.record, part.has_letter
    if run.account.kill and run.account.kill.message == record.kill_message:
        return
    at, budget = record.ended_ns or run.active_ns, record.kill_budget or ""
    run.account.kill = None
    kill = StoredKill(
        Reason(record.kill_reason or ""), record.kill_message or "", budget, at, account=record.kill_account
    )
    if kill.account:
        kill.limit, kill.repeated = _limit(unit, kill.account, kill.reason), not has_letter
    if part.terms and (told := part.terms.own.kill):
        kill.by, kill.limit, kill.used = told.by, told.limit, told.used
    kill.freeze = FREEZE if budget == FREEZE else None
    if kill.freeze and not has_letter:
        run.account.kill, kill.repeated = kill, True  # It was only turned away, which counts as no kill.
    killing.stop(unit, run, kill)
    # A request that a freeze or a shared account refused may have no dead letter, so nobody will let it go.
    run.released = not has_letter and bool(kill.freeze or kill.account)
    run.resumable |= has_letter and bool(kill.freeze or kill.account)


def _limit(unit: UnitOfWork, account_id: str, reason: Reason) -> float | None:
    """The account's limit before any later raise, which would let the run in again."""
    budget, account = shared_accounts.in_force(unit.policy.shared, account_id), unit.account(account_id)
    caps = shared_accounts.limits(budget, account) if budget and account else {}
    return next((DIMENSIONS[name].outward(caps[name]) for name in caps if DIMENSIONS[name].reason is reason), None)


def _follow(unit: UnitOfWork, run: StoredRun, part: RunPart, listed: list[DeliveryRecord]) -> None:
    """Give the run the state that it has in history."""
    record, account, now = part.record, run.account, unit.now
    if record.kill_reason:
        _set_kill(unit, run, part)
    elif account.kill:
        account.kill, account.streaks = None, {}
        unit.tx.notify(KILLS, run.id)
    if record.state != "running":
        ended_ns = record.ended_ns or run.active_ns
        run.finish(ended_ns, (run.outcome or "abandoned") if record.kill_reason else record.state)
        run.active_ns = max(run.active_ns, ended_ns) if record.guarded else max(run.active_ns, record.received_ns)
        account.elapsed_ns, run.error = record.elapsed_ns, record.error
    elif not run.running:
        run.running, run.active_ns = True, now
        account.elapsed_ns, account.running_since_ns = record.elapsed_ns, now if record.guarded else None
    if not record.guarded:
        run.last_span_ns = max(run.last_span_ns, record.ended_ns or record.started_ns + record.elapsed_ns)
    run.resumable |= bool(listed) or record.state in ("paused", "will_retry")
    for each in listed:
        _follow_delivery(run, each, now)
    if not run.listed and record.guarded:
        if run.running and not run.deliveries:
            run.deliveries.append(_leased(StoredDelivery("", 1, run.received_ns, run.started_ns, run.version), now))
        for delivery in run.live if record.state not in ("running", "killed", "abandoned") else ():
            delivery.close(run.ended_ns or now, record.state, record.error)


def _follow_delivery(run: StoredRun, record: DeliveryRecord, now: int) -> None:
    number, run.listed = int(record.id.rpartition("/")[2]), True
    if (delivery := next((each for each in run.deliveries if each.number == number), None)) is None:
        delivery = StoredDelivery("", number, record.received_ns, record.started_ns, record.version, record.part or "")
        run.deliveries = sorted([*run.deliveries, _leased(delivery, now)], key=lambda each: each.number)
    if record.ended_ns is not None:
        delivery.close(record.ended_ns, record.ending, record.error)
    delivery.outcome, delivery.recovery_ns, delivery.implied = record.outcome, record.recovery_ns, False
    delivery.needed_person = record.needed_person


def _leased(delivery: StoredDelivery, now: int) -> StoredDelivery:
    """It is lost unless it has ended, or the run's terms name it so that its worker can renew it."""
    delivery.renew_ns, delivery.alive_ns, delivery.due_ns = _RENEW, now, now + deliveries.LEASE
    return delivery
