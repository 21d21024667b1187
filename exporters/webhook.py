"""Delivers events to a webhook at least once, signed as Standard Webhooks specifies."""

import base64
import hmac
import logging
import time
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Counter, Gauge

from killcord.exporters.destination import Destination, backoff
from killcord.storage.database import HOUR, MINUTE, SECOND, Database
from killcord.storage.queues import events

log = logging.getLogger(__name__)

KEPT_WITHOUT_WEBHOOK = HOUR
"""Long enough that a restart which forgot the option loses nothing."""
LONGEST_WAIT = 10 * MINUTE
_BATCH = 500
_ROUND_SECONDS = 1


def _signing_key(secret: str) -> bytes:
    """As the `standardwebhooks` package reads a secret: prefix and padding are optional, and stray signs skipped."""
    try:
        key = base64.b64decode(secret.removeprefix("whsec_") + "==")
    except ValueError:
        key = b""
    if not key:
        raise ValueError(
            "KILLCORD_WEBHOOK_SECRET must be base64 of at least one byte, with or without whsec_ before it, or no "
            "Standard Webhooks receiver can use it. Make one with: echo whsec_$(openssl rand -base64 32)"
        )
    return key


class Webhook:
    """Raises ValueError, with a message for the operator, if the URL or the secret is malformed."""

    def __init__(self, db: Database, url: str | None, secret: str | None, registry: CollectorRegistry) -> None:
        self._db = db
        self._destination = Destination("webhook", url, {}, db.clock) if url else None
        self._key = _signing_key(secret) if secret else None
        self._gone = False
        self._accepted: list[events.Event] = []
        deliveries = Counter(
            "killcord_webhook_deliveries", "Tries at delivering an event to the webhook.", ["result"], registry=registry
        )
        self._delivered, self._failed = deliveries.labels("delivered"), deliveries.labels("failed")
        self._waiting = Gauge("killcord_webhook_backlog", "Events that wait for the webhook.", registry=registry)
        self._age = Gauge(
            "killcord_webhook_backlog_age_seconds", "How long the oldest waiting event has waited.", registry=registry
        )

    def deliver(self) -> bool:
        """Send what is due, for about a second at most, and return whether more is. Call it from one thread."""
        more, waiting, age = False, 0, 0.0
        if self._db.leads():
            if self._destination:
                more = not (self._gone or self._destination.paused) and self._send(self._destination)
                waiting, age = self._db.read(events.backlog)
            elif self._db.read(events.backlog)[1] * SECOND >= KEPT_WITHOUT_WEBHOOK:
                more = self._db.transact(lambda tx: events.expire(tx, KEPT_WITHOUT_WEBHOOK, _BATCH)) == _BATCH
        self._waiting.set(waiting)
        self._age.set(age)
        return more

    def _send(self, destination: Destination) -> bool:
        self._forget_accepted()
        due = self._db.read(lambda tx: events.due(tx, _BATCH))
        end = time.monotonic() + _ROUND_SECONDS
        try:
            for event in due:
                if time.monotonic() > end:
                    return True
                answer = destination.post(event.body, self._headers(event))
                if answer.ok:
                    self._delivered.inc()
                    self._accepted.append(event)
                    continue
                self._failed.inc()
                if answer.status == HTTPStatus.GONE:
                    self._gone = True
                    log.error(
                        "The webhook answered 410 Gone, so it gets no more events. They wait in the ledger: restart "
                        "the sidecar with a --webhook that takes them, or with none to drop them."
                    )
                    return False
                self._postpone(event)
                if answer.unavailable:
                    destination.pause(answer)
                    return False
        finally:
            self._forget_accepted()
        return len(due) == _BATCH

    def _forget_accepted(self) -> None:
        """While the ledger cannot be written this fails, and so nothing is sent again and again."""
        if self._accepted:
            self._db.transact(lambda tx: events.remove(tx, self._accepted))
            self._accepted.clear()

    def _postpone(self, event: events.Event) -> None:
        """Each event has a wait of its own, so that one which the receiver cannot take holds up no other."""
        self._db.transact(lambda tx: events.postpone(tx, event, backoff(event.failures, LONGEST_WAIT)))

    def _headers(self, event: events.Event) -> dict[str, str]:
        # Not the ledger's time, which lags after a step of the clock: a receiver compares this with its own.
        timestamp = str(int(time.time()))
        headers = {"Content-Type": "application/json", "webhook-id": event.id, "webhook-timestamp": timestamp}
        if self._key is not None:
            signature = hmac.digest(self._key, f"{event.id}.{timestamp}.".encode() + event.body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
        return headers
