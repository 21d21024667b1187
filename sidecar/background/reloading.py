"""Follows the policy file. A version with a mistake changes nothing."""

import logging
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter

from killcord.budgets.ledger.sweep import review_deadlines
from killcord.budgets.policy.file import PolicyError, load_policy
from killcord.budgets.rules import Ledger
from killcord.storage.database import Database

log = logging.getLogger(__name__)


class PolicyWatch:
    def __init__(self, path: Path | None, db: Database, ledger: Ledger, registry: CollectorRegistry) -> None:
        self._path, self._db, self._ledger = path, db, ledger
        self._reviewed = True
        self._failures = Counter(
            "killcord_policy_reload_failures", "Policy files refused, with the old policy kept.", registry=registry
        )
        self._loaded = self._seen = self._stamp()
        if path:
            ledger.policy = load_policy(path)
        review_deadlines(db)

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            found = self._path.stat() if self._path else None
        except OSError:
            return None
        return (found.st_ino, found.st_mtime_ns, found.st_size) if found else None

    def check(self) -> None:
        """Reload once the file is unchanged for two checks: half a file can be a valid policy with fewer limits."""
        self._reload()
        if not self._reviewed:
            review_deadlines(self._db)
            self._reviewed = True

    def _reload(self) -> None:
        seen, self._seen = self._seen, self._stamp()
        if self._path is None or seen != self._seen or seen == self._loaded:
            return
        self._loaded = seen
        try:
            self._ledger.policy = load_policy(self._path)
        except PolicyError as error:
            self._failures.inc()
            log.error("The old policy stays in force. %s", error)
        else:
            log.info("Reloaded %s: %d budgets.", self._path, len(self._ledger.policy.budgets))
            self._reviewed = False
