-- What spans say, read as the collector reads them. Each $-name is filled in from storage/tables/span_names.py.
CREATE OR REPLACE MACRO first_text(attributes, paths) AS
    list_filter(json_extract_string(attributes, paths), lambda text: text <> '')[1];

-- 'model', 'tool', 'agent' or NULL.
CREATE OR REPLACE MACRO span_role(attributes, name) AS CASE
    WHEN starts_with(name, 'claude_code.') THEN ($CLAUDE_CODE_KINDS)[name]
    ELSE coalesce(
        ($KINDS)[first_text(attributes, $OPERATION.paths)],
        ($SPAN_KINDS)[first_text(attributes, $SPAN_KIND.paths)],
        ($KINDS)[split_part(first_text(attributes, $VERCEL_OPERATION.paths), '.', -1)]
    ) END;

-- The agent that a span names itself.
CREATE OR REPLACE MACRO span_agent(attributes, name, scope) AS nullif(trim(regexp_replace(coalesce(
    if(contains(attributes, 'lc_agent_name'),
        try(regexp_extract(first_text(attributes, $METADATA.paths), $AGENT_IN_METADATA, 1)::JSON ->> '$'), NULL),
    CASE WHEN contains(attributes, '"create_agent"') AND first_text(attributes, $OPERATION.paths) = 'create_agent' THEN NULL
        WHEN scope = $NODES_AS_AGENTS AND span_role(attributes, name) = 'agent' THEN NULL
        ELSE nullif(coalesce(
            first_text(attributes, $AGENT.paths),
            CASE WHEN NOT (ends_with(scope, $AGENTS_BY_SPAN_NAME) OR contains(attributes, ($GRAPH_NODE)[1])) THEN NULL
                WHEN span_role(attributes, name) IS DISTINCT FROM 'agent' THEN NULL
                WHEN ends_with(scope, $AGENTS_BY_SPAN_NAME) THEN regexp_replace(name, '\.run$', '')
                ELSE first_text(attributes, $GRAPH_NODE.paths) END
        ), $PLACEHOLDER_AGENT) END
), '\s+', ' ', 'g')), '');

CREATE OR REPLACE MACRO tool_spans() AS TABLE
SELECT *, coalesce(first_text(attributes, $TOOL.paths), name) AS spelt FROM spans
WHERE CASE WHEN regexp_matches(attributes, $TOOL_SIGNS) OR starts_with(name, 'claude_code.')
    THEN span_role(attributes, name) = 'tool' END;

-- The run and the agent of each tool's span, from the spans above it.
CREATE OR REPLACE MACRO tool_owners() AS TABLE
WITH RECURSIVE tools AS MATERIALIZED (
    SELECT trace_id, span_id FROM tool_spans()
), above AS MATERIALIZED (
    SELECT trace_id, span_id, parent_span_id, run_id, span_agent(attributes, name, scope) AS agent
    FROM spans SEMI JOIN tools USING (trace_id)
), walk AS (
    SELECT *, 0 AS height FROM above SEMI JOIN tools USING (trace_id, span_id)
    UNION ALL
    SELECT
        walk.trace_id, walk.span_id, above.parent_span_id, coalesce(walk.run_id, above.run_id),
        coalesce(walk.agent, above.agent), height + 1
    FROM walk JOIN above ON above.trace_id = walk.trace_id AND above.span_id = walk.parent_span_id
    WHERE (walk.run_id ISNULL OR walk.agent ISNULL) AND height < 100
), counted AS (
    -- The runs that a trace was counted under, and that none of its spans names: a resumed job, or a renamed run.
    SELECT trace_id, list(DISTINCT run_id ORDER BY run_id) AS run_ids FROM (
        SELECT trace_id, run_id FROM bare_calls()
        UNION ALL SELECT trace_id, run_id FROM run_parts
        UNION ALL SELECT split_part(delivery_id, '/', -1)[:32], run_id FROM listed_deliveries
    ) ANTI JOIN above USING (trace_id, run_id) WHERE run_id <> trace_id GROUP BY trace_id
)
SELECT trace_id, span_id, agent, if(run_id ISNULL, coalesce(run_ids[1], trace_id), coalesce(
    list_filter(run_ids, lambda id: starts_with(id, run_id || '/') OR starts_with(id, run_id || ' (tenant '))[1], run_id
)) AS run_id
FROM (SELECT trace_id, span_id, max(run_id) AS run_id, max(agent) AS agent FROM walk GROUP BY ALL)
LEFT JOIN counted USING (trace_id);

