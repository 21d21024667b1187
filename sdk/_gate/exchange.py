"""One model request's way through the gate, with no I/O of its own, for the sync and the async transport alike."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from killcord._client.mode import Mode
from killcord._gate.estimates import inputs
from killcord._gate.estimates.text import estimate_tokens
from killcord._gate.reading import Reading
from killcord._gate.requests import ModelRequest
from killcord._gate.reservation import Reservation
from killcord._gate.values import objects, parse
from killcord._runs import context
from killcord._runs.scope import Scope
from killcord.errors import KillcordError, unretryable
from killcord.protocol.budget_api import TokenUsage

_NEVER_SENT = (
    "ConnectError",
    "ConnectTimeout",
    "PoolTimeout",
    "ProxyError",
    "UnsupportedProtocol",
    "LocalProtocolError",
)
_MALFORMED = (400, 422)
_REMEMBERED_FAILURES = 1000


class Exchange:
    """`http` is the httpx2 or httpx module, and `request` one of its requests."""

    reservation: Reservation

    def __init__(self, mode: Mode, scope: Scope, http: Any, request: Any, model: ModelRequest) -> None:
        self.mode, self.scope = mode, scope
        self.http = http
        self.model = model
        self.reading = Reading()
        self._request = request
        self._reserved = False
        self._first = True
        if request.headers.get("authorization", "").startswith("AWS4-"):
            model.freeze()

    async def reserve(self) -> bytes | None:
        """Returns, once the worst case is held, the body to send if it had to be edited."""
        if not self._reserved:
            worst_case = self.model.worst_case()
            worst_case["input_tokens"] += self.scope.root.shortfalls.get(self.model.model, 0)
            if self._first:
                worst_case |= {"retry": self._is_retry(), "fingerprint": self.model.fingerprint}
            self.reservation = Reservation(self.mode, self.scope, self.model.api.operation, **worst_case)
            with _not_to_be_retried():
                await self.reservation.reserve()
            self._reserved, self._first = True, False
        return self.model.edited(self.reservation.output_cap)

    def _is_retry(self) -> bool:
        if self._request.headers.get("x-stainless-retry-count", "0") not in ("0", ""):
            return True
        return self.model.fingerprint in self.scope.root.failed_requests and not context.mark.get().rework

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Wraps the real send. A failed request that may have arrived is charged its whole hold."""
        began = False
        try:
            with context.guarded(self.reservation.call_id), self.reservation.interruptible():
                began = True
                yield
        except BaseException as error:
            never_sent = not began or isinstance(error, tuple(getattr(self.http, name) for name in _NEVER_SENT))
            self.give_up(error, answered=not never_sent)
            raise

    def give_up(self, error: BaseException, **outcome: Any) -> None:
        if isinstance(error, Exception):
            self._note_failure()
        self.reservation.abandon(type(error).__name__, response_id=self.reading.response_id, **outcome)

    async def receive(self, response: Any, raw: bytes) -> Any:
        """The reply for the caller, byte for byte; or None if the request is to be sent again without our edit."""
        status, data = response.status_code, raw
        if "content-encoding" in response.headers:
            with suppress(self.http.DecodingError):
                data = self.http.Response(status, headers=response.headers, content=raw).content
        if status < 300:
            reply = parse(data)
            for part in objects(reply if isinstance(reply, list) else [reply]):
                self.model.api.read(self.reading, part)
            await self.settle(whole=True)
        elif status in _MALFORMED and self.model.retreat(data.decode(errors="replace"), self.reservation.output_cap):
            if self.reservation.output_cap is not None and not self.model.can_cap:
                self._reserved = False
                await self._release(status)
            return None
        else:
            if status >= 400:
                self._note_failure()
            await self._release(status)
        response.stream = self.http.ByteStream(raw)
        return response

    async def settle(self, *, whole: bool = False) -> None:
        """Settle from what was read. A stream that broke off before its end is charged all that was held."""
        reading, root, cap = self.reading, self.scope.root, self.reservation.output_cap
        complete = reading.ended or reading.finished >= self.model.choices
        usage = reading.usage if complete or whole else None
        if usage:
            shortfall = usage.input_tokens - self.model.input_tokens
            if shortfall > root.shortfalls.get(self.model.model, 0):
                root.shortfalls[self.model.model] = shortfall
            if reading.response_id:
                inputs.remember_context(reading.response_id, usage.input_tokens + usage.output_tokens)
        if complete or whole:
            root.failed_requests.pop(self.model.fingerprint, None)
        else:
            self._note_failure()
        with _not_to_be_retried():
            await self.reservation.settle(
                usage=usage or (self._estimate() if complete else None),
                estimated=usage is None,
                model=reading.model,
                service_tier=reading.service_tier,
                response_id=reading.response_id,
                cut_short=reading.truncated and self.model.carries(cap),
                tool_calls=[] if reading.truncated else reading.tool_fingerprints(),
            )

    def _estimate(self) -> TokenUsage:
        held, reading = self.reservation.request, self.reading
        most = (self.reservation.output_cap or held.max_output_tokens) * held.choices
        pieces = [*reading.text, *(piece for tool in reading.tools.values() for piece in tool)]
        written = max(len(pieces), 1, estimate_tokens("".join(pieces), held.model))
        return TokenUsage(
            input_tokens=held.input_tokens, output_tokens=most if reading.truncated else min(written, most)
        )

    async def _release(self, status: int) -> None:
        with _not_to_be_retried():
            await self.reservation.settle(str(status), answered=False)

    def _note_failure(self) -> None:
        failed = self.scope.root.failed_requests
        if len(failed) >= _REMEMBERED_FAILURES:
            failed.clear()
        failed[self.model.fingerprint] = None


@contextmanager
def _not_to_be_retried() -> Iterator[None]:
    try:
        yield
    except KillcordError as error:
        raise unretryable(error) from None
