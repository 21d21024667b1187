"""A tour with no key and no network: one healthy job and three runaways, against a scripted provider."""

import asyncio
import json
import os
import shlex
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import httpx2

import killcord
from killcord._client.process import SidecarProcess
from killcord.sidecar.cli.output import show

_COST_BY_AGENT = """
    SELECT runs.name AS run, agent, model, count(*) AS steps,
           sum(calls.input_tokens + calls.output_tokens) AS tokens, round(sum(calls.usd), 4) AS usd
    FROM calls JOIN runs USING (run_id) GROUP BY ALL ORDER BY min(calls.started_at)
"""
_REPLY_TOKENS = 260
_NOTE = "The customer says that the pump stopped after the last firmware update and asks for a replacement. "


class _Provider:
    """Answers as OpenAI's chat API does, inside this process. It never answers for o3."""

    def __init__(self) -> None:
        self.requests = 0

    async def answer(self, request: httpx2.Request) -> httpx2.Response:
        self.requests += 1
        body = json.loads(request.content)
        await asyncio.sleep(3600 if body["model"] == "o3" else 0.02)
        written = min(_REPLY_TOKENS, body.get("max_completion_tokens", _REPLY_TOKENS))
        choice = {"message": {"content": _NOTE * 12}, "finish_reason": "length" if written < _REPLY_TOKENS else "stop"}
        usage = {"prompt_tokens": len(body["messages"][0]["content"]) // 4, "completion_tokens": written}
        return httpx2.Response(200, json={"model": body["model"], "choices": [choice], "usage": usage})


class _Agents:
    """Ordinary agent code: nothing in `ask` knows about killcord."""

    def __init__(self, http: httpx2.AsyncClient) -> None:
        self._http = http

    async def ask(self, prompt: str, model: str = "gpt-4o-mini") -> str:
        body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        reply = await self._http.post("/chat/completions", json=body)
        return str(reply.json()["choices"][0]["message"]["content"])

    async def triage(self) -> None:
        async def research(topic: str) -> str:
            async with killcord.agent("researcher", usd=0.10):
                return await self.ask(f"Find the {topic}. {_NOTE * 20}")

        async with killcord.agent("planner"):
            await self.ask(f"Plan the answer. {_NOTE * 5}", "gpt-4o")
        findings = await asyncio.gather(*map(research, ("warranty", "firmware notes", "stock level")))
        async with killcord.agent("writer"):
            await self.ask(f"Draft a reply from these. {findings}", "gpt-4o")

    async def never_satisfied(self) -> None:
        async with killcord.agent("critic"):
            while True:
                # Swallowing every error is what retry layers do, and it does not get a call past the kill.
                with suppress(Exception):
                    await self.ask(f"Is this draft good enough? {_NOTE}")

    async def growing_context(self) -> None:
        context = _NOTE * 10
        async with killcord.agent("summariser"):
            while True:
                context += await self.ask(context) * 4

    async def hung(self) -> None:
        async with killcord.agent("thinker"):
            await self.ask("Think it over.", "o3")


async def _tour(provider: _Provider) -> None:
    async def attempt(title: str, run: killcord.Run, job: Callable[[], Awaitable[None]]) -> None:
        print(f"\n{title}")
        before = provider.requests
        try:
            async with run:
                await job()
            print("  Finished within its budget.")
        except killcord.BudgetExceeded as kill:
            print(f"  KILLED: {kill.reason}\n  {kill}")
        print(f"  Requests that reached the provider: {provider.requests - before}")

    transport = httpx2.MockTransport(provider.answer)
    async with httpx2.AsyncClient(base_url="http://provider.invalid", transport=transport) as http:
        agents, run = _Agents(http), killcord.run
        await attempt("1. Three agents answer a ticket, with $0.50.", run("triage", usd=0.50), agents.triage)
        await attempt("2. A critic is never satisfied, with 5 steps.", run("review", steps=5), agents.never_satisfied)
        await attempt(
            "3. A context keeps growing, with 20,000 tokens.", run("digest", tokens=20_000), agents.growing_context
        )
        await attempt("4. A call hangs for an hour, with 1 second.", run("ponder", seconds=1), agents.hung)


def demo(data: Path, *, stay: bool) -> None:
    # The tour must not pick up, or report to, a sidecar that the user has set up for real work.
    for name in [name for name in os.environ if name.startswith(("KILLCORD_", "OTEL_"))]:
        del os.environ[name]
    os.environ["OTEL_SERVICE_NAME"] = "demo"
    print("Starting a sidecar and a scripted model provider on this machine...", flush=True)
    with SidecarProcess(data, args=["--on-demand"]) as sidecar:
        os.environ["KILLCORD_URL"] = sidecar.url
        asyncio.run(_tour(_Provider()))
        if stay:
            print(f"\nThe console is at {sidecar.url}/#token={sidecar.operator_token}\nCtrl-C stops it.", flush=True)
            with suppress(KeyboardInterrupt):
                threading.Event().wait()
    print("\nCost by agent, from DuckDB:\n")
    costs = killcord.connect(data).sql(_COST_BY_AGENT)
    show(costs.columns, costs.fetchall())
    print("\nNobody knows what the hung call used, so it is charged as an estimate.\n\nTry next:")
    command = shlex.quote(sys.argv[0]) if Path(sys.argv[0]).name == "killcord" else "killcord"
    for arguments, what in (
        (f"sql --data {shlex.quote(str(data))} 'FROM dead_letters'", "each kill left a dead letter"),
        ("demo --stay", "the same tour, then the web console"),
        ("run --usd 0.50 -- python your_agent.py", "guard a program of your own, unchanged"),
        ("serve", "a sidecar for `with killcord.run(...)` and any OTel SDK"),
    ):
        print(f"  {command} {arguments}\n      {what}")
