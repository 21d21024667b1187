"""Decides which series exist, so that their number is bounded whatever names the agents report.

A change that finds no room is folded: its open labels become "other", one after another, until it fits. A series that
makes room for a new one is retired. What Prometheus has seen of it must not go to "other", where it would look like a
sudden rise, so it is kept under no labels; only the rest is folded.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from killcord.exporters.prometheus.catalog import BAD_ROW, BY_COUNTER, ExportedCounter
from killcord.storage import counters
from killcord.storage.database import DAY, Lock, Series, Tx
from killcord.storage.migrations import Schema

SCHEMA = Schema(
    "prometheus",
    (
        """
        CREATE TABLE series (
            name TEXT NOT NULL, labels TEXT NOT NULL, service TEXT NOT NULL, version TEXT NOT NULL,
            detail TEXT NOT NULL, shown NUMERIC NOT NULL, created_ns BIGINT NOT NULL, changed_ns BIGINT NOT NULL,
            PRIMARY KEY (name, labels)
        ) {clustered};
        CREATE INDEX series_versions ON series (service, version);
        CREATE TABLE ledger_name (name TEXT NOT NULL)
        """,
    ),
)

OTHER = "other"
MAX_SERVICES = 100
MAX_VERSIONS = 20
"""Versions per service. A new one replaces the one that has been quiet longest."""
MAX_DETAILS_OF_SERVICE = 100
MAX_DETAILS = 500
"""A detail is one combination of a counter's open labels, such as an agent and a model."""
PARTLY_FOLDED_ROOM = 1.25
"""Room beyond those limits for the likes of agent="other", model="gpt-5", so that a flood of agents hides no model."""
IDLE = 7 * DAY
"""When there is no room, series that have not changed for this long are retired."""

Labels = tuple[str, ...]


def lock(tx: Tx) -> None:
    tx.lock(Lock.SCHEMA, ["series"])


def gather(tx: Tx, measure: ExportedCounter, keys: Sequence[str]) -> None:
    """Move the writers' changes to these keys of one counter into its series."""
    labels = {key: measure.labels_of(key) for key in keys}
    lock(tx)
    changes = counters.take(tx, measure.counter, keys)
    found = tx.rows_in("SELECT labels FROM series WHERE name = ? AND labels IN ({})", keys, (measure.counter,))
    known = {labels[key] for (key,) in found}
    additions = [change for change in changes if change.amount > 0]
    _add(tx, measure, [change for change in additions if change.labels in known])
    for change in changes:
        if change.amount < 0:
            _take_back(tx, measure, change)
    if strangers := [change for change in additions if change.labels not in known]:
        services = {measure.value(change.labels, "service") for change in strangers}
        _retire_idle(tx, measure, services)
        room = _Room(tx, measure)
        _add(tx, measure, [change._replace(labels=room.place(change.labels)) for change in strangers])
        for service in sorted(services):
            _retire_versions(tx, service)


def _fold(measure: ExportedCounter, labels: Labels, names: Collection[str]) -> Labels:
    return tuple(OTHER if name in names else value for name, value in zip(measure.labels, labels, strict=True))


def _ladder(measure: ExportedCounter, labels: Labels) -> Iterator[Labels]:
    """The series that may take a change, from its exact labels to those with the most `other`."""
    yield labels
    for folded in range(1, len(measure.open) + 1):
        yield _fold(measure, labels, measure.open[:folded])
    yield _fold(measure, labels, (*measure.open, "version"))
    yield _fold(measure, labels, (*measure.open, "version", "service"))


def _detail(measure: ExportedCounter, labels: Labels) -> str:
    values = [measure.value(labels, name) for name in measure.open]
    return "" if all(value == OTHER for value in values) else counters.key(tuple(values))


def _add(tx: Tx, measure: ExportedCounter, changes: Sequence[counters.Change]) -> None:
    amounts: dict[Series, int] = defaultdict(int)
    since: dict[Labels, int] = {}
    for labels, amount, since_ns in changes:
        amounts[measure.counter, labels] += amount
        since.setdefault(labels, since_ns)
    counters.add(tx, amounts)
    tx.many(
        "INSERT INTO series VALUES (?, ?, ?, ?, ?, 0, ?, ?) "
        "ON CONFLICT (name, labels) DO UPDATE SET changed_ns = excluded.changed_ns",
        [
            (
                measure.counter,
                counters.key(labels),
                measure.value(labels, "service"),
                measure.value(labels, "version"),
                _detail(measure, labels),
                since_ns,
                since_ns,
            )
            for labels, since_ns in since.items()
        ],
    )


