"""Redacts the errors in a request as it comes in, so that no shim or other client can have a secret stored."""

import json
from typing import TypeVar

from killcord.protocol import budget_api
from killcord.protocol.recovery_api import EndStage
from killcord.protocol.redaction import redact, stored_error

R = TypeVar("R", bound=budget_api.ApiRequest)


def redacted(request: R, drop_content: bool) -> R:
    """Changes the request, and returns it."""
    parts: list[budget_api.ApiRequest] = [request]
    if isinstance(request, EndStage):
        parts += request.failures
        if request.degraded_to == "gap" and request.result and isinstance(reason := json.loads(request.result), str):
            request.result = json.dumps(redact(reason))
    for part in parts:
        if error := vars(part).get("error"):
            vars(part)["error"] = stored_error(error, drop_content)
    return request
