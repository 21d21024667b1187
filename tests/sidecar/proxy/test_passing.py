"""What passes through the proxy unchanged, where it may go, who may use it, and its limits."""

import gzip
import json
import random
import select
import socket
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import httpx2
import psutil
import pyarrow
import pytest

from killcord.protocol import run_tokens
from killcord.sidecar.proxy.upstreams import BUILT_IN
from killcord.testing import MockProvider, Reply, Sidecar
from tests.proxy import COMMAND, proxy_for
from tests.sdk.clients import MESSAGES, WAYS, Asker
from tests.support import eventually
from tests.tls import certificate

BODY = {"model": "gpt-4o", "messages": MESSAGES, "max_tokens": 50}
DATA = json.dumps(BODY).encode()
CHAT = "/v1/chat/completions"


@contextmanager
def wire(proxy):
    with socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port), timeout=20) as connection:
        yield connection


def raw(path=f"/openai{CHAT}", more="", body=DATA, version="1.1"):
    return f"POST {path} HTTP/{version}\r\nHost: 127.0.0.1\r\n{more}Content-Length: {len(body)}\r\n\r\n".encode() + body


def answer_to(proxy, *pieces):
    with wire(proxy) as connection:
        for piece in pieces:
            connection.sendall(piece)
        return b"".join(iter(lambda: connection.recv(65536), b""))


CLOSE = "Connection: close\r\n"


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(
    "way", [*(way for way in WAYS if " sync" in way), "converse sync streamed", "ollama sync streamed"]
)
def test_the_caller_sees_what_it_would_have_seen(proxy, provider, monkeypatch, way, gzipped):
    def said():
        with closing(Asker(way)) as ask:
            ask()
            return ask.said()

    provider.script = Reply("Naïve 答案", gzip=gzipped)
    proxied = said()
    for name, value in provider.environment.items():
        monkeypatch.setenv(name, value)
    assert proxied == said()


@pytest.mark.parametrize("status", [200, 307, 401, 429, 500])
def test_requests_headers_and_errors_pass_unchanged(proxy, provider, status):
    provider.script = Reply(
        status=status, headers={"Location": "http://127.0.0.1:9/elsewhere", "Set-Cookie": "a=1", "X-Left": "9"}
    )
    headers = [
        ("Authorization", "Bearer sk-1"),
        ("X-Odd", "é".encode()),
        ("Accept-Encoding", "gzip"),
        ("Cookie", "b=2"),
    ]
    direct, proxied = (
        httpx2.post(f"{base}{CHAT}?api-version=a%2Fb", content=DATA + b" \n", headers=headers)
        for base in (provider.url, f"{proxy.url}/openai")
    )
    first, second = provider.requests
    del first.headers["connection"], direct.headers["date"], proxied.headers["date"]
    assert (second.path, second.headers, second.data) == (first.path, first.headers, first.data)
    assert (proxied.status_code, proxied.headers, len(proxied.content)) == (status, direct.headers, len(direct.content))


@pytest.mark.parametrize("method", ["GET", "HEAD", "PUT", "DELETE", "POST"])
def test_other_requests_pass_with_a_body_of_any_length(proxy, provider, method):
    pieces = [] if method in ("GET", "HEAD") else [random.Random(1).randbytes(1 << 20)] * 5
    with httpx2.Client() as client:
        for _ in range(2):
            assert client.request(
                method, f"{proxy.url}/deep/v1/files", content=iter(pieces) if pieces else None
            ).is_success
    assert [(each.method, each.path, each.data) for each in provider.requests] == [
        (method, "/under/here/v1/files", b"".join(pieces))
    ] * 2


@pytest.mark.parametrize("coding", ["gzip", "zstd"])
def test_a_compressed_request_is_read_and_capped(proxy, provider, coding):
    plain = json.dumps({"model": "gpt-4o", "messages": MESSAGES}).encode()
    data = gzip.compress(plain) if coding == "gzip" else pyarrow.compress(plain, "zstd", asbytes=True)
    httpx2.post(
        f"{proxy.url}/openai{CHAT}", content=data, headers={"Content-Encoding": coding, "Killcord-Tags": "plan=small"}
    )
    assert (provider.requests[0].body["messages"], provider.requests[0].output_cap < 500) == (MESSAGES, True)


