"""What is left of finished runs and traces once they leave the live tables, so that a late span still finds them.

Entries are compressed together in blocks, and found through an index of hashed names. The oldest blocks go when the
archive is full. Fingerprints are smaller still: each only says that something was seen in a given minute.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from hashlib import blake2b
from typing import TypeVar

import msgspec

from killcord.storage.database import DAY, MINUTE, Tx
from killcord.storage.migrations import Schema

Name = TypeVar("Name", str, bytes)

SCHEMA = Schema(
    "archive",
    (
        """
        CREATE TABLE archive_blocks (id {serial}, created_ns BIGINT, size BIGINT NOT NULL, entries {blob} NOT NULL);
        CREATE INDEX archive_blocks_by_age ON archive_blocks (created_ns, size) WHERE created_ns IS NOT NULL;
        CREATE TABLE archive_index (name BIGINT PRIMARY KEY, block BIGINT NOT NULL) {clustered};
        CREATE TABLE archive_edge (forgotten_ns BIGINT NOT NULL);
        INSERT INTO archive_edge SELECT CASE WHEN EXISTS (SELECT 1 FROM counters) THEN 4000000000000000000 ELSE 0 END;
        CREATE TABLE fingerprints (
            id {serial}, minute BIGINT NOT NULL, source BIGINT NOT NULL, keep_until_ns BIGINT NOT NULL,
            prints {blob} NOT NULL
        );
        CREATE INDEX fingerprints_by_minute ON fingerprints (minute, source);
        CREATE INDEX fingerprints_kept ON fingerprints (keep_until_ns);
        CREATE INDEX fingerprints_of_spans ON fingerprints (keep_until_ns) WHERE source >= 0
        """,
    ),
)
"""A block with no `created_ns` stays for good. A ledger older than its archive may have forgotten any time."""

ROOM_BYTES = 128 * 2**20
KEPT = 30 * DAY
PRINTS_KEPT = DAY
TRACES, GUARDED = -1, -2
"""The sources of fingerprints that stay for their whole time. Those of an instrumentation go as the blocks do."""
_INDEX_BYTES = 28
_PRINT_BYTES = 6
_NAME = blake2b(digest_size=8)
_decode_block = msgspec.msgpack.Decoder(dict[int, bytes]).decode


def _hash(name: str | bytes) -> int:
    (digest := _NAME.copy()).update(name.encode() + b"\0" if isinstance(name, str) else name)
    return int.from_bytes(digest.digest(), signed=True)


def put(tx: Tx, entries: Mapping[Name, bytes], *, for_good: bool = False) -> None:
    """Each entry takes the place of any earlier one of its name."""
    if by_hash := {_hash(name): entry for name, entry in entries.items()}:
        packed = zlib.compress(msgspec.msgpack.encode(by_hash), 1)
        ((block,),) = tx.rows(
            "INSERT INTO archive_blocks (created_ns, size, entries) VALUES (?, ?, ?) RETURNING id",
            (None if for_good else tx.now, len(packed) + _INDEX_BYTES * len(by_hash), packed),
        )
        rows = [(name, block) for name in sorted(by_hash)]
        tx.insert("archive_index", rows, "(name) DO UPDATE SET block = excluded.block")


def get(tx: Tx, names: Iterable[Name]) -> dict[Name, bytes]:
    wanted = {_hash(name): name for name in names}
    blocks: dict[int, list[int]] = defaultdict(list)
    for name, block in tx.rows_in("SELECT name, block FROM archive_index WHERE name IN ({})", wanted):
        blocks[block].append(name)
    found = {}
    for block, packed in tx.rows_in("SELECT id, entries FROM archive_blocks WHERE id IN ({})", blocks):
        entries = _decode_block(zlib.decompress(packed))
        found.update({wanted[name]: entries[name] for name in blocks[block]})
    return found


def forgotten_until(tx: Tx) -> int:
    """Whatever was archived after this time is still there."""
    return int(tx.rows("SELECT forgotten_ns FROM archive_edge")[0][0])


def horizon(tx: Tx) -> int:
    """Blocks made until this time are too old, or have no room."""
    sizes = tx.rows("SELECT COALESCE(SUM(size), 0) FROM archive_blocks WHERE created_ns IS NOT NULL")
    excess, until = sizes[0][0] - ROOM_BYTES, 0
    oldest = "SELECT created_ns, size FROM archive_blocks WHERE created_ns IS NOT NULL ORDER BY created_ns LIMIT 5000"
    for created_ns, size in tx.rows(oldest) if excess > 0 else ():
        if excess > 0:
            excess, until = excess - size, created_ns
    return max(until, tx.now - KEPT)


def drop(tx: Tx, blocks: Collection[int]) -> None:
    for block, created_ns, packed in tx.rows_in(
        "DELETE FROM archive_blocks WHERE id IN ({}) RETURNING id, created_ns, entries", blocks
    ):
        names = sorted(_decode_block(zlib.decompress(packed)))
        tx.rows_in("DELETE FROM archive_index WHERE block = ? AND name IN ({}) RETURNING name", names, (block,))
        tx.execute("UPDATE archive_edge SET forgotten_ns = ? WHERE forgotten_ns < ?", (created_ns, created_ns))
        tx.execute("DELETE FROM fingerprints WHERE source >= 0 AND keep_until_ns <= ?", (created_ns + PRINTS_KEPT,))


def fingerprint(name: bytes) -> bytes:
    return blake2b(name, digest_size=_PRINT_BYTES).digest()


def note(tx: Tx, source: int, seen: Iterable[tuple[int, bytes]]) -> None:
    """Keep these fingerprints, each under the time given with it."""
    by_minute: dict[int, set[bytes]] = defaultdict(set)
    for at, each in seen:
        by_minute[at // MINUTE].add(each)
    tx.many(
        "INSERT INTO fingerprints (minute, source, keep_until_ns, prints) VALUES (?, ?, ?, ?)",
        [(minute, source, tx.now + PRINTS_KEPT, b"".join(prints)) for minute, prints in by_minute.items()],
    )


def noted(tx: Tx, wanted: Iterable[tuple[int, bytes]], sources: str) -> set[tuple[int, bytes]]:
    """Those that were noted in the minute of their time. `sources` is a condition on `source`."""
    by_minute: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
    for at, each in wanted:
        by_minute[at // MINUTE].append((at, each))
    stored: dict[int, list[bytes]] = defaultdict(list)
    sql = f"SELECT minute, prints FROM fingerprints WHERE {sources} AND minute IN ({{}})"
    for minute, prints in tx.rows_in(sql, by_minute):
        stored[minute].append(prints)
    found: set[tuple[int, bytes]] = set()
    for minute, parts in stored.items():
        import numpy as np

        # A busy minute has hundreds of thousands. Their first two bytes rule out nearly all of them at once.
        rows = np.frombuffer(b"".join(parts), "<u2").reshape(-1, _PRINT_BYTES // 2)
        starts = np.zeros(1 << 16, bool)
        starts[[int.from_bytes(each[:2], "little") for _, each in by_minute[minute]]] = True
        near = {row.tobytes() for row in rows[starts[rows[:, 0]]]}
        found.update(pair for pair in by_minute[minute] if pair[1] in near)
    return found
