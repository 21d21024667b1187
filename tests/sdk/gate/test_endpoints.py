"""Which requests are model calls: every billable endpoint of the providers' SDKs, and none of the application's own."""

import ast
import json
import re
from contextlib import closing, suppress
from pathlib import Path

import anthropic
import boto3
import botocore.auth
import botocore.awsrequest
import botocore.credentials
import cohere
import httpx2
import ollama
import openai
import pytest
import requests
from google import genai

import killcord
from killcord._gate.providers import anthropic as anthropic_apis, gemini, openai as openai_apis, table
from killcord.testing import Reply
from tests.sdk.clients import CLAUDE, MESSAGES, Asker

POSTING = {"_post", "post", "_get_api_list"}


def literal(node):
    """A path as the source spells it, with `x` for each parameter."""
    if isinstance(node, ast.Call) and node.args:
        return literal(node.args[0])
    text = ast.unparse(node).removeprefix("f").strip("'")
    return re.sub(r"{[^}]*}", "x", text).partition("?")[0]


def sources(package):
    files = Path(package.__file__).parent.rglob("*.py")
    return (file.read_text() for file in files if not {"types", "tests", "types.py"} & set(file.parts[-6:]))


def stainless_posts(package, prefix):
    calls = (
        node
        for text in sources(package)
        if "self._post(" in text or 'method="post"' in text
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in POSTING and node.args
    )
    posts = (call for call in calls if call.func.attr != "_get_api_list" or "method='post'" in ast.unparse(call))
    return {prefix + path for call in posts if (path := literal(call.args[0])).startswith("/")}


def google_posts():
    """The hand-written part names its path and then its method. The generated part does the reverse."""
    paths = set()
    for text in sources(genai):
        for function in re.split(r"\n\s*(?:async )?def ", text):
            if re.search(r"""request(?:_streamed)?\(\s*['"]post['"]""", function):
                paths.update(re.findall(r"(?:path|endpoint_url) = '([^']+)'", function))
        paths.update(re.findall(r'method="POST",\s*path="/(?:{api_version}/)?([^"]+)"', text))
    named = (path.partition("?")[0].replace("{model}", "models/x") for path in paths)
    return {"/v1beta/" + re.sub(r"{+[^}]*}+", "x", path) for path in named}


@pytest.mark.parametrize(
    ("posts", "provider", "least"),
    [
        (lambda: stainless_posts(openai, "/v1"), openai_apis.PROVIDER, 140),
        (lambda: stainless_posts(anthropic, ""), anthropic_apis.PROVIDER, 90),
        (google_posts, gemini.PROVIDER, 30),
    ],
    ids=["openai", "anthropic", "google"],
)
def test_each_endpoint_of_a_providers_sdk_is_classed_as_billable_or_free(posts, provider, least):
    found = posts()
    billable = {path for path in found if any(route.provider is provider for route in table.routes_at(path))}
    assert len(found) >= least
    assert sorted(path for path in found - billable if not re.search(provider.free, path)) == []


def batch(client):
    params = {"model": CLAUDE, "max_tokens": 100, "messages": MESSAGES}
    return client.messages.batches.create(requests=[{"custom_id": str(n), "params": params} for n in range(3)])


def embed_on_bedrock(_):
    body = json.dumps({"inputText": "Hello"})
    boto3.client("bedrock-runtime").invoke_model(modelId="amazon.titan-embed-text-v2:0", body=body)


def on_gemini(ask):
    def call(_):
        with genai.Client() as client:
            ask(client)

    return call


