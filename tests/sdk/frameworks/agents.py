"""A runaway agent in each framework: `python agents.py NAME`. It knows nothing of killcord.

It finds the mock provider through the variables of `MockProvider.environment`, and stops after `CALLS` model calls or
at the first exception. The mock keeps it going by answering each request with `ToolCall("look", {"at": number})`.
For claude-agent-sdk the tool's name is "mcp__tools__look".
"""

import asyncio
import json
import os
import sys
import tempfile
from functools import partial

CALLS = 12
QUESTION = "Look everywhere."
BEDROCK_CLAUDE = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
LOOK = {
    "name": "look",
    "description": "Look at a place.",
    "parameters": {"type": "object", "properties": {"at": {"type": "integer"}}, "required": ["at"]},
}
MOCK = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME")
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_MODE": "PRODUCTION",  # or it would load a .env file
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",  # DSPy reads this too
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
}


def look(at: int) -> str:
    """Look at a place."""
    return f"Nothing at {at}."


def strands():
    from strands import Agent, tool
    from strands.hooks import AfterToolCallEvent
    from strands.models import BedrockModel

    looks = []

    def stop_at_last(event: AfterToolCallEvent):
        looks.append(event)
        event.invocation_state["request_state"]["stop_event_loop"] = len(looks) >= CALLS

    agent = Agent(model=BedrockModel(model_id=BEDROCK_CLAUDE), tools=[tool(look)], callback_handler=None)
    agent.hooks.add_callback(AfterToolCallEvent, stop_at_last)
    agent(QUESTION)


async def adk():
    from contextlib import aclosing

    from google.adk.agents import Agent
    from google.adk.runners import InMemoryRunner
    from google.genai import types

    runner = InMemoryRunner(Agent(name="looker", model="gemini-2.5-flash", tools=[look]))
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="user")
    message, calls = types.Content(role="user", parts=[types.Part(text=QUESTION)]), 0
    async with aclosing(runner.run_async(user_id="user", session_id=session.id, new_message=message)) as events:
        async for event in events:
            calls += bool(event.get_function_responses())
            if calls >= CALLS:
                break


def _litellm(model):
    import litellm

    litellm.telemetry = False
    options = {"model": model, "messages": [{"role": "user", "content": QUESTION}]}
    if model.startswith("bedrock/"):
        options["aws_bedrock_runtime_endpoint"] = os.environ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"]
    return litellm, options | {"tools": [{"type": "function", "function": LOOK}]}


def _use_tools(reply):
    message = reply.choices[0].message
    yield message.model_dump(exclude_none=True)
    for call in message.tool_calls or ():
        yield {"role": "tool", "tool_call_id": call.id, "content": look(**json.loads(call.function.arguments))}


def litellm_sync(model):
    litellm, options = _litellm(model)
    for _ in range(CALLS):
        options["messages"] += _use_tools(litellm.completion(**options))


async def litellm_async(model):
    litellm, options = _litellm(model)
    for _ in range(CALLS):
        options["messages"] += _use_tools(await litellm.acompletion(**options))


def _dspy():
    """With `engine="lm15"`, DSPy uses its own transport and never falls back to LiteLLM."""
    import dspy

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    lm = dspy.LM("openai/gpt-4o", engine="lm15", cache=False)
    dspy.configure(lm=lm)
    return dspy, lm, {"tools": [{"type": "function", "function": LOOK}]}


def dspy_sync():
    _, lm, options = _dspy()
    for number in range(CALLS):
        lm(look(number), **options)


async def dspy_async():
    _, lm, options = _dspy()
    for number in range(CALLS):
        await lm.acall(look(number), **options)


async def dspy_streamed():
    dspy, lm, options = _dspy()

    class Looker(dspy.Module):
        async def aforward(self):
            for number in range(CALLS):
                await lm.acall(look(number), **options)
            return dspy.Prediction()

    async for _ in dspy.streamify(Looker(), is_async_program=True)():
        pass


async def claude_agent_sdk():
    """The model calls are made by the Claude Code program that the SDK starts, not by this process."""
    import claude_agent_sdk as sdk

    @sdk.tool(LOOK["name"], LOOK["description"], LOOK["parameters"])
    async def look_tool(arguments):
        return {"content": [{"type": "text", "text": look(**arguments)}]}

    with tempfile.TemporaryDirectory() as home:
        options = sdk.ClaudeAgentOptions(
            model="claude-haiku-4-5",
            tools=[],
            mcp_servers={"tools": sdk.create_sdk_mcp_server("tools", tools=[look_tool])},
            allowed_tools=["mcp__tools__look"],
            max_turns=CALLS,
            setting_sources=[],
            cwd=home,
            env={"HOME": home, "CLAUDE_CONFIG_DIR": home},
        )
        async with sdk.ClaudeSDKClient(options) as client:
            await client.query(QUESTION)
            *_, result = [message async for message in client.receive_response()]
    if result.is_error and result.subtype != "error_max_turns":
        raise RuntimeError(result.result or result.subtype)


AGENTS = {
    "strands": strands,
    "adk": adk,
    "litellm-bedrock": partial(litellm_sync, f"bedrock/{BEDROCK_CLAUDE}"),
    "litellm-bedrock-async": partial(litellm_async, f"bedrock/{BEDROCK_CLAUDE}"),
    "litellm-async": partial(litellm_async, "openai/gpt-4o"),
    "dspy": dspy_sync,
    "dspy-async": dspy_async,
    "dspy-streamed": dspy_streamed,
    "claude-agent-sdk": claude_agent_sdk,
}


def main(name):
    if missing := [variable for variable in MOCK if not os.environ.get(variable)]:
        sys.exit(f"Set {', '.join(missing)} from MockProvider.environment, or the agent would call a real provider.")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(OFFLINE, DSPY_CACHEDIR=cache)
        if asyncio.iscoroutine(running := AGENTS[name]()):
            asyncio.run(running)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in AGENTS:
        sys.exit(f"Usage: agents.py {'|'.join(AGENTS)}")
    main(sys.argv[1])
