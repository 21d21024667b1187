"""OTLP over gRPC."""

from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.duration_pb2 import Duration
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from killcord.collector.otlp.errors import RETRY_SECONDS, Busy
from killcord.collector.otlp.receiver import MAX_REQUEST_BYTES, Receiver, Signal

_CODES = {code.value[0]: code for code in grpc.StatusCode}


def server(receiver: Receiver, admits: Callable[[str | None], bool]) -> grpc.aio.Server:
    """`admits` judges a request by its `authorization` metadata."""
    options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)]
    handlers = [
        grpc.method_handlers_generic_handler(signal.grpc_service, {"Export": _handler(receiver, signal, admits)})
        for signal in receiver.signals
    ]
    return grpc.aio.server(handlers=handlers, options=options)


def _handler(receiver: Receiver, signal: Signal, admits: Callable[[str | None], bool]) -> Any:
    # Declared as a stream, which on the wire is the same, so that nothing is read of a request that is not admitted.
    async def export(_: Any, context: Any) -> bytes:
        if not admits(dict(context.invocation_metadata()).get("authorization")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Send `authorization: Bearer <KILLCORD_TOKEN>`.")
        try:
            with receiver.room() as claim:
                claim(0)
                request = await context.read()
                if request is grpc.aio.EOF:
                    return b""
                claim(len(request))
                answer = await receiver.export(signal, request)
        except Exception as error:
            refusal = receiver.refusal(error)
            trailers = _retry_trailers(refusal) if isinstance(refusal, Busy) else ()
            await context.abort(_CODES[refusal.grpc_code], str(refusal), trailers)
        if answer.headers:
            await context.send_initial_metadata(tuple(answer.headers.items()))
            context.set_trailing_metadata(tuple(answer.headers.items()))
        return answer.response.SerializeToString()

    return grpc.stream_unary_rpc_method_handler(export)


def _retry_trailers(refusal: Busy) -> tuple[tuple[str, bytes], ...]:
    """The standard trailer, and the one that Python's exporter reads instead."""
    wait = RetryInfo(retry_delay=Duration(seconds=RETRY_SECONDS))
    status = Status(code=refusal.grpc_code, message=str(refusal))
    status.details.add().Pack(wait)
    return ("grpc-status-details-bin", status.SerializeToString()), (
        "google.rpc.retryinfo-bin",
        wait.SerializeToString(),
    )