-- Grouping shows DuckDB that a span has one owner, so it drops that join when no column needs it.
CREATE OR REPLACE VIEW tool_calls AS
WITH found AS (
    SELECT
        * EXCLUDE (run_id), attributes ->> 'error.type' AS declared_type,
        list_filter(events, lambda event: event.name = 'exception' AND status <> 'ok')[-1].attributes AS raised
    FROM tool_spans() AS call
    -- Two instrumentations of one call nest their spans, and the outer one stands for both.
    ANTI JOIN tool_spans() AS parent ON parent.trace_id = call.trace_id AND parent.span_id = call.parent_span_id
        AND parent.spelt = call.spelt AND parent.scope IS DISTINCT FROM call.scope
)
SELECT
    run_id, agent,
    CASE WHEN spelt <> name THEN spelt
        WHEN starts_with(name, 'claude_code.') THEN coalesce(attributes ->> 'tool_name', name)
        ELSE coalesce(first_text(attributes, $TOOL.paths), if(ends_with(name, $TOOL_SUFFIX), name[:-1 - len($TOOL_SUFFIX)],
            if(starts_with(name, $TOOL_PREFIX), name[len($TOOL_PREFIX) + 1:], name))) END AS tool,
    first_text(attributes, $TOOL_CALL_ID.paths) AS tool_call_id, first_text(attributes, $TOOL_ARGUMENTS.paths) AS arguments,
    status = 'error' OR coalesce(declared_type, '') <> '' OR raised NOTNULL
        OR coalesce(list_has_any(json_extract_string(attributes, $TOOL_STATUS.paths), $TOOL_FAILURES), false) AS failed,
    coalesce(raised ->> 'exception.type', nullif(declared_type, '')) AS error_type,
    coalesce(raised ->> 'exception.message', if(status = 'error', nullif(status_message, ''), NULL)) AS error,
    service, version, started_at, ended_at, seconds, trace_id, span_id, received_at
FROM found LEFT JOIN (
    SELECT trace_id, span_id, max(run_id) AS run_id, max(agent) AS agent FROM tool_owners() GROUP BY trace_id, span_id
) USING (trace_id, span_id);

-- A run's spans, in no order, each with what it inherits from the spans above it.
-- A trace may hold several runs: a span belongs to the run named nearest above it, or to each if none is named.
CREATE OR REPLACE MACRO run_spans(wanted) AS TABLE
WITH RECURSIVE costs AS MATERIALIZED (
    SELECT
        trace_id, span_id, arg_min(agent, started_at) AS caller, arg_min(model, started_at) AS model,
        count(*) AS steps, sum(tokens)::BIGINT AS tokens, sum(usd) AS usd
    FROM bare_calls() WHERE run_id = wanted GROUP BY ALL
), traces AS MATERIALIZED (
    SELECT trace_id FROM run_parts WHERE run_id = wanted
    UNION SELECT trace_id FROM costs
    UNION SELECT trace_id FROM spans WHERE run_id = wanted
), found AS MATERIALIZED (
    SELECT *, row_number() OVER (ORDER BY started_ns, ended_ns DESC, span_id) AS place
    FROM (SELECT DISTINCT ON (trace_id, span_id) * FROM spans WHERE trace_id IN (FROM traces))
    LEFT JOIN costs USING (trace_id, span_id)
), edges AS MATERIALIZED (
    SELECT
        child.place, parent.place AS parent, child.run_id, child.caller,
        if(child.caller ISNULL, span_agent(child.attributes, child.name, child.scope), NULL) AS declared
    FROM found AS child LEFT JOIN found AS parent
        ON child.trace_id = parent.trace_id AND child.parent_span_id = parent.span_id AND child.place <> parent.place
), named AS MATERIALIZED (
    SELECT place, parent, run_id, declared, coalesce(caller, if(list_contains(callers, declared), declared, NULL)) AS agent
    FROM edges, (SELECT list(DISTINCT caller) AS callers FROM costs)
), walk AS (
    SELECT place, run_id, declared, [place] AS path, coalesce(agent, declared) AS entered,
        if(entered ISNULL, []::VARCHAR[], [entered]) AS agents, entered NOTNULL AS starts_agent
    FROM named WHERE parent ISNULL
    UNION ALL
    SELECT
        named.place, coalesce(named.run_id, walk.run_id), coalesce(named.declared, walk.declared), path || [named.place],
        coalesce(agent, nullif(named.declared, walk.declared)) AS its_agent,
        -- An agent that is entered again from inside itself keeps its place. Another run keeps only the nearest agent.
        CASE WHEN named.run_id IS DISTINCT FROM walk.run_id AND named.run_id NOTNULL
                THEN list_distinct([coalesce(its_agent, agents[-1])])
            WHEN its_agent ISNULL THEN agents
            WHEN list_contains(agents, its_agent) THEN agents[:list_position(agents, its_agent)]
            ELSE agents || [its_agent] END AS its_agents,
        its_agents <> agents
    FROM walk JOIN named ON named.parent = walk.place WHERE len(path) < 100
)
SELECT
    found.* EXCLUDE (caller), path, coalesce(caller, agents[-1]) AS agent, coalesce(agents, []) AS agents, starts_agent
FROM found LEFT JOIN walk USING (place) WHERE coalesce(walk.run_id, found.run_id, wanted) = wanted;

CREATE OR REPLACE MACRO run_tree(wanted) AS TABLE
SELECT
    row_number() OVER (ORDER BY path NULLS LAST, place) AS position, coalesce(len(path) - 1, 0) AS depth,
    agent, model, steps, tokens, usd, * EXCLUDE (place, path, agents, starts_agent, agent, model, steps, tokens, usd)
