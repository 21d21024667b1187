"""The mock provider, as real clients read it when no run is open."""

import gzip
import http.client
import io
import json
from contextlib import closing

import anthropic
import openai
import pytest
import requests
from google import genai

from killcord.testing import Reply, ToolCall
from tests.sdk.clients import BEDROCK_CLAUDE, BEDROCK_LLAMA, CLAUDE, GEMINI, MESSAGES, OTHER_WAYS, WAYS, Asker
from tests.support import eventually

pytestmark = pytest.mark.filterwarnings("ignore:The `__fields__` attribute")  # in Cohere's library

# A way's first word: its API in the log, the fields with its text, its input and output counts, and its word for "cut".
CHAT = ("chat", "content", {"prompt_tokens": 100, "cached_tokens": 30, "completion_tokens": 25}, "length")
CLAUDE_COUNTS = {"input_tokens": 70, "cache_read_input_tokens": 30, "output_tokens": 25}
EXPECTED = {
    "converse": ("converse", "text", {"inputTokens": 70, "cacheReadInputTokens": 30, "outputTokens": 25}, "max_tokens"),
    "invoke": ("invoke", "text", CLAUDE_COUNTS, "max_tokens"),
    "llama": ("invoke", "generation", {"prompt_token_count": 100, "generation_token_count": 25}, "length"),
    "messages-bedrock": ("invoke", "text", CLAUDE_COUNTS, "max_tokens"),
    "gemini-httpx": ("gemini", "text", {"prompt_token_count": 100, "candidates_token_count": 25}, "MAX_TOKENS"),
    "interactions": ("interactions", "text", {"total_input_tokens": 100, "total_output_tokens": 25}, "incomplete"),
    "cohere": ("cohere", "text", {"input_tokens": 100, "cached_tokens": 30, "output_tokens": 25}, "MAX_TOKENS"),
    "cohere-v1": ("cohere-v1", "text", {"input_tokens": 100, "cached_tokens": 30, "output_tokens": 25}, "MAX_TOKENS"),
    "ollama": ("ollama", "content", {"prompt_eval_count": 100, "eval_count": 25}, "length"),
}
ARGUMENTS = ("arguments", "input", "partial_json")
TEXT = 'Naïve 答案,\n\ndata: "x"'


def values(value, key):
    """Every value of this key, at any depth."""
    if isinstance(value, dict):
        return [found for name, item in value.items() for found in ([item] if name == key else values(item, key))]
    return [found for item in value for found in values(item, key)] if isinstance(value, list) else []


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_a_client_reads_text_usage_tool_calls_truncation_and_errors(provider, way):
    def said(reply):
        provider.script = reply
        ask.seen.clear()
        ask()
        return ask.said()

    api, text_field, counts, cut = EXPECTED.get(name := way.split()[0], CHAT)
    streamed = way.endswith("streamed")
    with closing(Asker(way, cap=50)) as ask:
        plain = said(Reply(TEXT, input_tokens=100, cache_read_tokens=30, output_tokens=25))
        request, items = provider.requests[0], json.loads(plain)
        assert (request.api, request.stream, request.output_cap) == (api, streamed, 50)
        repeats_its_text = name == "cohere-v1" and streamed
        assert "".join(values(items, text_field)) == TEXT * (2 if repeats_its_text else 1)
        if not (api == "chat" and streamed):
            assert all(count in values(items, field) for field, count in counts.items()), plain
        assert f'"{cut}"' not in plain
        assert said(Reply(TEXT, input_tokens=100, cache_read_tokens=30, output_tokens=25, gzip=True)) == plain
        assert "777" not in said(Reply(input_tokens=777, usage=False))
        if name != "llama":
            calling = json.loads(said(Reply(tool_calls=[ToolCall("look", {"at": 7})])))
            assert values(calling, "name")[0] == "look"
            pieces = [piece for field in ARGUMENTS for piece in values(calling, field) if isinstance(piece, str)]
            assert 7 in values(calling, "at") or json.loads("".join(pieces)) == {"at": 7}
        assert f'"{cut}"' in said(Reply(output_tokens=51))
        assert (provider.requests[-1].truncated, provider.requests[-1].output_tokens) == (True, 50)
        with pytest.raises(Exception, match="400" if api == "chat" else "No such thing"):
            said(Reply("No such thing", status=400))
    assert not any(request.disconnected for request in provider.requests)