def _take_back(tx: Tx, measure: ExportedCounter, change: counters.Change) -> None:
    """Subtract from wherever the amount was added: its own series, else a folded one, else the retired total."""
    owed = -change.amount
    for labels in _ladder(measure, change.labels):
        if taken := min(owed, counters.gathered(tx, (measure.counter, labels))):
            counters.add(tx, {(measure.counter, labels): -taken})
            if not (owed := owed - taken):
                return
    counters.add(tx, {(measure.counter, ()): -owed})


class _Room:
    """Which services and details one counter has, and whether another fits."""

    def __init__(self, tx: Tx, measure: ExportedCounter) -> None:
        self._measure = measure
        self._services = {service for (service,) in tx.rows("SELECT DISTINCT service FROM series")}
        self._details: dict[str, set[str]] = defaultdict(set)
        for service, detail in tx.rows(
            "SELECT DISTINCT service, detail FROM series WHERE name = ? AND detail <> ''", (measure.counter,)
        ):
            self._details[service].add(detail)
        self._detail_count = sum(map(len, self._details.values()))

    def place(self, labels: Labels) -> Labels:
        ladder = _ladder(self._measure, labels)
        service = self._measure.value(labels, "service")
        if service not in self._services and len(self._services) >= MAX_SERVICES:
            return list(ladder)[-1]
        self._services.add(service)
        return next(rung for rung in ladder if self._admit(service, rung, 1 if rung == labels else PARTLY_FOLDED_ROOM))

    def _admit(self, service: str, labels: Labels, room: float) -> bool:
        detail, details = _detail(self._measure, labels), self._details[service]
        if not detail or detail in details:
            return True
        if len(details) >= MAX_DETAILS_OF_SERVICE * room or self._detail_count >= MAX_DETAILS * room:
            return False
        details.add(detail)
        self._detail_count += 1
        return True


def _retire_versions(tx: Tx, service: str) -> None:
    versions = tx.rows(
        "SELECT version FROM series WHERE service = ? AND version NOT IN ('', ?) GROUP BY version "
        "ORDER BY MAX(changed_ns) DESC, MIN(created_ns) DESC, version DESC",
        (service, OTHER),
    )
    for (version,) in versions[MAX_VERSIONS:]:
        _retire(tx, "service = ? AND version = ?", (service, version), ("version",))


def _retire_idle(tx: Tx, measure: ExportedCounter, wanting: set[str]) -> None:
    """Make room for these services where there is none. Until then a quiet series does no harm, and stays."""
    before = tx.now - IDLE
    if not tx.row("SELECT 1 FROM series WHERE changed_ns < ? LIMIT 1", (before,)):
        return
    services: dict[str, int] = dict(tx.rows("SELECT service, MAX(changed_ns) FROM series GROUP BY service"))
    if len(services) >= MAX_SERVICES and not wanting <= services.keys():
        for service, changed_ns in services.items():
            if changed_ns < before and service != OTHER:
                _retire(tx, "service = ?", (service,), ("version", "service"))
    details = tx.rows(
        "SELECT service, COUNT(DISTINCT detail) FROM series WHERE name = ? AND detail <> '' GROUP BY service",
        (measure.counter,),
    )
    crowded = sum(count for _, count in details) >= MAX_DETAILS
    for service, count in details:
        if crowded or (service in wanting and count >= MAX_DETAILS_OF_SERVICE):
            idle = "name = ? AND service = ? AND detail <> '' AND changed_ns < ?"
            _retire(tx, idle, (measure.counter, service, before), ())


def _retire(tx: Tx, where: str, params: Sequence[object], also_fold: Labels) -> None:
    rows = tx.rows(f"DELETE FROM series WHERE {where} RETURNING name, labels, shown, changed_ns", params)
    for name, key, shown, changed_ns in rows:
        try:
            measure = BY_COUNTER[name]
            labels = measure.labels_of(key)
            total = counters.remove(tx, (name, labels))
            seen = min(total, int(shown))
        except BAD_ROW:
            # No scrape shows it, and it must not keep a new series out.
            continue
        if seen:
            counters.add(tx, {(name, ()): seen})
        if total > seen:
            folded = _fold(measure, labels, (*measure.open, *also_fold))
            _add(tx, measure, [counters.Change(folded, total - seen, changed_ns)])
