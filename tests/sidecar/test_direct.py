"""A connection that asks for decisions gets the same answers, whether or not uvicorn has taken it over."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from killcord.protocol.ids import new_id


def post(path, body, host="127.0.0.1"):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return f"{head}\r\n\r\n".encode() + data


class Wire:
    def __init__(self, connection):
        self._file = connection.makefile("rb")
        self._file.close = lambda: None

    def makefile(self, _):
        return self._file


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(
    ("odd", "status"),
    [
        (post("/v1/calls", {"id": "c", "run_id": "never opened"}), 404),
        (post("/v1/calls", {"id": "c"}), 422),
        (post("/v1/runs", {"id": "r", "name": "n"}, host="example.com"), 403),
        (post("/v1/runs/kill", {"run_id": "r"}), 401),
        (b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", 200),
    ],
    ids=["unknown", "invalid", "foreign", "operator", "other"],
)
def test_answers_come_in_order_around_any_other_request(sidecar, odd, status, pipelined):
    run_id = new_id()
    asked = [post("/v1/runs", {"id": run_id, "name": "n"}), odd, post("/v1/runs/end", {"run_id": run_id})]
    with socket.create_connection(("127.0.0.1", urlsplit(sidecar.url).port), timeout=10) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wire, statuses = Wire(connection), []
        for request in asked if pipelined else ():
            connection.sendall(request)
        for request in asked:
            if not pipelined:
                connection.sendall(request)
            (response := HTTPResponse(wire)).begin()
            statuses.append(json.loads(response.read()) and response.status)
    assert (statuses, sidecar.status(run_id).state) == ([200, status, 200], "completed")