@pytest.mark.parametrize("way", WAYS)
def test_two_calls_say_the_same(provider, way):
    with closing(Asker(way)) as ask:
        ask()
        first = ask.said()
        ask.seen.clear()
        ask()
        assert ask.said() == first != "[]"


@pytest.fixture
def bedrock(provider):
    import boto3

    with closing(boto3.Session().client("bedrock-runtime")) as client:
        yield client


def test_bedrock_counts_tokens_in_headers_and_in_the_last_chunk(provider, bedrock):
    def counts(model, **body):
        headers = bedrock.invoke_model(modelId=model, body=json.dumps(body))["ResponseMetadata"]["HTTPHeaders"]
        assert provider.requests[-1].model == model
        return {name[15:-12]: int(value) for name, value in headers.items() if name.endswith("-token-count")}

    provider.script = Reply(input_tokens=100, cache_read_tokens=30, cache_write_tokens=5)
    cached = {"input": 65, "output": 20, "cache-read-input": 30, "cache-write-input": 5}
    assert counts("arn:aws:bedrock:us-east-1:1:inference-profile/" + BEDROCK_CLAUDE, messages=MESSAGES) == cached
    assert counts(BEDROCK_LLAMA, prompt="Hello") == {"input": 100, "output": 20}
    assert counts("amazon.titan-embed-text-v2:0", inputText="Hello") == {"input": 100}
    assert provider.requests[-1].output_tokens == 0
    *_, last = bedrock.invoke_model_with_response_stream(modelId=BEDROCK_CLAUDE, body="{}")["body"]
    metrics = json.loads(last["chunk"]["bytes"])["amazon-bedrock-invocationMetrics"]
    assert (metrics["inputTokenCount"], metrics["cacheReadInputTokenCount"], metrics["outputTokenCount"]) == (
        65,
        30,
        20,
    )
    provider.script = Reply(status=403)
    with pytest.raises(bedrock.exceptions.AccessDeniedException):
        counts(BEDROCK_LLAMA, prompt="Hello")


def test_gemini_embeds_streams_an_array_and_answers_code_assist(provider):
    provider.script = Reply("abcdef", input_tokens=9)
    with genai.Client() as client:
        embedded = client.models.embed_content(model="gemini-embedding-001", contents=["a", "b"])
    assert (len(embedded.embeddings), embedded.usage_metadata.prompt_token_count) == (2, 9)
    assert requests.post(f"{provider.url}/v1beta/models/e:embedContent", json={}).json()["embedding"]["values"]
    array = requests.post(f"{provider.url}/v1beta/models/{GEMINI}:streamGenerateContent", json={}).json()
    assert values(array, "text") == ["ab", "cd", "ef"]
    body = {"model": GEMINI, "request": {"generationConfig": {"maxOutputTokens": 10}}}
    whole = requests.post(f"{provider.url}/v1internal:generateContent", json=body).json()
    events = requests.post(f"{provider.url}/v1internal:streamGenerateContent?alt=sse", json=body).text
    for reply in (whole, json.loads(events.split("data: ")[-1])):
        assert reply["response"]["candidates"][0]["finishReason"] == "MAX_TOKENS"
    assert [request.api for request in provider.requests] == ["gemini-embeddings"] * 2 + ["gemini"] * 3


def test_cohere_embeds_and_reranks(provider):
    import cohere

    provider.script = Reply(input_tokens=9)
    with cohere.ClientV2(base_url=provider.url) as client:
        embedded = client.embed(model="embed-v4.0", texts=["a", "b"], input_type="search_query")
        ranked = client.rerank(model="rerank-v3.5", query="a", documents=["a", "b", "c"], top_n=2)
    assert (len(embedded.embeddings.float_), embedded.meta.billed_units.input_tokens) == (2, 9)
    assert (len(ranked.results), ranked.meta.billed_units.search_units, provider.tokens) == (2, 1, 9)


def test_ollama_generates_embeds_and_streams_unless_told_not_to(provider):
    import ollama

    provider.script = Reply("abcdef", input_tokens=9)
    with ollama.Client() as client:
        assert client.generate("m", "Hello", options={"num_predict": -1}).response == "abcdef"
        assert [part.response for part in client.generate("m", "Hello", stream=True)] == ["ab", "cd", "ef", ""]
        assert client.embed("m", ["a", "b"]).prompt_eval_count == 9
    assert requests.post(f"{provider.url}/api/chat", json={}).headers["content-type"] == "application/x-ndjson"


