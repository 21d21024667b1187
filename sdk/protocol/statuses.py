"""Which HTTP statuses are worth another try, and what a sidecar says with one."""

UNAVAILABLE = frozenset({429, 502, 503, 504})
"""The server is busy or down, and the request is not at fault. OTLP retries just these."""
PASSING = UNAVAILABLE | {408, 425, 500, 529}
"""What providers and outside services also answer when the same request may work next time."""


def otlp_message(body: bytes) -> str:
    """The message in an OTLP error reply. Empty if the body is something else."""
    from google.protobuf.message import DecodeError
    from google.rpc.status_pb2 import Status

    try:
        return str(Status.FromString(body).message)
    except DecodeError:
        return ""
