"""The gate under the providers' own clients, with the provider's log as the truth."""

import re

import anthropic
import httpx2
import openai
import pytest

import killcord
from killcord.testing import Reply, ToolCall
from tests.sdk.clients import CLAUDE, MESSAGES, OTHER_WAYS, WAYS, chat


def test_a_limit_of_n_steps_lets_exactly_n_calls_through(ask, provider):
    provider.script = Reply(input_tokens=100, cache_read_tokens=30, output_tokens=25, reasoning_tokens=5)
    with pytest.raises(killcord.BudgetExceeded) as caught, killcord.run("steps", steps=3) as run:
        ask()
        with killcord.agent("helper"):
            for _ in range(10):
                ask()
    assert len(provider.requests) == 3
    assert (caught.value.reason, caught.value.limit, caught.value.by) == ("step_budget_exceeded", 3, "helper")
    status = run.status()
    assert (status.used.steps, status.used.tokens, status.estimated_calls) == (3, provider.tokens, 0)
    assert status.agents["helper"].used.steps == 2


@pytest.mark.parametrize("gzip", [False, True])
def test_the_caller_sees_the_reply_that_it_would_have_seen(ask, provider, gzip):
    def seen():
        ask.seen.clear()
        ask()
        return ask.said()

    provider.script = Reply('Naïve 答案, "usage": null}\n\ndata: [DONE]', gzip=gzip)
    unguarded = seen()
    with killcord.run("same") as run:
        assert seen() == unguarded
    assert run.used.tokens == provider.tokens / 2


def test_a_reply_that_our_cap_cut_short_is_a_kill_and_its_end_is_never_seen(ask, provider):
    provider.script = Reply("x" * 50, output_tokens=3000)
    with pytest.raises(killcord.BudgetExceeded, match="token"), killcord.run("cut", tokens=500):
        ask()
        pytest.fail("the truncated reply was handed over")
    assert provider.requests[0].truncated
    assert 400 <= provider.tokens <= 500
    assert not re.search(r"'length'|'incomplete'|stop_reason='max_tokens'|MAX_TOKENS", repr(ask.seen))


@pytest.mark.parametrize("ask", [way for way in (*WAYS, *OTHER_WAYS) if not way.startswith("llama")], indirect=True)
def test_the_reply_that_asks_for_one_tool_call_too_many_is_a_kill(ask, provider):
    provider.script = lambda request: Reply(tool_calls=[ToolCall("look", {"at": [request.number, i]}) for i in (1, 2)])
    answered = 0
    with pytest.raises(killcord.BudgetExceeded) as caught, killcord.run("tools", tool_calls=5):
        for _ in range(10):
            ask()
            answered += 1
    assert (caught.value.reason, answered) == ("tool_call_budget_exceeded", 2)


def test_a_reply_without_usage_is_charged_a_flagged_estimate(ask, provider):
    provider.script = Reply("word " * 200, usage=False)
    with killcord.run("silent") as run:
        ask()
    assert run.status().estimated_calls == 1
    assert 200 <= run.used.tokens < 1000


def test_embeddings_hold_no_output(client, provider):
    with killcord.run("embed", tokens=50) as run:
        client.embeddings.create(model="text-embedding-3-small", input=["one", "two"], encoding_format="float")
    assert provider.requests[0].output_cap is None
    assert (run.used.steps, run.used.tokens) == (1, provider.tokens)


def test_azure_is_gated(provider, sidecar):
    azure = openai.AzureOpenAI(azure_endpoint=provider.url, api_version="2024-10-21", api_key="mock")
    with pytest.raises(killcord.BudgetExceeded), killcord.run("azure", steps=1, tokens=900):
        chat(azure, model="my-deployment")
        chat(azure, model="my-deployment")
    [request] = provider.requests
    assert "/deployments/my-deployment/" in request.path
    assert request.body["max_completion_tokens"] < 900


def test_anthropic_cache_tokens_are_input_at_their_own_prices(provider, sidecar):
    provider.script = Reply(input_tokens=91_207, cache_read_tokens=90_000, cache_write_tokens=1_200, output_tokens=10)
    with (
        killcord.run("cache") as run,
        anthropic.Anthropic().messages.stream(model=CLAUDE, max_tokens=100, messages=MESSAGES) as stream,
    ):
        assert stream.get_final_text() == "Done."
    assert run.used.tokens == 91_217
    assert run.used.usd == pytest.approx((7 * 1 + 90_000 * 0.1 + 1_200 * 1.25 + 10 * 5) / 1e6)


def test_other_traffic_is_untouched_even_after_a_kill(provider, sidecar):
    def send():
        httpx2.post(f"{provider.url}/chat/messages", json={"messages": ["hi"]})
        httpx2.post(f"{provider.url}/v1/messages/count_tokens", json={"model": CLAUDE, "messages": MESSAGES})
        httpx2.get(f"{provider.url}/v1/models")

    send()
    with pytest.raises(killcord.BudgetExceeded), killcord.run("other", steps=0):
        with pytest.raises(killcord.BudgetExceeded):
            chat(openai.OpenAI())
        send()
    sent = [(request.path, request.headers, request.body) for request in provider.requests]
    assert sent[:3] == sent[3:]


def test_a_call_outside_a_run_is_untouched(client, provider):
    with killcord.run("before", steps=0, tokens=1):
        pass
    list(chat(client, stream=True))
    assert provider.requests[0].body == {"model": "gpt-4o", "messages": MESSAGES, "stream": True}


def test_a_transport_of_someone_elses_is_gated(sidecar):
    sent = []

    def answer(request):
        sent.append(request)
        return httpx2.Response(200, json={"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}})

    own = httpx2.Client(transport=httpx2.MockTransport(answer))
    client = openai.OpenAI(api_key="mock", base_url="http://127.0.0.1/v1", http_client=own)
    with pytest.raises(killcord.BudgetExceeded), killcord.run("own", steps=2) as run:
        for _ in range(5):
            chat(client)
    assert (len(sent), run.used.tokens) == (2, 14)


def test_each_attempt_of_a_retrying_transport_is_gated(provider, sidecar):
    class Stubborn(httpx2.BaseTransport):
        def __init__(self):
            self.wrapped = httpx2.HTTPTransport()

        def handle_request(self, request):
            for _ in range(10):
                response = self.wrapped.handle_request(request)
            return response

    provider.script = Reply(status=500)
    with pytest.raises(killcord.BudgetExceeded, match="retr"), killcord.run("stubborn", retries=2):
        chat(openai.OpenAI(http_client=httpx2.Client(transport=Stubborn())))
    assert len(provider.requests) == 3


def test_a_large_prompt_and_a_long_stream_pass_whole(client, provider):
    provider.script = Reply("ab" * 10_000, chunks=10_000, output_tokens=10_000)
    with killcord.run("large", tokens=1_000_000, usd=10) as run:
        chunks = [chunk.choices[0].delta.content or "" for chunk in chat(client, "word " * 200_000, stream=True)]
    assert "".join(chunks) == "ab" * 10_000
    assert run.used.tokens == provider.tokens