def test_openai_draws_speaks_transcribes_and_decides(provider):
    provider.script = Reply("Heard.", input_tokens=9)
    questions = [
        {"type": "predicate", "instructions": "Is it?"},
        {"type": "choice", "instructions": "Which?", "choices": [{"value": "a"}, {"value": "b"}]},
        {"type": "score", "instructions": "How much?", "levels": [{"label": "low"}, {"label": "high"}]},
    ]
    with openai.OpenAI(_strict_response_validation=True) as client:
        assert client.images.generate(model="gpt-image-1", prompt="A cord", n=2).usage.output_tokens == 40
        (drawn,) = client.images.generate(model="gpt-image-1", prompt="A cord", stream=True)
        speech = client.audio.speech.create(model="tts-1", voice="alloy", input="Hello")
        audio = {"model": "gpt-4o-transcribe", "file": ("a.mp3", speech.content)}
        heard = client.audio.transcriptions.create(**audio)
        *_, done = client.audio.transcriptions.create(**audio, stream=True)
        decided = client.decisions.create(model="m", input="Hello", questions=questions)
    assert speech.response.headers["content-type"] == "audio/mpeg"
    assert (heard.text, done.text, decided.answers[1].choice) == ("Heard.", "Heard.", "a")
    assert {reply.usage.total_tokens for reply in (drawn, heard, done, decided)} == {29}
    upload = provider.requests[3]
    assert (upload.api, upload.body) == ("transcriptions", {"model": "gpt-4o-transcribe"})
    assert speech.content in upload.data


def test_anthropic_counts_tokens_and_takes_batches_without_billing(provider):
    provider.script = Reply(input_tokens=9)
    params = {"model": CLAUDE, "messages": MESSAGES}
    with anthropic.Anthropic(_strict_response_validation=True) as client:
        counted = client.messages.count_tokens(**params)
        batch = client.messages.batches.create(requests=[{"custom_id": "a", "params": params | {"max_tokens": 9}}])
        assert (counted.input_tokens, batch.request_counts.processing, provider.tokens) == (9, 1, 0)
        assert client.messages.create(**params, max_tokens=99)._request_id.startswith("req_")
    assert [request.api for request in provider.requests] == ["other", "batches", "messages"]


def test_a_body_may_be_chunked_gzipped_or_not_json(provider):
    url, packed = f"{provider.openai_url}/chat/completions", gzip.compress(b'{"model": "m"}')
    with requests.Session() as session:
        session.post(url, data=iter([packed[:5], packed[5:]]), headers={"Content-Encoding": "gzip"})
        for data in (b"\xff not JSON", b"[]"):
            session.post(url, data=io.BytesIO(data)).raise_for_status()
    logged = [(request.data, request.body) for request in provider.requests]
    assert logged == [(packed, {"model": "m"}), (b"\xff not JSON", {}), (b"[]", {})]


def test_any_method_is_answered_with_the_scripted_headers(provider):
    provider.script = Reply(headers={"X-Left": "9", "content-type": "text/plain"})
    methods = ["HEAD", "PUT", "PATCH", "DELETE", "GET"]
    with requests.Session() as session:
        for method in methods:
            headers = session.request(method, f"{provider.url}/stock").headers
            assert (headers["x-left"], headers["content-type"]) == ("9", "text/plain")
    assert [(request.method, request.api) for request in provider.requests] == [(each, "other") for each in methods]


def test_a_websocket_is_refused(provider):
    response = requests.get(f"{provider.openai_url}/responses", headers={"Upgrade": "websocket"})
    assert (response.status_code, provider.requests[0].api, provider.requests[0].status) == (426, "other", 426)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/audio/speech"])
def test_a_caller_that_leaves_a_stream_is_noticed(provider, path):
    provider.script = Reply(chunk_delay=60)
    with closing(http.client.HTTPConnection(provider.url.removeprefix("http://"))) as connection:
        connection.request("POST", path, b'{"stream": true}')
        with connection.getresponse() as response:
            assert response.read1() and not provider.requests[0].disconnected
    eventually(lambda: provider.requests[0].disconnected)
