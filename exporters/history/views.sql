CREATE OR REPLACE MACRO to_usd(nano_usd) AS nano_usd * 0.000000001;
CREATE OR REPLACE MACRO seconds_between(earlier, later) AS (epoch_us(later) - epoch_us(earlier)) / 1e6;

CREATE OR REPLACE VIEW spans AS
SELECT
    trace_id, span_id, parent_span_id, run_id, name,
    coalesce(['unspecified', 'internal', 'server', 'client', 'producer', 'consumer'][greatest(kind::BIGINT + 1, 0)],
             kind::VARCHAR) AS kind,
    service, version, started_at,
    make_timestamptz((ended_ns // 1000)::BIGINT) AS ended_at,
    (ended_ns::HUGEINT - started_ns) / 1e9 AS seconds,
    coalesce(['unset', 'ok', 'error'][greatest(status::BIGINT + 1, 0)], status::VARCHAR) AS status,
    status_message, attributes, events, links, resource::JSON AS resource, scope, scope_version,
    resource_details::JSON AS resource_details, scope_details::JSON AS scope_details,
    trace_state, flags, dropped_attributes, dropped_events, dropped_links, started_ns, ended_ns, received_at
FROM query(killcord_rows('spans'));

CREATE OR REPLACE VIEW calls AS
SELECT
    * EXCLUDE (received_at), input_tokens + output_tokens AS tokens, to_usd(nano_usd) AS usd,
    seconds_between(started_at, ended_at) AS seconds, received_at
FROM query(killcord_rows('calls'));

-- A run has a further part for each time that it went on after the ledger had let it go.
CREATE OR REPLACE VIEW run_parts AS
SELECT
    * EXCLUDE (received_at, elapsed_ns), tags['tenant'] AS tenant, to_usd(nano_usd) AS usd,
    elapsed_ns / 1e9 AS seconds, received_at
FROM query(killcord_rows('runs'));

CREATE OR REPLACE VIEW runs AS
WITH repeated AS MATERIALIZED (
    SELECT run_id FROM run_parts SEMI JOIN (SELECT run_id FROM run_parts WHERE may_repeat IS NOT false) USING (run_id)
    GROUP BY run_id HAVING count(*) > 1
), parts AS (
    -- Spans that began before an earlier part ended were only sent again.
    SELECT *, guarded OR coalesce(started_at > max(coalesce(ended_at, started_at)) OVER earlier, true) AS adds
    FROM run_parts SEMI JOIN repeated USING (run_id)
    WINDOW earlier AS (PARTITION BY run_id ORDER BY received_at ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
), totals AS (
    SELECT
        run_id, min(COLUMNS('^(started_at|day|received_at)$')), max(ended_at) AS ended_at, bool_or(guarded) AS guarded,
        arg_max(COLUMNS('^(name|service|version|trace_id|tenant)$'), received_at),
        arg_max(tags, (cardinality(tags), received_at)) AS tags,
        sum(COLUMNS('^(steps|tokens|nano_usd|retries|.*_calls)$')) FILTER (adds)::BIGINT,
        sum(seconds) FILTER (adds) AS seconds
    FROM parts GROUP BY run_id
)
SELECT * EXCLUDE (may_repeat) FROM run_parts ANTI JOIN repeated USING (run_id)
UNION ALL BY NAME
SELECT totals.* REPLACE (if(state = 'running', NULL, totals.ended_at) AS ended_at), to_usd(totals.nano_usd) AS usd,
    last.* EXCLUDE (run_id)
FROM totals JOIN (
    SELECT DISTINCT ON (run_id) run_id, COLUMNS('^(state|error|.*kill_.*)$')
    FROM parts ORDER BY run_id, NOT adds, state = 'abandoned', received_at DESC
) AS last USING (run_id);

CREATE OR REPLACE VIEW operations AS
SELECT * EXCLUDE (received_at, recovery_ns), recovery_ns / 1e9 AS recovery_seconds, received_at
FROM query(killcord_rows('operations'));

CREATE OR REPLACE VIEW attempts AS
SELECT * EXCLUDE (received_at), seconds_between(started_at, ended_at) AS seconds, received_at
FROM query(killcord_rows('attempts'));

CREATE OR REPLACE VIEW dead_letters AS
SELECT * EXCLUDE (received_at), received_at FROM query(killcord_rows('dead_letters'));

CREATE OR REPLACE VIEW approvals AS
SELECT * EXCLUDE (received_at, valid_ns), valid_ns / 1e9 AS valid_seconds, received_at
FROM query(killcord_rows('approvals'));

CREATE OR REPLACE VIEW stages AS
SELECT * EXCLUDE (received_at), seconds_between(started_at, ended_at) AS seconds, received_at
FROM query(killcord_rows('stages'));

CREATE OR REPLACE VIEW run_results AS
SELECT * EXCLUDE (received_at), received_at FROM query(killcord_rows('run_results'))
QUALIFY row_number() OVER (PARTITION BY run_id ORDER BY received_at DESC) = 1;

-- A filter on `day` skips the files of other days, by the bounds in their footers.
CREATE OR REPLACE VIEW cost_by_agent AS SELECT day, service, agent, $SUMS FROM calls GROUP BY ALL;
CREATE OR REPLACE VIEW cost_by_model AS SELECT day, service, provider, model, $SUMS FROM calls GROUP BY ALL;
CREATE OR REPLACE VIEW cost_by_day AS SELECT day, $SUMS FROM calls GROUP BY ALL;
CREATE OR REPLACE VIEW cost_by_tenant AS
SELECT day, tenant, $SUMS
FROM calls LEFT JOIN (SELECT run_id, arg_max(tenant, received_at) AS tenant FROM run_parts WHERE tenant NOTNULL GROUP BY ALL)
    USING (run_id)
GROUP BY ALL;

CREATE OR REPLACE VIEW versions AS
WITH each_version AS (
    SELECT
        service, version, min(started_at) AS first_seen_at, max(started_at) AS last_seen_at, count(*) AS runs,
        count(*) FILTER (state <> 'running') AS finished_runs,
        avg(nano_usd) FILTER (state <> 'running') / 1e9 AS usd_per_run,
        avg(tokens) FILTER (state <> 'running') AS tokens_per_run,
        avg(steps) FILTER (state <> 'running') AS steps_per_run,
        avg(seconds) FILTER (state <> 'running') AS seconds_per_run,
        avg((state = 'killed')::INTEGER) FILTER (state <> 'running') AS kill_rate,
        avg((lettered.run_id NOTNULL)::INTEGER) FILTER (state <> 'running' OR lettered.run_id NOTNULL)
            AS dead_letter_rate
    FROM runs LEFT JOIN (SELECT DISTINCT run_id FROM dead_letters) AS lettered ON runs.run_id = lettered.run_id
    GROUP BY service, version
)
SELECT *, lag(COLUMNS('^(version|runs|.*_per_run|.*_rate)$')) OVER deploys AS "previous_\1"
FROM each_version WINDOW deploys AS (PARTITION BY service ORDER BY first_seen_at, version);

-- A trace may hold several runs: a span belongs to the run named nearest above it, or to each if none is named.
CREATE OR REPLACE MACRO run_tree(wanted) AS TABLE
WITH RECURSIVE its_calls AS MATERIALIZED (
    SELECT trace_id, span_id, agent, model, tokens, usd, started_at FROM calls WHERE run_id = wanted
), traces AS MATERIALIZED (
    SELECT trace_id FROM run_parts WHERE run_id = wanted
    UNION SELECT trace_id FROM its_calls
    UNION SELECT trace_id FROM spans WHERE run_id = wanted
), found AS MATERIALIZED (
    SELECT *, row_number() OVER (ORDER BY started_ns, ended_ns DESC, span_id) AS place FROM (
        SELECT DISTINCT ON (trace_id, span_id) * FROM spans WHERE trace_id IN (FROM traces)
    )
), nodes AS MATERIALIZED (
    SELECT child.place, parent.place AS parent, child.run_id, child.attributes ->> 'gen_ai.agent.name' AS agent
    FROM found AS child LEFT JOIN found AS parent
        ON child.trace_id = parent.trace_id AND child.parent_span_id = parent.span_id AND child.place <> parent.place
), walk AS (
    SELECT place, run_id, agent, [place] AS path FROM nodes WHERE parent ISNULL
    UNION ALL
    SELECT nodes.place, coalesce(nodes.run_id, walk.run_id), coalesce(nodes.agent, walk.agent), path || [nodes.place]
    FROM walk JOIN nodes ON nodes.parent = walk.place WHERE len(path) < 100
), costs AS (
    SELECT
        trace_id, span_id, arg_min(agent, started_at) AS agent, arg_min(model, started_at) AS model,
        count(*) AS steps, sum(tokens)::BIGINT AS tokens, sum(usd) AS usd
    FROM its_calls GROUP BY ALL
)
SELECT
    row_number() OVER (ORDER BY path NULLS LAST, place) AS position, coalesce(len(path) - 1, 0) AS depth,
    coalesce(costs.agent, walk.agent) AS agent, model, steps, tokens, usd, found.* EXCLUDE (place)
FROM found LEFT JOIN walk USING (place) LEFT JOIN costs USING (trace_id, span_id)
WHERE coalesce(walk.run_id, found.run_id, wanted) = wanted
ORDER BY position;
