"""CrewAI's part of `benchmarks.gate.integrations`. Its requirements clash with ours, so another Python runs it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

from benchmarks.gate.turns import MODEL, Job, compare, look


@asynccontextmanager
async def crewai(guarded: bool) -> AsyncIterator[Job]:
    llm = LLM(model=f"openai/{MODEL}")

    def job(calls: int) -> None:
        agent = Agent(role="researcher", goal="Help", backstory="None", llm=llm, tools=[tool(look)])
        task = Task(description=f"Make {calls} calls", expected_output="Text", agent=agent)
        Crew(agents=[agent], tasks=[task], tracing=False).kickoff()

    yield lambda calls: asyncio.to_thread(job, calls)


if __name__ == "__main__":
    logging.getLogger("crewai.llms.base_llm").setLevel(logging.ERROR)
    asyncio.run(compare(crewai))