def test_the_forms_that_other_languages_clients_use(proxy, provider):
    java = "Connection: Upgrade, HTTP2-Settings, close\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    streamed = json.dumps(BODY | {"stream": True}).encode()
    assert b"Done." in answer_to(proxy, raw(more=java))
    assert answer_to(proxy, raw(), raw(more=CLOSE)).count(b"Done.") == 2
    assert answer_to(proxy, raw(body=streamed, version="1.0")).endswith(b"data: [DONE]\n\n")
    assert b"Done." in answer_to(proxy, *(bytes([byte]) for byte in raw(more=CLOSE)))
    with wire(proxy) as curl:
        curl.sendall(raw(more="Expect: 100-continue\r\n").removesuffix(DATA))
        assert curl.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        curl.sendall(DATA)
        assert b"Done." in curl.recv(9999)
    assert len(provider.requests) == 6


@pytest.mark.parametrize("path", ["/v1//chat/completions/", "/v1/%63hat/completions", "/chat/completions?x=1"])
def test_a_path_that_is_spelt_oddly_is_still_a_model_call(proxy, path):
    asking = raw(f"/openai{path}", f"{CLOSE}Killcord-Run: {path}\r\nKillcord-Tags: plan=three\r\n")
    assert [answer_to(proxy, asking)[9:12] for _ in range(4)][-1] == b"402"


def test_a_request_never_chooses_a_host(proxy, provider):
    with MockProvider() as other:
        host = urlsplit(other.url).netloc
        paths = [other.url + CHAT, f"//{host}{CHAT}", f"/{host}{CHAT}", f"/openai@{host}{CHAT}", f"/deep/../..{CHAT}"]
        paths += [f"/deep/%2e%2E/%2e%2e{CHAT}", "/", "*"]
        assert {answer_to(proxy, raw(path, CLOSE))[9:12] for path in paths} == {b"400", b"404"}
        assert answer_to(proxy, f"CONNECT {host} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())[9:12] == b"400"
        assert provider.requests == []
        answer_to(proxy, raw(f"/openai//{host}{CHAT}", f"{CLOSE}X-Forwarded-Host: {host}\r\n"))
    assert (other.requests, len(provider.requests)) == ([], 1)


@pytest.mark.parametrize(
    ("name", "path", "headers", "url"),
    [
        ("openai", "/responses", {}, "https://api.openai.com/v1/responses"),
        ("openai", "/v1/responses", {}, "https://api.openai.com/v1/responses"),
        ("openai", "/v1/responses", {"chatgpt-account-id": "a"}, "https://chatgpt.com/backend-api/codex/responses"),
        ("anthropic", "/messages?beta=true", {}, "https://api.anthropic.com/v1/messages?beta=true"),
        ("gemini", "/upload/v1beta/files", {}, "https://generativelanguage.googleapis.com/upload/v1beta/files"),
    ],
)
def test_a_built_in_provider_takes_a_base_url_with_or_without_its_version(name, path, headers, url):
    assert BUILT_IN[name].url_for(path, headers) == url


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://example.com"}, {"Host": "example.com"}, {"Sec-Fetch-Site": "cross-site"}]
)
def test_a_page_of_another_site_cannot_use_it(proxy, provider, headers):
    assert (httpx2.post(f"{proxy.url}/openai{CHAT}", json=BODY, headers=headers).status_code, provider.requests) == (
        403,
        [],
    )


