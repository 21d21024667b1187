"""One question to the mock provider through each real client, whole or streamed, sync or async."""

import asyncio
import gzip
import json
import os
import re
import subprocess
import sys
import zlib
from contextlib import AsyncExitStack, closing
from functools import cache, partial
from textwrap import dedent
from urllib.parse import urlsplit

import anthropic
import httpx
import openai
from google import genai

MESSAGES = [{"role": "user", "content": "Hello"}]
CLAUDE = "claude-haiku-4-5"
BEDROCK_CLAUDE = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
BEDROCK_LLAMA = "meta.llama3-1-8b-instruct-v1:0"
GEMINI = "gemini-2.5-flash"
COMMAND = "command-a-03-2025"
OLLAMA = "llama3.2"


def chat(client, content="Hello", model="gpt-4o", **options):
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": content}], **options)


def _given(**options):
    return {name: value for name, value in options.items() if value is not None}


class _Way:
    """What a maker is told. A maker makes a client, and returns the function that asks through it.

    That function returns the reply, or an iterator of a stream's events. In async ways it returns an awaitable of the
    reply, or of an async iterator.
    """

    def __init__(self, way, cap):
        self.api, mode, shape = way.split()
        self.aio, self.stream, self.cap = mode == "async", shape == "streamed", cap
        self.loop, self.exits = asyncio.new_event_loop(), AsyncExitStack()

    def open(self, client):
        """Enters a client, which stays open until the asker closes."""
        if self.aio:
            return self.loop.run_until_complete(self.exits.enter_async_context(client))
        return self.exits.enter_context(client)


def _openai(way):
    options = {"http_client": (httpx.AsyncClient if way.aio else httpx.Client)()} if way.api == "chat-httpx" else {}
    client = way.open((openai.AsyncOpenAI if way.aio else openai.OpenAI)(**options))
    if way.api == "responses":
        cap = _given(max_output_tokens=way.cap)
        return lambda: client.responses.create(model="gpt-4o", input="Hello", stream=way.stream, **cap)
    return lambda: chat(client, stream=way.stream, **_given(max_tokens=way.cap))


def _anthropic(way):
    if way.api == "messages":
        model, make = CLAUDE, anthropic.AsyncAnthropic if way.aio else anthropic.Anthropic
    else:
        model, make = BEDROCK_CLAUDE, anthropic.AsyncAnthropicBedrock if way.aio else anthropic.AnthropicBedrock
    client = way.open(make())
    return lambda: client.messages.create(model=model, max_tokens=way.cap or 4000, messages=MESSAGES, stream=way.stream)


def _google(way):
    """Where aiohttp is installed, the async client uses it for generateContent, unless it is given an httpx client."""
    options = {"httpx_async_client": way.open(httpx.AsyncClient())} if way.api == "gemini-httpx" else None
    client = way.exits.enter_context(genai.Client(http_options=options))
    client = way.open(client.aio) if way.aio else client
    config = {"max_output_tokens": way.cap} if way.cap else None
    if way.api == "interactions":
        more = _given(generation_config=config)
        return lambda: client.interactions.create(model=GEMINI, input="Hello", stream=way.stream, **more)
    method = client.models.generate_content_stream if way.stream else client.models.generate_content
    return lambda: method(model=GEMINI, contents="Hello", config=config)


@cache
def _aws_session(aio):
    """Shared, because each session would load the service's description again."""
    if aio:
        import aiobotocore.session

        return aiobotocore.session.get_session()
    import boto3

    return boto3.Session()


