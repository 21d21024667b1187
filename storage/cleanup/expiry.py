"""When finished rows leave the ledger's live tables, so that their size depends on the load and not on its age."""

from killcord.storage.cleanup.sweeping import SLICE
from killcord.storage.database import DAY, MINUTE, Database, Tx

RESEND_WINDOW = 5 * MINUTE
"""How long the OpenTelemetry Collector goes on resending by default. Every finished row is kept at least this long."""

GRACE = 7 * DAY
ROOM = 20_000


def forget(db: Database, table: str, before: int) -> bool:
    """Delete one slice of the rows whose `keep_until_ns` is before this time. Returns whether there may be more."""
    oldest = f"SELECT id FROM {table} WHERE keep_until_ns < ? ORDER BY keep_until_ns LIMIT {SLICE}"
    sql = f"DELETE FROM {table} WHERE keep_until_ns < ? AND id IN ({oldest})"
    return db.transact(lambda tx: tx.execute(sql, (before, before))) == SLICE


def horizon(tx: Tx, table: str) -> int:
    """Rows whose `keep_until_ns` is before this time may go. While a table has `ROOM`, they get `GRACE` more."""
    crowded = tx.row(
        f"SELECT keep_until_ns FROM {table} WHERE keep_until_ns < ? ORDER BY keep_until_ns DESC LIMIT 1 OFFSET {ROOM}",
        (tx.now,),
    )
    return max(tx.now - GRACE, crowded[0] if crowded else 0)
