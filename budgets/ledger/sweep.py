"""What happens by the sidecar's own clock, when an agent is silent."""

import logging
from functools import partial

import msgspec

from killcord.budgets.ledger import admission, bounds, deliveries, killing
from killcord.budgets.ledger.saving.lifetimes import lease_due, quiet
from killcord.budgets.ledger.stored import holds
from killcord.budgets.ledger.stored.accounts import StoredRun, decode_run
from killcord.budgets.ledger.unit_of_work import UnitOfWork
from killcord.storage.cleanup.sweeping import SLICE
from killcord.storage.clock import SteadyClock
from killcord.storage.database import DAY, SECOND, Database, Lock, Tx

log = logging.getLogger(__name__)


def review_deadlines(db: Database) -> None:
    """Have the sweep look at every live run, as a new policy may have moved its deadline."""

    def make_due(run_ids: list[str], tx: Tx) -> None:
        tx.lock(Lock.RUN, run_ids)
        tx.rows_in(
            "UPDATE runs SET due_ns = ? WHERE due_ns IS NOT NULL AND id IN ({}) RETURNING id", run_ids, (tx.now,)
        )

    live = [run_id for (run_id,) in db.read(lambda tx: tx.rows("SELECT id FROM runs WHERE due_ns > ?", (tx.now,)))]
    for start in range(0, len(live), SLICE):
        db.transact(partial(make_due, live[start : start + SLICE]))


def follow_clock(db: Database, clock: SteadyClock) -> None:
    """Switch to a system clock that has jumped. Live runs and holds keep the time that they had left."""

    def shift(tx: Tx) -> None:
        for table, due in (("runs", "due_ns"), ("runs", "check_ns"), ("holds", "due_ns")):
            tx.execute(f"UPDATE {table} SET {due} = {due} + ? WHERE {due} IS NOT NULL", (jump,))
        for (state,) in tx.rows("SELECT state FROM runs WHERE due_ns IS NOT NULL OR check_ns IS NOT NULL"):
            try:
                run = decode_run(state)
            except msgspec.DecodeError:
                continue  # The sweep reports it.
            run.active_ns += jump
            for delivery in run.live:
                delivery.alive_ns, delivery.due_ns = delivery.alive_ns + jump, delivery.due_ns + jump
            for account in (run.account, *run.agents.values()):
                if account.running_since_ns is not None:
                    account.running_since_ns += jump
            tx.execute("UPDATE runs SET state = ? WHERE id = ?", (msgspec.msgpack.encode(run), run.id))
        tx.after_commit.append(partial(clock.follow, jump))

    if jump := clock.lasting_jump():
        db.transact(shift)
        log.warning(
            "The system clock has jumped by %+.0f s. Live runs keep the time that they had left.", jump / SECOND
        )


def expire_holds(unit: UnitOfWork, call_ids: list[str]) -> None:
    """Charge, as estimates, the calls whose lease has ended."""
    tx, now = unit.tx, unit.now
    unit.load({run_id for (run_id,) in tx.rows_in("SELECT run_id FROM holds WHERE id IN ({})", call_ids)})
    # Each may have been settled or renewed while this waited for its run's lock.
    for (state,) in tx.rows_in("SELECT state FROM holds WHERE due_ns <= ? AND id IN ({})", call_ids, (now,)):
        admission.expire(unit, holds.decode(state))
    check_runs(unit, [])


def check_runs(unit: UnitOfWork, run_ids: list[str]) -> None:
    """Fire deadlines and close quiet runs, among these and any others that are loaded."""
    now = unit.now
    unit.load(run_ids)
    for run in unit.runs.values():
        deliveries.expire(unit, run)
        if not run.running or lease_due(run):
            continue
        if not run.account.guarded:
            if now < run.active_ns + quiet(run):
                continue
            for delivery in run.live:
                delivery.close_as_seen()
            if ending := run.likely_ending:
                unit.end(run, ending.at_ns, ending.error, ending.agent, ending.state)
            else:
                run.finish(run.last_span_ns, "abandoned")
        elif run.straggling and not run.account.held.steps:
            if now >= run.active_ns + quiet(run):
                run.finish(run.active_ns, run.outcome or ("completed" if run.ends else "abandoned"))
        elif now >= run.active_ns + DAY and _nothing_ends(unit, run):
            run.finish(run.active_ns, "abandoned")
        else:
            killing.enforce(unit, run, bounds.clocks(run, unit.plan(run)), None)
            run.active_ns = now if run.is_block else run.active_ns
    unit.save()


def _nothing_ends(unit: UnitOfWork, run: StoredRun) -> bool:
    """A command with no time limit may have died unheard, and would then be running for ever."""
    timed = any(bound.dimension == "seconds" and not bound.shadow for bound in unit.bounds(run))
    return not (timed or run.account.held.steps)