QUESTION = {"type": "predicate", "instructions": "Is it?"}
REPORTING = {
    "images": lambda c: c.images.generate(model="gpt-image-1", prompt="A pump"),
    "transcription": lambda c: c.audio.transcriptions.create(
        model="gpt-4o-transcribe", file=("a.mp3", b"\xff\xfb" * 9)
    ),
    "decisions": lambda c: c.decisions.create(model="gpt-4o", input="Hello", questions=[QUESTION]),
    "gemini embeddings": on_gemini(lambda c: c.models.embed_content(model="gemini-embedding-001", contents="Hello")),
    "bedrock embeddings": embed_on_bedrock,
    "cohere embeddings": lambda c: cohere.ClientV2(base_url=str(c.base_url)[:-4]).embed(
        model="embed-v4.0", texts=["Hello"], input_type="search_query"
    ),
    "ollama embeddings": lambda _: ollama.Client().embed("nomic-embed-text", "Hello"),
}
SILENT = {
    "speech": lambda c: c.audio.speech.create(model="tts-1", voice="alloy", input="Hello"),
    "video": lambda c: c.videos.create(prompt="A pump", model="sora-2"),
    "openai batch": lambda c: c.batches.create(
        input_file_id="file-1", endpoint="/v1/responses", completion_window="24h"
    ),
    "assistants run": lambda c: c.post("/threads/t/runs", cast_to=object, body={"assistant_id": "a"}),
    "agent session": lambda c: c.post("/agents/sessions/s/events", cast_to=object, body={"events": []}),
    "anthropic batch": lambda _: batch(anthropic.Anthropic()),
    "anthropic session": lambda _: anthropic.Anthropic().post("/v1/sessions/s/events", cast_to=object, body={}),
    "gemini predict": on_gemini(
        lambda c: c._api_client.request("post", "models/imagen-4.0:predict", {"instances": [{"prompt": "A pump"}]})
    ),
    "gemini video": on_gemini(
        lambda c: c._api_client.request("post", "models/veo-3.0:predictLongRunning", {"instances": []})
    ),
    "cohere rerank": lambda c: cohere.ClientV2(base_url=str(c.base_url)[:-4]).rerank(
        model="rerank-v3.5", query="pump", documents=["a"]
    ),
}


@pytest.mark.parametrize("endpoint", [*REPORTING, *SILENT])
def test_another_billable_endpoint_is_a_step_and_is_priced_or_flagged(client, provider, endpoint):
    with pytest.raises(killcord.BudgetExceeded), killcord.run("other", steps=3) as run:
        for _ in range(10):
            (REPORTING | SILENT)[endpoint](client)
    status = run.status()
    assert (len(provider.requests), status.used.steps, status.bypassed) == (3, 3, [])
    if endpoint in REPORTING:
        assert (status.used.tokens, status.estimated_calls) == (provider.tokens, 0)
    else:
        assert status.estimated_calls == 3


def test_a_batch_holds_all_that_its_requests_may_write(provider, sidecar):
    with pytest.raises(killcord.BudgetExceeded), killcord.run("batch", tokens=299):
        batch(anthropic.Anthropic())
    assert provider.requests == []


def test_speech_is_passed_on_as_it_comes(client, provider):
    provider.script = Reply(chunk_delay=3600)
    speech = client.audio.speech.with_streaming_response
    with killcord.run("speech"), speech.create(model="tts-1", voice="alloy", input="Hello") as response:
        assert next(response.iter_bytes())


def test_geminis_stream_without_sse_is_passed_on_as_it_comes_and_counted(provider, sidecar):
    url, body = f"{provider.url}/v1beta/models/gemini-2.5-flash:streamGenerateContent", {"contents": []}
    with killcord.run("array") as run:
        assert len(requests.post(url, json=body).json()) == 3
        assert run.used.tokens == provider.tokens
        provider.script = Reply(chunk_delay=3600)
        with requests.post(url, json=body, stream=True) as response:
            assert b"candidates" in next(response.iter_content(None))


def test_a_local_ollama_costs_no_dollars(provider, sidecar):
    with closing(Asker("ollama sync whole")) as ask, killcord.run("local", usd=0.000001) as run:
        ask()
    assert (run.used.tokens, run.used.usd, provider.requests[0].output_cap) == (provider.tokens, 0, None)


