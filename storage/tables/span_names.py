"""How instrumentations say what a span is, whose it is and which tool it calls. Counting and SQL both go by these."""

OPERATION = ("gen_ai.operation.name", "llm.request.type")
SPAN_KIND = (
    "openinference.span.kind",
    "traceloop.span.kind",
    "langfuse.observation.type",
    "langsmith.span.kind",
    "genkit:metadata:subtype",
    "spring.ai.kind",
)
VERCEL_OPERATION = ("ai.operationId",)

KINDS = {
    spelling: kind
    for kind, spellings in {
        "model": "chat generate_content text_completion completion embeddings embedding LLM EMBEDDING "
        "doGenerate doStream doEmbed realtime_inference acompletion atext_completion aembedding",
        "tool": "execute_tool handoff agent_handoff TOOL tool toolCall",
        "agent": "invoke_agent invoke_workflow AGENT agent generateText streamText generateObject streamObject",
    }.items()
    for spelling in spellings.split()
}
"""What an operation means, or the last word of Vercel's."""
SPAN_KINDS = KINDS | dict.fromkeys(("generation", "llm", "model", "embedder"), "model") | {"tool_call": "tool"}
CLAUDE_CODE_KINDS = {"claude_code.tool": "tool", "claude_code.interaction": "agent"}
"""By the span's name."""

AGENT = (
    "traceloop.association.properties.lc_agent_name",
    "gen_ai.agent.name",
    "agent.name",
    "ai.telemetry.functionId",
)
GRAPH_NODE = ("graph.node.id",)
METADATA = ("metadata",)
AGENT_IN_METADATA = r'"lc_agent_name":\s*("(?:[^"\\]|\\.){1,1000}")'
PLACEHOLDER_AGENT = "OpenAI Agent"
NODES_AS_AGENTS = "openlit.instrumentation.langgraph"
"""A scope that calls every node of a graph an agent."""
AGENTS_BY_SPAN_NAME = ".smolagents"
"""The end of a scope whose agents' spans are named AGENT.run."""

TOOL = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "spring.ai.tool.definition.name")
TOOL_PREFIX, TOOL_SUFFIX = "execute_tool ", ".tool"
"""With no attribute for a tool's name, it is the span's without these."""
TOOL_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    "tool_arguments",
    "ai.toolCall.args",
    "ai.toolCall.input",
    "spring.ai.tool.call.arguments",
    "gcp.vertex.agent.tool_call_args",
    "traceloop.entity.input",
    "langfuse.observation.input",
    "genkit:input",
    "input.value",
)
"""Not `tool.parameters`, which is mostly the tool's schema, and so the same for every call."""
TOOL_CALL_ID = ("gen_ai.tool.call.id", "tool.id", "ai.toolCall.id")
TOOL_STATUS = ("gen_ai.tool.status", "gen_ai.task.status", "genkit:state")
TOOL_FAILURES = ("error", "failure")
