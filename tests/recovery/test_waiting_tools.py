"""A tool call that stops to wait for approval is no effect. The spans are those of the real frameworks."""

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from killcord.recovery import records
from killcord.testing import MockProvider, Reply, ToolCall
from tests import otlp

pytestmark = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture
def traced(desk):
    """A tracer provider, and a function that gives the outcomes of the attempts in its spans."""
    desk.policy("side_effects: [refund]")
    provider, kept = TracerProvider(resource=Resource({"killcord.run.id": "r"})), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))

    def outcomes():
        for span in kept.get_finished_spans():
            desk.send(encode_spans([span]).SerializeToString())
        return [each.outcome for each in sorted(desk.history(records.ATTEMPTS), key=lambda each: each.started_ns)]

    return provider, outcomes


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ("GraphInterrupt((Interrupt(value='Cancel it?', response_schema=None),))", "rejected"),
        ("(Interrupt(value='Cancel it?'),)", "rejected"),
        ("NodeInterrupt: May I?", "rejected"),
        ("killcord.errors.ApprovalRequired: no response yet", "rejected"),
        ("CallDeferred", "rejected"),
        ("KeyboardInterrupt()", "unknown"),
        ("TimeoutError: after ApprovalRequired", "unknown"),
    ],
)
def test_a_pause_is_known_by_its_type_whatever_it_asks(desk, error, outcome):
    desk.policy("side_effects: [refund]")
    desk.spans(otlp.tool_use('{"order": 1}', error=error))
    assert [each.outcome for each in desk.history(records.ATTEMPTS)] == [outcome]


@pytest.mark.slow
def test_langgraphs_interrupt(traced):
    from langchain_core.tools import tool
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph
    from langgraph.types import Command, interrupt
    from openinference.instrumentation.langchain import LangChainInstrumentor

    @tool
    def refund(order: str) -> str:
        """Refund an order."""
        return interrupt("Refund?")

    builder = StateGraph(dict).add_node("pay", lambda state: {"paid": refund.invoke({"order": "A"})})
    graph, config = builder.add_edge(START, "pay").compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    provider, outcomes = traced
    LangChainInstrumentor().instrument(tracer_provider=provider)
    try:
        graph.invoke({"order": "A"}, config)
        graph.invoke(Command(resume="yes"), config)
    finally:
        LangChainInstrumentor().uninstrument()
    assert outcomes() == ["rejected", "confirmed"]


@pytest.mark.slow
def test_the_traceback_in_a_langchain_tools_status_does_not_decide_its_outcome(traced):
    from langchain_core.tools import tool
    from openinference.instrumentation.langchain import LangChainInstrumentor

    errors = [ConnectionRefusedError(), PermissionError("denied"), TimeoutError(), KeyError("id")]

    @tool
    def refund(order: int) -> str:
        """Refund an order."""
        raise errors[order]

    provider, outcomes = traced
    LangChainInstrumentor().instrument(tracer_provider=provider)
    try:
        for order, error in enumerate(errors):
            with pytest.raises(type(error)):
                refund.invoke({"order": order})
    finally:
        LangChainInstrumentor().uninstrument()
    assert outcomes() == ["retryable", "rejected", "unknown", "unknown"]


@pytest.mark.slow
@pytest.mark.parametrize("approved", [True, False])
def test_pydantic_ais_deferral(traced, approved):
    from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, DeferredToolResults, RunContext
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.models.test import TestModel

    provider, outcomes = traced
    agent = Agent(TestModel(), output_type=[str, DeferredToolRequests])
    agent.instrument = InstrumentationSettings(tracer_provider=provider)

    @agent.tool
    def refund(context: RunContext, order: str) -> str:
        if not context.tool_call_approved:
            raise ApprovalRequired
        return "done"

    asked = agent.run_sync("Refund it.")
    answers = DeferredToolResults(approvals={call.tool_call_id: approved for call in asked.output.approvals})
    agent.run_sync(message_history=asked.all_messages(), deferred_tool_results=answers)
    found = outcomes()
    assert (found[0], found.count("confirmed")) == ("rejected", approved)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("needs_approval", "expected"),
    [(True, ["rejected", "confirmed"]), (False, ["confirmed", "confirmed"])],
)
def test_openai_agents_approval_is_told_from_a_tool_that_returns_nothing(traced, needs_approval, expected):
    import asyncio

    import agents
    from openai import AsyncOpenAI
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    @agents.function_tool(needs_approval=needs_approval)
    def refund(order: str) -> str | None:
        """Refund an order."""
        return "done" if needs_approval else None

    def reply(request):
        is_done = request.body["messages"][-1]["role"] == "tool"
        return Reply() if is_done else Reply(tool_calls=[ToolCall("refund", {"order": "A"})])

    async def run_twice(url):
        async with AsyncOpenAI(base_url=url, api_key="none") as client:
            agent = agents.Agent("clerk", model=agents.OpenAIChatCompletionsModel("gpt-4o", client), tools=[refund])
            first = await agents.Runner.run(agent, again := "Refund it.")
            if needs_approval:
                (again := first.to_state()).approve(first.interruptions[0])
            with agents.trace("again"):
                await agents.Runner.run(agent, again)

    provider, outcomes = traced
    tracing, before = agents.tracing.provider.DefaultTraceProvider(), agents.tracing.get_trace_provider()
    tracing.set_disabled(False)
    agents.set_trace_provider(tracing)
    OpenAIAgentsInstrumentor().instrument(tracer_provider=provider)
    try:
        with MockProvider(reply) as mock:
            asyncio.run(run_twice(f"{mock.url}/v1"))
    finally:
        OpenAIAgentsInstrumentor().uninstrument()
        agents.set_trace_provider(before)
    assert outcomes() == expected
