"""A scripted model provider on loopback. Its log is the truth about what an agent sent and would be billed for."""

import gzip
import json
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from killcord.testing.formats import FORMATS, Event
from killcord.testing.script import Reply, Request

Script = Reply | Sequence[Reply] | Callable[[Request], Reply]

_APIS = {
    "chat": r"/chat/completions$",
    "responses": r"/responses$",
    "embeddings": r"/embeddings$",
    "messages": r"/v1/messages$",
    "gemini": r"/models/(?P<model>[^/]+):(?:generateContent|(?P<stream>streamGenerateContent))$",
}
_CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "maxOutputTokens")


class MockProvider:
    """Speaks OpenAI's chat, Responses and embeddings APIs, Anthropic's Messages and Gemini, streamed or not.

    `script` is one reply for every request, a list of replies whose last one repeats, or a function of the request.
    """

    def __init__(self, script: Script | None = None) -> None:
        self.script: Script = Reply() if script is None else script
        self.requests: list[Request] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = _ProviderServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        """The base URL for Anthropic and Gemini clients."""
        self.openai_url = f"{self.url}/v1"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point the providers' own clients here."""
        urls = {"OPENAI_BASE_URL": self.openai_url, "ANTHROPIC_BASE_URL": self.url, "GOOGLE_GEMINI_BASE_URL": self.url}
        return urls | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"), "mock")

    @property
    def tokens(self) -> int:
        return sum(request.input_tokens + request.output_tokens for request in self.requests)

    def start(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), name="mock-provider", daemon=True).start()
        return self

    def stop(self) -> None:
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _record(self, path: str, headers: dict[str, str], body: dict[str, Any]) -> Request:
        matches = ((api, re.search(pattern, path.partition("?")[0])) for api, pattern in _APIS.items())
        api, named = next(((api, match.groupdict()) for api, match in matches if match), ("other", {}))
        options = body.get("generationConfig") or body
        with self._lock:
            request = Request(
                number=len(self.requests) + 1,
                api=api,
                path=path,
                headers=headers,
                body=body,
                model=named.get("model") or body.get("model", ""),
                stream=bool(named.get("stream") or body.get("stream")),
                output_cap=next((options[name] for name in _CAPS if options.get(name) is not None), None),
                choices=options.get("n") or options.get("candidateCount") or 1,
            )
            self.requests.append(request)
        return request

    def _answer(self, request: Request) -> Reply:
        script = self.script
        if isinstance(script, Sequence):
            script = script[min(request.number, len(script)) - 1]
        reply = script if isinstance(script, Reply) else script(request)
        request.status = reply.status
        if reply.status != 200 or request.api == "other":
            return reply
        output = 0 if request.api == "embeddings" else reply.output_tokens
        if request.output_cap is not None and request.output_cap < output:
            reply = replace(reply, text=reply.text[: len(reply.text) * request.output_cap // output], tool_calls=())
            request.truncated, output = True, request.output_cap
        request.output_tokens = output * request.choices
        request.input_tokens = _characters(request.body) // 4 + 1 if reply.input_tokens is None else reply.input_tokens
        return reply


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(_characters(item) for key, item in value.items() if key not in ("model", "data"))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) and not value.startswith("data:") else 0


class _ProviderServer(ThreadingHTTPServer):
    request_queue_size = 1024
    provider: MockProvider


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    server: _ProviderServer

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def finish(self) -> None:
        with suppress(ConnectionError):
            super().finish()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        provider = self.server.provider
        length = int(self.headers.get("Content-Length", 0))
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionResetError
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = provider._record(self.path, headers, json.loads(data or "{}"))
        reply = provider._answer(request)
        provider._closing.wait(reply.delay)
        self.send_response(reply.status)
        if reply.gzip:
            self.send_header("Content-Encoding", "gzip")
        if reply.status != 200:
            self.send_header("Retry-After-Ms", "1")
            self._send({"type": "error", "error": {"type": "mock_error", "message": reply.text}}, reply)
        elif request.api == "other":
            self._send({"text": reply.text}, reply)
        elif request.stream:
            self._stream(FORMATS[request.api].events(request, reply), reply)
        else:
            self._send(FORMATS[request.api].whole(request, reply), reply)

    do_GET = do_POST

    def _send(self, body: dict[str, Any], reply: Reply) -> None:
        data = json.dumps(body).encode()
        data = gzip.compress(data) if reply.gzip else data
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, events: Iterable[Event], reply: Reply) -> None:
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        packer = zlib.compressobj(wbits=31)
        for event in events:
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self._chunk(packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) if reply.gzip else data)
            if reply.chunk_delay:
                self.server.provider._closing.wait(reply.chunk_delay)
        if reply.gzip:
            self._chunk(packer.flush())
        self._chunk(b"")

    def _chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.flush()