def _bedrock(way):
    session = _aws_session(way.aio)
    client = way.open(
        session.create_client("bedrock-runtime") if way.aio else closing(session.client("bedrock-runtime"))
    )
    if way.api.startswith("converse"):
        method, key = client.converse_stream if way.stream else client.converse, "stream"
        options = {"modelId": BEDROCK_CLAUDE, "messages": [{"role": "user", "content": [{"text": "Hello"}]}]}
        options |= {"inferenceConfig": {"maxTokens": way.cap}} if way.cap else {}
    else:
        method, key = client.invoke_model_with_response_stream if way.stream else client.invoke_model, "body"
        claude = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": way.cap or 4000, "messages": MESSAGES}
        llama = _given(prompt="Hello", max_gen_len=way.cap)
        model, body = (BEDROCK_LLAMA, llama) if way.api == "llama" else (BEDROCK_CLAUDE, claude)
        options = {"modelId": model, "body": json.dumps(body)}

    def unwrapped(event):
        return json.loads(event["chunk"]["bytes"]) if "chunk" in event else event

    def events(stream):
        with closing(stream):
            yield from map(unwrapped, stream)

    async def async_events(stream):
        with closing(stream):
            async for event in stream:
                yield unwrapped(event)

    def ask():
        reply = method(**options)
        if way.stream:
            return events(reply[key])
        return reply | {"body": json.loads(reply["body"].read())} if "body" in reply else reply

    async def ask_async():
        reply = await method(**options)
        if way.stream:
            return async_events(reply[key])
        return reply | {"body": json.loads(await reply["body"].read())} if "body" in reply else reply

    return ask_async if way.aio else ask


def _cohere(way):
    import cohere

    if way.api == "cohere":
        make, question = cohere.AsyncClientV2 if way.aio else cohere.ClientV2, {"messages": MESSAGES}
    else:
        make, question = cohere.AsyncClient if way.aio else cohere.Client, {"message": "Hello"}
    client = way.open(make(base_url=os.environ["CO_API_URL"]))  # it read the variable when it was imported
    ask = partial(
        client.chat_stream if way.stream else client.chat, model=COMMAND, **question, **_given(max_tokens=way.cap)
    )

    async def awaitable():
        return ask()

    return awaitable if way.aio and way.stream else ask


def _ollama(way):
    import ollama

    client = way.open((ollama.AsyncClient if way.aio else ollama.Client)())
    options = {"num_predict": way.cap} if way.cap else None
    return lambda: client.chat(OLLAMA, MESSAGES, stream=way.stream, options=options)


class _HandWritten:
    """OpenAI's chat API without its client. Like that client, it does not ask for the usage of a stream."""

    def __init__(self, way):
        self.url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        self.headers = {"Authorization": "Bearer mock", "Content-Type": "application/json", "Accept-Encoding": "gzip"}
        self.body = _given(model="gpt-4o", messages=MESSAGES, stream=way.stream, max_tokens=way.cap)
        self.data = json.dumps(self.body).encode()
        self._stream = way.stream

    def asker(self, post):
        """`post` is a generator that sends the request and yields the reply's bytes as they come."""
        return lambda: self._events(post()) if self._stream else json.loads(b"".join(post()))

    def _events(self, chunks):
        rest = b""
        with closing(chunks):
            for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                yield from filter(None, map(_event, lines))


def _event(line):
    return json.loads(line.removeprefix(b"data:")) if line.startswith(b"data: {") else None


def _read(response, stream):
    """The body of a response of the standard library, which leaves gzip to its caller."""
    chunks = iter(partial(response.read1, 4096), b"") if stream else [response.read()]
    gzipped = response.headers.get("Content-Encoding") == "gzip"
    return map(zlib.decompressobj(wbits=31).decompress, chunks) if gzipped else chunks


def _requests(way):
    import requests

    session, call = way.open(requests.Session()), _HandWritten(way)
    options = {"json": call.body, "headers": call.headers}
    if way.api == "chat-requests-gzip":
        options = {"data": gzip.compress(call.data), "headers": call.headers | {"Content-Encoding": "gzip"}}

    def post():
        with session.post(call.url, stream=way.stream, **options) as response:
            response.raise_for_status()
            yield from response.iter_content(None) if way.stream else [response.content]

    return call.asker(post)


def _urllib3(way):
    import urllib3

    pool, call = way.open(urllib3.PoolManager()), _HandWritten(way)

    def post():
        response = pool.request("POST", call.url, call.data, headers=call.headers, preload_content=not way.stream)
        with closing(response):
            if response.status != 200:
                raise urllib3.exceptions.HTTPError(response.status, response.data)
            yield from response.stream(decode_content=True) if way.stream else [response.data]

    return call.asker(post)


