"""The SQL that turns history's files into views, for Python and for the stock DuckDB CLI alike."""

import glob
import re
from functools import cache
from importlib.resources import files

from killcord.budgets.records import CALLS
from killcord.exporters.history.files.parts import NAME
from killcord.exporters.history.files.store import LocalStore, Store
from killcord.exporters.history.files.tables import TABLES, Table
from killcord.storage.tables import span_names

SCRIPT = "views.sql"
_TOOL_SIGNS = '[".]({})"'.format("|".join(word for word, kind in span_names.SPAN_KINDS.items() if kind == "tool"))
"""Found in the attributes of a tool's span. Looking for it is far quicker than parsing them."""

_SUMS = """
    count(*) AS steps, to_usd(sum(nano_usd)) AS usd, sum(input_tokens) + sum(output_tokens) AS tokens,
    sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
    sum(cache_read_tokens) AS cache_read_tokens, sum(cache_saved_usd) AS cache_saved_usd,
    count(*) FILTER (estimated OR unpriced OR nano_usd ISNULL) AS uncertain_steps
"""

# The same choice as `parts.readable` makes.
_LISTING = r"""
SET VARIABLE killcord_files = (
    WITH named AS (
        SELECT file, unnest(regexp_extract(file, {name}, ['tab', 'day', 'stream', 'lo', 'hi', 'generation', 'kind']))
        FROM glob({pattern}) WHERE regexp_matches(file, {name})
    ), chosen AS (
        SELECT tab, unnest(list_reduce(
            list([{{'file': file, 'kind': kind, 'lo': lo::BIGINT, 'hi': hi::BIGINT}}]
                 ORDER BY lo::BIGINT, hi::BIGINT DESC, generation::BIGINT DESC, kind),
            lambda kept, part: if(part[1].lo > kept[-1].hi, kept || part, kept)
        ), recursive := true)
        FROM named GROUP BY tab, day, stream
    )
    SELECT map(list(tab), list(paths)) FROM (
        SELECT tab, list(regexp_replace(file, '[*?\[]', '[\0]', 'g') ORDER BY file) AS paths
        FROM chosen WHERE kind = 'parquet' GROUP BY tab
    )
);
"""


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@cache
def definitions() -> str:
    """The views. Each reads `query(killcord_rows(TABLE))`, where `killcord_rows` gives `no_rows` or `rows`."""
    text = "\n".join(files(__package__).joinpath(name).read_text() for name in (SCRIPT, "traces.sql"))
    return re.sub(r"\$([A-Z_]+)(\.paths)?", _filled, text)


def _filled(found: re.Match[str]) -> str:
    """`$NAME` is that constant of `span_names`, and `$NAME.paths` has the JSON path of each of its attributes."""
    if found[1] == "SUMS":
        return _SUMS
    value = _TOOL_SIGNS if found[1] == "TOOL_SIGNS" else getattr(span_names, found[1])
    if isinstance(value, str):
        return literal(value)
    if isinstance(value, dict):
        return "MAP {" + ", ".join(f"{literal(key)}: {literal(kind)}" for key, kind in value.items()) + "}"
    return "[" + ", ".join(literal(f'$."{key}"' if found[2] else key) for key in value) + "]"


@cache
def no_rows(table: Table) -> str:
    columns = (f'NULL::{type.sql} AS "{name}"' for name, type in table.types.items() if name[0] != "_")
    return f"SELECT {', '.join(columns)} WHERE false"


def rows(table: Table, paths: str) -> str:
    """Each row of these files once, in its newest state. `paths` is an SQL list."""
    scan = f"read_parquet({paths}, union_by_name = true, hive_partitioning = false)"
    flagged = f"(SELECT NULL::BOOLEAN AS _repeats WHERE false UNION ALL BY NAME FROM {scan})"
    if table.record is None:
        standing = (
            f"FROM {scan} AS stored ANTI JOIN (SELECT trace_id, span_id, received_at FROM {flagged} WHERE _repeats) "
            "AS later ON stored.trace_id = later.trace_id AND stored.span_id = later.span_id "
            "AND stored.received_at < later.received_at"
        )
    else:
        newer = f"SELECT _key, received_at, max(_batch) AS _batch FROM {scan} WHERE _revises GROUP BY ALL"
        standing = (
            f"FROM {scan} AS stored ANTI JOIN newer ON stored._key = newer._key "
            "AND stored.received_at = newer.received_at AND stored._batch < newer._batch"
        )
        if table.name == CALLS:
            newer = f"SELECT _key, received_at, _batch, _repeats FROM {flagged} WHERE _revises"
            standing += (
                " ANTI JOIN (FROM newer WHERE _repeats) AS later "
                "ON stored._key = later._key AND stored.received_at < later.received_at"
            )
        standing = f"(WITH newer AS ({newer}) {standing} WHERE NOT _deleted)"
    # The first half supplies any column that was added after the files were written.
    names = ", ".join(f'"{name}"' for name in table.types if name[0] != "_")
    return f"SELECT {names} FROM ({no_rows(table)} UNION ALL BY NAME {standing})"


def script(store: Store) -> str:
    """SQL that gives any DuckDB the views, over the files that there are when it is read."""
    root = glob.escape(store.root) if isinstance(store, LocalStore) else f"s3://{store.root}"
    cases = []
    for name, table in TABLES.items():
        paths = f"getvariable('killcord_files')[{literal(name)}]"
        choice = f"if({paths} IS NULL, {literal(no_rows(table))}, {literal(rows(table, paths))})"
        cases.append(f"    WHEN {literal(name)} THEN {choice}\n")
    return (
        "-- killcord's history, for the DuckDB CLI: duckdb -init views.sql\n"
        "-- The views show history as it is when this file is read. To catch up: .read views.sql\n"
        "SET TimeZone = 'UTC';\n"
        "RESET VARIABLE killcord_files;\n"
        f"CREATE OR REPLACE MACRO killcord_rows(tab) AS CASE tab\n{''.join(cases)}END;\n\n"
        + definitions()
        + _LISTING.format(name=literal(NAME), pattern=literal(f"{root}/*/*/*"))
    )