@pytest.mark.parametrize("send", [httpx2.post, requests.post], ids=["httpx", "requests"])
@pytest.mark.parametrize(
    "path",
    [
        "/api/conversations/17/messages",
        "/api/v1/messages",
        "/shop/api/chat",
        "/surveys/3/responses",
        "/api/embeddings/search",
        "/api/v1/videos",
        "/v1/models/fraud:predict",
        "/v1/projects/p/locations/l/publishers/anthropic/models/count-tokens:rawPredict",
    ],
)
def test_the_applications_own_traffic_and_free_endpoints_are_never_edited_or_charged(provider, sidecar, send, path):
    body = {"model": "gpt-5", "messages": MESSAGES, "input": "a", "prompt": "b", "instances": [], "stream": True}
    send(provider.url + path, json=body)
    with killcord.run("own", tokens=100) as run:
        send(provider.url + path, json=body)
    before, inside = provider.requests
    assert (inside.data, inside.headers) == (before.data, before.headers)
    assert (run.used.steps, run.status().bypassed) == (0, [])


def test_a_new_endpoint_at_a_provider_is_a_step_if_it_names_a_model(provider, sidecar):
    through = {"proxies": {"http": provider.url}}
    with killcord.run("new") as run:
        requests.post("http://api.openai.com/v1/unheard-of", json={"model": "gpt-5"}, **through)
        requests.post("http://api.openai.com/v1/assistants", json={"model": "gpt-5"}, **through)
        requests.post("http://api.openai.com/v1/unheard-of", json={"name": "a"}, **through)
    assert (len(provider.requests), run.used.steps, run.status().estimated_calls) == (3, 1, 1)


def is_signed_rightly(request):
    """Checks the signature as AWS would, from the bytes that arrived."""
    given = request.headers["authorization"]
    names = re.search("SignedHeaders=([^,]+)", given)[1].split(";")
    url, headers = f"http://{request.headers['host']}{request.path}", {name: request.headers[name] for name in names}
    arrived = botocore.awsrequest.AWSRequest("POST", url, headers, request.data)
    arrived.context["timestamp"] = request.headers["x-amz-date"]
    signer = botocore.auth.SigV4Auth(botocore.credentials.EnvProvider().load(), "bedrock", given.split("/")[2])
    return given.endswith(signer.signature(signer.string_to_sign(arrived, signer.canonical_request(arrived)), arrived))


@pytest.mark.parametrize("api", ["converse sync", "converse async", "invoke sync", "messages-bedrock sync"])
def test_a_cap_on_bedrock_is_signed(provider, sidecar, api):
    with closing(Asker(f"{api} streamed")) as ask, killcord.run("signed", tokens=500) as run:
        ask()
    [request] = provider.requests
    assert request.output_cap < 500
    assert is_signed_rightly(request)
    assert (run.status().unpriced_calls, run.used.usd > 0) == (0, True)
    request.data += b" "
    assert not is_signed_rightly(request)


@pytest.mark.parametrize("api", ["converse sync", "chat-urllib sync", "chat-http.client sync", "chat-aiohttp async"])
def test_a_cap_that_the_model_refuses_as_too_high_is_dropped(provider, sidecar, api):
    complaint = "The maximum tokens you requested exceeds the model limit of 4096."
    provider.script = lambda request: Reply(complaint, status=400) if request.output_cap else Reply()
    with closing(Asker(f"{api} whole")) as ask, killcord.run("high", tokens=9000) as run:
        ask()
    assert ([request.status for request in provider.requests], run.used.steps) == ([400, 200], 1)


@pytest.mark.parametrize("api", ["converse sync", "converse async"])
def test_botocore_does_not_retry_a_refusal(provider, sidecar, monkeypatch, api):
    monkeypatch.setenv("AWS_RETRY_MODE", "standard")
    refused = False
    with closing(Asker(f"{api} whole")) as ask, suppress(killcord.BudgetExceeded), killcord.run("none", steps=0):
        with pytest.raises(killcord.BudgetExceeded):
            ask()
        refused = True
    assert refused