def _urllib(way):
    import urllib.request

    call = _HandWritten(way)

    def post():
        with urllib.request.urlopen(urllib.request.Request(call.url, call.data, call.headers)) as response:
            yield from _read(response, way.stream)

    return call.asker(post)


def _http_client(way):
    import http.client

    call = _HandWritten(way)
    url = urlsplit(call.url)

    def post():
        with closing(http.client.HTTPConnection(url.netloc)) as connection:
            connection.request("POST", url.path, call.data, call.headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise http.client.HTTPException(response.status, response.read())
                yield from _read(response, way.stream)

    return call.asker(post)


def _aiohttp(way):
    import aiohttp

    session, call = way.open(aiohttp.ClientSession(loop=way.loop, raise_for_status=True)), _HandWritten(way)

    async def events():
        async with session.post(call.url, json=call.body, headers=call.headers) as response:
            async for line in response.content:
                if event := _event(line):
                    yield event

    async def ask():
        if way.stream:
            return events()
        async with session.post(call.url, json=call.body, headers=call.headers) as response:
            return await response.json()

    return ask


_BOTH = ("sync", "async")
_MAKERS = {
    "chat": (_openai, _BOTH),
    "chat-httpx": (_openai, _BOTH),
    "responses": (_openai, _BOTH),
    "messages": (_anthropic, _BOTH),
    "gemini": (_google, _BOTH),
}
_OTHER_MAKERS = {
    "converse": (_bedrock, _BOTH),  # boto3 when sync, and aiobotocore when async
    "invoke": (_bedrock, _BOTH),
    "llama": (_bedrock, ["sync"]),
    "messages-bedrock": (_anthropic, _BOTH),
    "gemini-httpx": (_google, ["async"]),
    "interactions": (_google, _BOTH),
    "cohere": (_cohere, _BOTH),
    "cohere-v1": (_cohere, _BOTH),
    "ollama": (_ollama, _BOTH),
    "chat-requests": (_requests, ["sync"]),
    "chat-requests-gzip": (_requests, ["sync"]),
    "chat-urllib3": (_urllib3, ["sync"]),
    "chat-urllib": (_urllib, ["sync"]),
    "chat-http.client": (_http_client, ["sync"]),
    "chat-aiohttp": (_aiohttp, ["async"]),
}


def _ways(makers):
    shapes = ("whole", "streamed")
    return [f"{api} {mode} {shape}" for api, (_, modes) in makers.items() for mode in modes for shape in shapes]


WAYS = _ways(_MAKERS)
OTHER_WAYS = _ways(_OTHER_MAKERS)


class Asker:
    """Calling it asks once. `seen` gathers every reply or event that the caller was given.

    `cap` is the caller's own output cap. Without it there is none, or 4000 where the API requires one.
    """

    def __init__(self, way, cap=None):
        self._way = _Way(way, cap)
        make, _ = (_MAKERS | _OTHER_MAKERS)[self._way.api]
        self._ask = make(self._way)
        self.seen = []

    def __call__(self):
        if self._way.aio:
            return self._way.loop.run_until_complete(self._ask_async())
        reply = self._ask()
        for item in reply if self._way.stream else [reply]:
            self.seen.append(item)
        return None

    async def _ask_async(self):
        reply = await self._ask()
        if not self._way.stream:
            self.seen.append(reply)
            return
        async for item in reply:
            self.seen.append(item)

    def said(self):
        """`seen` as a JSON list, without what differs from one call to the next: ids, and HTTP headers."""
        return re.sub(r"[0-9a-f]{32}", "", json.dumps([_fields(item) for item in self.seen]))

    def close(self):
        loop = self._way.loop
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.run_until_complete(self._way.exits.aclose())
        loop.close()


def _fields(item):
    if isinstance(item, dict):
        return {key: value for key, value in item.items() if key != "ResponseMetadata"}
    return item.model_dump(mode="json", exclude_unset=True, exclude={"sdk_http_response"}, warnings=False)


def start_python(code, *args, **env):
    command = [sys.executable, "-c", dedent(code), *map(str, args)]
    return subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output(process, status=0):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out.strip()
