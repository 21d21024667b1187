"""The time that an integration adds to a job of one model call, and to one of ten.

Run it with `python -m benchmarks.gate.integrations`. It needs `temporal` and `redis-server`, and installs CrewAI.
"""

import asyncio
import multiprocessing
import os
import re
import subprocess
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import agents
import celery
import httpx
import openai
import pydantic_ai
from fastapi import FastAPI
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import killcord
from benchmarks.gate.provider import mock_provider
from benchmarks.gate.turns import HEADING, MODEL, ROUNDS, SIZES, Job, compare, look
from killcord.asgi import RunMiddleware
from killcord.testing import Reply, Request, Sidecar, ToolCall
from tests.engines.temporal_server import temporal_server
from tests.programs import frameworks_python, offline
from tests.sdk.integrations.test_agents import NO_TELEMETRY
from tests.support import eventually


def script(request: Request) -> Reply:
    """An agent's prompt says how many calls its job has. All but the last ask for a tool."""
    items = request.body.get("input") or request.body["messages"][1:]
    goes_on = request.body.get("tools") and len(items) // 2 + 1 < int(re.findall(r"\d+", items[0]["content"])[0])
    return Reply(tool_calls=[ToolCall("look", {"at": len(items)})] if goes_on else ())


def calling(model: openai.OpenAI) -> Callable[[int], None]:
    def call(times: int) -> None:
        for _ in range(times):
            model.responses.create(model=MODEL, input=uuid4().hex)

    return call


@asynccontextmanager
async def openai_agents(guarded: bool) -> AsyncIterator[Job]:
    agent = agents.Agent("researcher", model=MODEL, tools=[agents.function_tool(look)])
    yield lambda calls: agents.Runner.run(agent, str(calls))


@asynccontextmanager
async def pydantic(guarded: bool) -> AsyncIterator[Job]:
    agent = pydantic_ai.Agent(f"openai-responses:{MODEL}", name="researcher", tools=[look])
    yield lambda calls: agent.run(str(calls))


@asynccontextmanager
async def asgi(guarded: bool) -> AsyncIterator[Job]:
    app = FastAPI()
    app.get("/")(calling(openai.OpenAI()))
    transport = httpx.ASGITransport(RunMiddleware(app) if guarded else app)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        yield lambda calls: client.get("/", params={"times": calls})


def _celery_app(broker: str, queue: str) -> celery.Celery:
    app = celery.Celery(broker=broker, backend=broker, task_default_queue=queue, set_as_current=False)
    app.task(calling(openai.OpenAI()), name="job", shared=False)
    return app


def _work(broker: str, queue: str, guarded: bool) -> None:
    if guarded:
        killcord.instrument()
    _celery_app(broker, queue).worker_main(["--quiet", "worker", "--pool", "solo", "--without-mingle"])


@asynccontextmanager
async def celery_on_redis(guarded: bool) -> AsyncIterator[Job]:
    async def job(calls: int) -> None:
        app.tasks["job"].delay(calls).get(timeout=60)

    with TemporaryDirectory() as folder:
        socket, queue = f"{folder}/redis", uuid4().hex
        redis = subprocess.Popen(
            ["redis-server", "--port", "0", "--unixsocket", socket, "--logfile", "log"], cwd=folder
        )
        eventually(Path(socket).exists)
        broker = f"redis+socket://{socket}"
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=[broker, queue, guarded])
        worker.start()
        try:
            with _celery_app(broker, queue) as app:
                yield job
        finally:
            worker.terminate()
            worker.join()
            redis.kill()


@workflow.defn
class Research:
    @workflow.run
    async def run(self, calls: int) -> None:
        for _ in range(calls):
            await workflow.execute_activity("think", start_to_close_timeout=timedelta(minutes=1))


@asynccontextmanager
async def temporal(guarded: bool) -> AsyncIterator[Job]:
    @activity.defn
    async def think() -> None:
        await model.responses.create(model=MODEL, input=uuid4().hex)

    model, queue, runner = openai.AsyncOpenAI(), uuid4().hex, UnsandboxedWorkflowRunner()
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    async with Worker(client, task_queue=queue, workflows=[Research], activities=[think], workflow_runner=runner):
        yield lambda calls: client.execute_workflow(Research.run, calls, id=uuid4().hex, task_queue=queue)


async def crewai() -> None:
    python = frameworks_python("crewai", "crewai.txt", options=())
    with TemporaryDirectory() as home:
        subprocess.run([python, "-m", "benchmarks.gate.on_crewai"], env=offline(home) | NO_TELEMETRY, check=True)


def counted(sidecar: Sidecar) -> int:
    time.sleep(3)
    with killcord.connect(sidecar.data) as history:
        return int(history.sql("SELECT count(*) FROM calls WHERE guarded").fetchall()[0][0])


async def main(sidecar: Sidecar) -> None:
    print(HEADING, flush=True)
    stacks = (openai_agents, pydantic, asgi, celery_on_redis, temporal)
    for measure in (*(partial(compare, stack) for stack in stacks), crewai):
        before = counted(sidecar)
        await measure()
        assert counted(sidecar) - before == ROUNDS * sum(SIZES), "the gate did not see exactly the guarded calls"


if __name__ == "__main__":
    agents.set_tracing_disabled(True)
    with (
        mock_provider(script) as url,
        TemporaryDirectory() as folder,
        Sidecar(Path(folder) / "data") as running,
        temporal_server() as address,
    ):
        os.environ.update(KILLCORD_URL=running.url, TEMPORAL_ADDRESS=address)
        os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="mock")
        asyncio.run(main(running))