def test_a_body_or_a_head_past_its_limit_is_refused_before_it_is_read(proxy, provider):
    with wire(proxy) as connection:
        connection.sendall(raw().replace(b"Length: %d" % len(DATA), b"Length: %d" % (65 << 20)))
        assert connection.recv(999)[9:12] == b"413"
    chunked = httpx2.post(f"{proxy.url}/openai{CHAT}", content=iter([b" " * (1 << 20)] * 66))
    assert (chunked.status_code, "64 MiB" in chunked.text) == (413, True)
    with wire(proxy) as connection:
        connection.sendall(b"POST /openai HTTP/1.1\r\nX: " + b"x" * 70_000)
        assert b"64 KiB" in connection.recv(999)
    assert provider.requests == []


@pytest.mark.timeout(60)
def test_a_client_that_does_not_read_holds_little_memory_and_is_cut_by_a_kill(proxy, provider, sidecar):
    provider.script = Reply("x" * (48 << 20), chunks=3000)
    memory = psutil.Process(proxy.process.pid).memory_info
    before, sizes = memory().rss, []
    with wire(proxy) as connection:
        connection.sendall(raw(more="Killcord-Run: slow\r\n", body=json.dumps(BODY | {"stream": True}).encode()))
        assert connection.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: sizes.append(memory().rss) or len(sizes) > 15)
        assert max(sizes) - before < 20 << 20
        sidecar.kill_run("slow")
        eventually(lambda: provider.requests[0].disconnected)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_redirect_within_an_upstream_stays_in_the_proxy(proxy, provider, absolute):
    moved = Reply(status=307, headers={"Location": f"{provider.url if absolute else ''}/under/here/v2{CHAT[3:]}"})
    provider.script = lambda request: moved if CHAT in request.path else Reply()
    headers = {"Killcord-Run": f"redirected {absolute}", "Killcord-Tags": "plan=three"}
    replies = [
        httpx2.post(f"{proxy.url}/deep{CHAT}", json=BODY, headers=headers, follow_redirects=True) for _ in range(4)
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 402]


def test_a_redirect_to_another_host_marks_the_run(proxy, provider, sidecar):
    provider.script = Reply(status=307, headers={"Location": "http://localhost:9/v1"})
    httpx2.post(f"{proxy.url}/openai{CHAT}", json=BODY, headers={"Killcord-Run": "led away"})
    assert sidecar.status("led away").bypassed == ["localhost, by a redirect"]


@pytest.mark.parametrize("reads", [False, True])
def test_a_request_is_sent_again_only_if_its_upstream_closed_without_reading_it(sidecar, reads):
    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    heard.append(connection.recv(65536))
                    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
                    if data := connection.recv(65536, 0 if reads else socket.MSG_PEEK):
                        heard.extend([data] * reads)

    heard = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with proxy_for(sidecar.url, f"--upstream=openai=http://127.0.0.1:{listener.getsockname()[1]}") as own:
            statuses = [httpx2.post(f"{own.url}/openai{CHAT}", json=BODY).status_code for _ in range(2)]
    assert (statuses, len(heard)) == ([200, 502 if reads else 200], 2)