FROM run_spans(wanted) ORDER BY position;

-- `walked` names a table of the run's `run_spans`. Amounts are the counted calls', and times are the ledger's.
-- Spans give only what those do not: the place of an agent that made no call, and the time of one that was not timed.
CREATE OR REPLACE MACRO agents_among(wanted, walked) AS TABLE
WITH entered AS MATERIALIZED (
    SELECT agents[-1] AS agent, agents AS path, place, started_ns, ended_ns FROM query_table(walked)
    WHERE starts_agent AND agents[-1] NOTNULL
), first_paths AS MATERIALIZED (
    SELECT agent, arg_min(path, place) AS path FROM entered GROUP BY agent
), parts AS MATERIALIZED (
    SELECT agent_ns FROM run_parts WHERE run_id = wanted
    QUALIFY guarded OR coalesce(started_at > max(coalesce(ended_at, started_at))
        OVER (ORDER BY received_at ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), true)
), has AS (
    -- Older history has no agents' clocks, and the oldest no `outer_agents`.
    SELECT count(*) = count(agent_ns) AS clocks FROM parts
), timed AS MATERIALIZED (
    SELECT key AS agent, nullif(sum(value), 0) / 1e9 AS seconds
    FROM (SELECT unnest(map_entries(agent_ns), recursive := true) FROM parts) GROUP BY key
), work AS MATERIALIZED (
    SELECT
        CASE WHEN agent ISNULL THEN [] WHEN clocks OR outer_agents NOTNULL THEN list_append(outer_agents, agent)
            ELSE coalesce(path, [agent]) END AS path,
        true AS is_call, 1 AS steps, tokens, usd, model, epoch_ns(started_at) AS started_ns, epoch_ns(ended_at) AS ended_ns
    FROM bare_calls() LEFT JOIN first_paths USING (agent), has WHERE run_id = wanted
    UNION ALL BY NAME
    SELECT parent_agents AS path, total_steps AS steps, total_tokens AS tokens, total_usd AS usd
    FROM nested_runs(wanted) WHERE len(parent_agents) > 0
), shares AS MATERIALIZED (
    SELECT *, is_call AND agent IS NOT DISTINCT FROM path[-1] AS is_own
    FROM (SELECT unnest(if(path = [], [NULL], list_distinct(path))) AS agent, * FROM work)
), amounts AS (
    SELECT
        agent, coalesce(sum(COLUMNS('^(steps|tokens|usd)$')) FILTER (is_own), 0),
        coalesce(sum(COLUMNS('^(steps|tokens|usd)$')), 0) AS "total_\1",
        list_sort(list_distinct(list(DISTINCT model) FILTER (is_own))) AS models,
        -- An agent that several others call is placed under the innermost one that is around them all.
        list_reduce(list(DISTINCT path[:list_position(path, agent) - 1]),
            lambda kept, other: list_filter(kept, lambda name: list_contains(other, name))) AS around
    FROM shares GROUP BY agent
), periods AS (
    SELECT *, max(ended_ns) OVER (
        PARTITION BY agent ORDER BY started_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reached_ns
    FROM (
        SELECT agent, started_ns, ended_ns FROM shares WHERE is_call
        UNION ALL SELECT agent, started_ns, ended_ns FROM entered WHERE started_ns BETWEEN 1 AND ended_ns
    )
), seen AS (
    SELECT
        agent, sum(greatest(ended_ns - greatest(started_ns, reached_ns), 0)) / 1e9 AS seconds,
        make_timestamptz((min(started_ns) // 1000)::BIGINT) AS started_at,
        make_timestamptz((max(ended_ns) // 1000)::BIGINT) AS ended_at
    FROM periods GROUP BY agent
), names AS (
    SELECT agent FROM shares UNION SELECT agent FROM timed UNION SELECT agent FROM first_paths, has WHERE NOT clocks
)
SELECT
    names.agent, if(total_steps ISNULL, path[-2], around[-1]) AS parent_agent,
    coalesce(COLUMNS('^(total_)?(steps|tokens)$'), 0)::BIGINT AS "\0", coalesce(COLUMNS('^(total_)?usd$'), 0) AS "\0",
    coalesce(timed.seconds, seen.seconds) AS seconds, coalesce(models, []) AS models, started_at, ended_at
FROM names
LEFT JOIN amounts ON names.agent IS NOT DISTINCT FROM amounts.agent
LEFT JOIN seen ON names.agent IS NOT DISTINCT FROM seen.agent
LEFT JOIN timed ON names.agent = timed.agent
LEFT JOIN first_paths ON names.agent = first_paths.agent;

-- With `walked` as a parameter, DuckDB leaves binding this until it is used, and so history opens sooner.
CREATE OR REPLACE MACRO run_agents(wanted, walked := 'its_spans') AS TABLE
WITH its_spans AS (FROM run_spans(wanted)) FROM agents_among(wanted, walked) ORDER BY usd DESC, agent;
