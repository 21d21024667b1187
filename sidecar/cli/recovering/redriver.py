"""Hands dead runs over at a set rate. The ledger decides whose turn it is, so any number of these may run at once."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from killcord.protocol.ids import new_id
from killcord.protocol.redaction import error_text
from killcord.sidecar.cli.operator import Operator
from killcord.sidecar.cli.recovering.calling import in_thread
from killcord.sidecar.cli.recovering.handlers import JobHandler, Run, UnfitInput
from killcord.sidecar.terminal import CommandError, warn

_AT_ONCE = 100
_RENEW_SECONDS = 3
_HELD_POLL = 0.5
_PATIENCE = 30


class RunOutcome(NamedTuple):
    run_id: str
    outcome: str
    """A `Verdict` or `Handed` of the API, refused, or closed_before."""
    detail: str | None = None


def _as_judged(run: Run) -> RunOutcome:
    return RunOutcome(run["run_id"], "closed_before" if run["verdict"] == "closed" else run["verdict"], run["why"])


@dataclass
class Redriver:
    operator: Operator
    handler: JobHandler
    terms: dict[str, Any]
    by: str
    rate: float
    stop_after: int
    stopped: bool = False
    """No further run is begun. It is a plain flag, since a signal's handler sets it."""

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[str, float]] = deque()
        """Each run with the time before which it is not worth asking for."""
        self._claims: dict[str, str] = {}
        self._next_take = self._next_start = 0.0
        self._failures = 0
        self._waits = False

    def preview(self, run_ids: Sequence[str]) -> Iterator[tuple[RunOutcome, bool]]:
        """What would become of each run, and whether it has the stage to start from."""
        for start in range(0, len(run_ids), _AT_ONCE):
            for run in self._post("preview", run_ids=run_ids[start : start + _AT_ONCE], **self.terms):
                found = _as_judged(run)
                if found.outcome in ("ready", "held"):
                    try:
                        self.handler.input_of(run)
                    except UnfitInput as error:
                        found = RunOutcome(run["run_id"], "refused", str(error))
                yield found, run["has_stage"]

    def drive(self, run_ids: Sequence[str], workers: int, report: Callable[[RunOutcome], None]) -> None:
        """The first worker is this thread, since some code runs only in the main one."""
        self._queue.extend((run_id, 0) for run_id in run_ids)
        over = threading.Event()
        in_thread(lambda: self._renew(over))
        others = [in_thread(lambda: self._work(report)) for _ in range(workers - 1)]
        try:
            self._work(report)
        finally:
            errors = [other.exception() for other in others]
            over.set()
        if error := next(filter(None, errors), None):
            raise error

    def _work(self, report: Callable[[RunOutcome], None]) -> None:
        try:
            while run_id := self._next():
                if found := self._hand_over(run_id):
                    with self._lock:
                        report(found)
        except BaseException:
            self.stopped = True
            raise

    def _next(self) -> str | None:
        with self._lock:
            if not self._queue:
                return None
            (run_id, not_before), now = self._queue.popleft(), time.monotonic()
            start = max(now, self._next_take, not_before)
            self._next_take = start + 1 / self.rate
            if not_before > now and not self._waits:
                self._waits = True
                warn("Waiting for runs that another re-drive has. If it has died, they are free within 30 s.")
        self._wait(start)
        return None if self.stopped else run_id

    def _keep_pace(self) -> None:
        """After a stall of the sidecar, every worker gets its run at the same moment."""
        with self._lock:
            start = max(time.monotonic(), self._next_start)
            self._next_start = start + 1 / self.rate
        self._wait(start)

    def _wait(self, until: float) -> None:
        while not self.stopped and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    def _hand_over(self, run_id: str) -> RunOutcome | None:
        """None if somebody else has it. It is asked for again later, since they may die."""
        claim = new_id()
        run = self._post("take", run_id=run_id, claim=claim, by=self.by, **self.terms)
        if run["verdict"] != "ready":
            with self._lock:
                self._next_take -= 1 / self.rate
                if run["verdict"] == "held":
                    self._queue.append((run_id, time.monotonic() + _HELD_POLL))
                    return None
            return _as_judged(run)
        self._claims[run_id] = claim
        try:
            self._keep_pace()
            error = self._call(run)
            outcome = self._post("end", run_id=run_id, claim=claim, failed=error is not None)["outcome"]
        finally:
            del self._claims[run_id]
        with self._lock:
            self._failures = self._failures + 1 if outcome == "failed" else 0
            if self._failures == self.stop_after:
                warn(f"Stopping, since {self._failures} in a row have failed. Raise --stop-after to go further.")
                self.stopped = True
        return RunOutcome(run_id, outcome, error or ("It is a dead letter again." if outcome == "failed" else None))

    def _call(self, run: Run) -> str | None:
        try:
            self.handler.hand_over(run, self.handler.input_of(run))
        except BaseException as error:
            return error_text(error)
        return None

    def _renew(self, over: threading.Event) -> None:
        while not over.wait(_RENEW_SECONDS):
            with suppress(CommandError):
                self.operator.post("/v1/redrives/renew", {"claims": self._claims.copy()})

    def _post(self, step: str, **body: Any) -> Any:
        """A sidecar's restart is waited out. Each of these may be sent twice."""
        until = time.monotonic() + _PATIENCE
        while True:
            try:
                reply = self.operator.send_often(f"/v1/redrives/{step}", body)
            except CommandError:
                if time.monotonic() > until:
                    raise
            else:
                if reply.status_code != 503 or time.monotonic() > until:
                    return self.operator.read(reply)
            time.sleep(0.25)
