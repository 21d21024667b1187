"""What each agent of a run used, and for how long it was at work."""

from itertools import groupby

from killcord.exporters.history.queries.rows import Connection, Row, rows

COLUMNS = ("depth", "agent", "parent", "steps", "tokens", "usd", "own_usd", "seconds", "models")
_AMOUNTS = ("steps", "tokens", "nano_usd")

# Spans give the shape and the time. The amounts are the counted calls', so they add up even where spans are missing.
_BY_PATH = """
WITH tree AS MATERIALIZED (
    SELECT trace_id, span_id, agents, starts_agent, place, started_ns, ended_ns FROM {spans}
), first_paths AS (
    SELECT agents[-1] AS agent, arg_min(agents, place) AS agents FROM tree WHERE starts_agent GROUP BY ALL
), work AS (
    SELECT
        CASE WHEN agent ISNULL THEN [] WHEN tree.agents[-1] = agent THEN tree.agents
            ELSE coalesce(first_paths.agents, [agent]) END AS path,
        epoch_ns(started_at) AS started_ns, epoch_ns(ended_at) AS ended_ns, 1 AS steps, tokens, nano_usd, model
    FROM calls LEFT JOIN tree USING (trace_id, span_id) LEFT JOIN first_paths USING (agent) WHERE run_id = $id
    UNION ALL BY NAME
    SELECT agents AS path, started_ns, ended_ns FROM tree WHERE starts_agent AND started_ns BETWEEN 1 AND ended_ns
), reached AS (
    SELECT *, max(ended_ns) OVER earlier AS at_ns FROM work
    WINDOW earlier AS (PARTITION BY path ORDER BY started_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
)
SELECT
    path, coalesce(sum(COLUMNS('^(steps|tokens|nano_usd)$')), 0),
    list_sort(list_distinct(list(DISTINCT model))) AS models,
    sum(greatest(ended_ns - greatest(started_ns, at_ns), 0)) / 1e9 AS seconds,
    min(started_ns) / 1e9 AS started_at, max(ended_ns) / 1e9 AS ended_at
FROM reached GROUP BY path ORDER BY started_at, ended_at DESC, path
"""


def as_tree(history: Connection, run: Row) -> list[Row]:
    """The run, then each agent under the one that called it. A row includes the agents beneath it."""
    tree: dict[tuple[str, ...], Row] = {(): _empty()}
    for own in rows(history, _BY_PATH.format(spans="run_spans($id)"), id=run["run_id"]):
        for depth in range(len(own["path"]) + 1):
            row = tree.setdefault(tuple(own["path"][:depth]), _empty())
            row |= {name: row[name] + own[name] for name in _AMOUNTS}
        row |= {"own_usd": own["nano_usd"] / 1e9, "seconds": own["seconds"], "models": own["models"]}
    tree[()]["seconds"] = run["seconds"]
    place = {path: position for position, path in enumerate(tree)}
    found = []
    for path in sorted(tree, key=lambda path: [place[path[: depth + 1]] for depth in range(len(path))]):
        *_, parent, name = (None, None, *path)
        row = tree[path] | {"depth": len(path), "agent": name, "parent": parent, "usd": tree[path]["nano_usd"] / 1e9}
        found.append({column: row[column] for column in COLUMNS})
    return found


def by_name(history: Connection, run_id: str, spans: str) -> list[Row]:
    """One row per agent, with only its own calls, the most expensive first. `spans` is a table of `run_spans`."""
    found = []
    each = sorted(rows(history, _BY_PATH.format(spans=spans), id=run_id), key=lambda own: own["path"][-1:])
    for last, group in groupby(each, lambda own: own["path"][-1:]):
        paths = list(group)
        sums = {name: sum(own[name] for own in paths) for name in (*_AMOUNTS, "seconds")}
        times = {
            "started_at": min(own["started_at"] for own in paths),
            "ended_at": max(own["ended_at"] for own in paths),
        }
        found.append({"agent": next(iter(last), None), "usd": sums.pop("nano_usd") / 1e9} | sums | times)
    return sorted(found, key=lambda row: -row["usd"])


def _empty() -> Row:
    return dict.fromkeys(_AMOUNTS, 0) | {"own_usd": 0.0, "seconds": 0.0, "models": []}
