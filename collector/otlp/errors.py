"""Why a request is refused, and how each transport says so. Exporters drop a batch on 500, so none is ever sent."""

import logging

from google.rpc import code_pb2

from killcord.storage.database import Unavailable

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
"""Exporters give up after 10 s in all, so the wait must be short."""


class Refusal(Exception):
    http_status: int
    grpc_code: int
    label: str


class Malformed(Refusal):
    http_status, grpc_code, label = 400, code_pb2.INVALID_ARGUMENT, "malformed"


class Unsupported(Refusal):
    http_status, grpc_code, label = 415, code_pb2.INVALID_ARGUMENT, "unsupported"


class TooLarge(Refusal):
    http_status, grpc_code, label = 413, code_pb2.RESOURCE_EXHAUSTED, "too_large"


class Busy(Refusal):
    http_status, grpc_code, label = 503, code_pb2.UNAVAILABLE, "busy"


class LedgerDown(Busy):
    label = "ledger_down"


class Unexpected(Busy):
    label = "unexpected"


KINDS = (Malformed, Unsupported, TooLarge, Busy, LedgerDown, Unexpected)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, Unavailable):
        return LedgerDown(str(error))
    log.error("A request could not be processed", exc_info=error)
    return Unexpected("The request could not be processed. The sidecar's log has the cause.")
