"""What people have decided: resolutions, kills, settlements and approvals."""

from killcord.exporters.history.queries.rows import Connection, Row, rows
from killcord.recovery.dead_letters.filing import AUTOMATIC

_DECIDED = """
    FROM (
        SELECT dead_letter_id AS id, resolved_at AS "at", resolved_by AS "by", 'resolved' AS decision,
            reason AS subject, note, run_id
        FROM dead_letters WHERE resolved_by <> $automatic
        UNION ALL BY NAME
        SELECT 'kill/' || dead_letter_id AS id, created_at AS "at", 'killed' AS decision, run_id,
            coalesce(run_name, 'run') AS subject, unnest(regexp_extract(error, $kill_message, ['by', 'note']))
        FROM dead_letters WHERE kind = 'kill' AND reason = 'killed_by_operator'
        UNION ALL BY NAME
        SELECT operation_id AS id, coalesce(settled_at, started_at) AS "at", decided_by AS "by", 'settled' AS decision,
            name AS subject, decision_note AS note, state, receipt, run_id
        FROM operations WHERE decided_by NOTNULL
        UNION ALL BY NAME
        SELECT approval_id AS id, decided_at AS "at", decided_by AS "by", state AS decision,
            name AS subject, note, run_id
        FROM approvals WHERE decided_by NOTNULL
    ) WHERE $after_us::BIGINT IS NULL OR (epoch_us("at"), id) < ($after_us, $after_id::VARCHAR)
    ORDER BY "at" DESC, id DESC LIMIT $limit
"""
_KILL_MESSAGE = r"""(?s)^Run (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*") was killed by (.*?)(?:: (.*)|\.)$"""
"""History has who killed a run, and why, only in the kill's message."""


def decided(history: Connection, after: tuple[int, str] | None, limit: int) -> list[Row]:
    """The newest first. `after` is the last one of the page before: its time in microseconds, and its id."""
    params = dict(zip(("after_us", "after_id"), after or (None, None), strict=True))
    return rows(history, _DECIDED, automatic=AUTOMATIC, kill_message=_KILL_MESSAGE, limit=limit, **params)