def test_a_stream_that_breaks_upstream_is_not_passed_on_as_whole(sidecar):
    def break_off():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            connection.sendall(head + b"a\r\ndata: {}\n\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=break_off, daemon=True).start()
        with proxy_for(sidecar.url, f"--upstream=openai=http://127.0.0.1:{listener.getsockname()[1]}") as own:
            with pytest.raises(httpx2.RemoteProtocolError):
                httpx2.post(f"{own.url}/openai{CHAT}", json=BODY, headers={"Killcord-Run": "broken"})
            listener.close()
            reply = httpx2.post(f"{own.url}/openai{CHAT}?key=secret", json=BODY, headers={"Killcord-Run": "broken"})
            assert (reply.status_code, "Cannot connect" in reply.text, "secret" in reply.text) == (502, True, False)
            eventually(lambda: sidecar.status("broken").held.steps == 0)
    assert sidecar.status("broken").used.steps == 1


@pytest.mark.slow
def test_with_a_token_it_needs_that_in_its_own_header_and_records_no_key_or_prompt(provider, tmp_path):
    body = BODY | {"messages": [{"role": "user", "content": "a private prompt"}]}
    with (
        Sidecar(tmp_path / "data", env={"KILLCORD_TOKEN": "agents"}) as sidecar,
        proxy_for(sidecar.url, f"--upstream=openai={provider.url}", KILLCORD_TOKEN="agents") as own,
    ):

        def ask(token, **more):
            headers = {"Authorization": "Bearer sk-private", "Killcord-Token": token, "Killcord-Run": "mine"}
            return httpx2.post(f"{own.url}/openai{CHAT}?key=private", json=body, headers=headers | more).status_code

        assert [ask(token) for token in ("", "wrong", "agents")] == [401, 401, 200]
        assert ask("wrong", Authorization="Bearer agents") == 401
        assert ask(run_tokens.for_run("agents", "childs")) == 200
        answer_to(own, b"POST / HTTP/1.1\r\nAuthorization: sk-private\x00\r\n\r\n")
        assert [eventually(lambda run=run: sidecar.status(run).used.steps) for run in ("mine", "childs")] == [1, 1]
        assert "agents" not in repr([request.headers for request in provider.requests])
        sidecar.stop()
        said = own.said + sidecar.log
    assert "private" not in said
    assert not [file for file in sidecar.data.rglob("*") if file.is_file() and b"private" in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("fail_open", [False, True])
def test_with_no_sidecar_no_call_leaves_unless_it_fails_open(provider, fail_open):
    settings = {"KILLCORD_PATIENCE": "0.1", "KILLCORD_FAIL_OPEN": str(int(fail_open))}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with proxy_for(url, f"--upstream=openai={provider.url}", **settings) as own:
            reply = httpx2.post(f"{own.url}/openai{CHAT}", json=BODY)
    assert (reply.status_code, len(provider.requests)) == ((200, 1) if fail_open else (503, 0))


@contextmanager
def company_proxy(port):
    """It tunnels every CONNECT to one port of loopback, and logs what it was asked."""
    asked = []

    def tunnel():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
                    asked.append(client.recv(65536).decode())
                    client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                    while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                        (server if source is client else client).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, daemon=True).start()
        yield f"http://me:p%40ss@127.0.0.1:{listener.getsockname()[1]}", asked


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "UNRELATED"])
def test_it_honours_the_proxy_and_ca_variables_and_never_proxies_loopback(provider, sidecar, tmp_path, variable):
    trusted, context = certificate(tmp_path, "api.openai.com")
    secure = MockProvider()
    secure._server.socket = context.wrap_socket(secure._server.socket, server_side=True)
    with secure, company_proxy(urlsplit(secure.url).port) as (company, asked):
        settings = {"HTTPS_PROXY": company, "HTTP_PROXY": company, variable: str(trusted)}
        with proxy_for(sidecar.url, f"--upstream=local={provider.url}", **settings) as own:
            replies = [httpx2.post(f"{own.url}/{name}{CHAT}", json=BODY) for name in ("openai", "local")]
    assert [reply.status_code for reply in replies] == [502 if variable == "UNRELATED" else 200, 200]
    assert [each.splitlines()[:3:2] for each in asked] == [
        ["CONNECT api.openai.com:443 HTTP/1.1", "Proxy-Authorization: Basic bWU6cEBzcw=="]
    ]
    assert [each.headers["host"] for each in secure.requests] == ([] if variable == "UNRELATED" else ["api.openai.com"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--upstream", "https://api.groq.com"], "NAME=URL"),
        (["--upstream", "groq=api.groq.com"], "http:// or https://"),
        (["--upstream", "groq=https://me:secret@api.groq.com"], "no user"),
        (["--upstream", "a=http://one", "--upstream", "a=http://two"], "twice"),
        (["--host", "0.0.0.0"], "needs a token"),
    ],
)
def test_a_mistake_is_named(arguments, complaint):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=60)
    assert (done.returncode, complaint in done.stderr, "secret" in done.stderr) == (1, True, False)
