"""Keeps SQLite from applying a ledger's write-ahead log to an older file that was copied over the ledger.

SQLite cannot tell that the two do not belong together, and would mix their pages. So the file carries a time, and a
note beside it says which time it has at least, and which log went with it then.
"""

import logging
import time
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

NOTE = "-checkpoint"
"""After the ledger's name."""
_EPOCH = 1_767_225_600
"""2026, so that the seconds fit in SQLite's `user_version`."""
_USER_VERSION_AT, _SALT_AT = 60, 16
_RESTARTS = 1000
"""A log's salt is random at first, and rises by one each time that the log starts over."""


def stamp(after: int) -> int:
    return max(int(time.time()) - _EPOCH, after + 1) % 2**31


def note_checkpoint(ledger: Path, stamped: int) -> None:
    """The file itself now has this stamp. On a full disk the earlier note stands, which is still true."""
    draft = ledger.with_name(f".{ledger.name}{NOTE}.draft")
    with suppress(OSError):
        draft.write_text(f"{stamped} {_number(Path(f'{ledger}-wal'), _SALT_AT)}\n")
        draft.replace(f"{ledger}{NOTE}")


def set_aside_if_foreign(ledger: Path) -> None:
    """Call this before the ledger is opened: to close any descriptor of the file would drop SQLite's locks on it."""
    wal, note = Path(f"{ledger}-wal"), Path(f"{ledger}{NOTE}")
    try:
        stamped, salt = map(int, note.read_text().split())
        foreign = (_number(wal, _SALT_AT) - salt) % 2**32 < _RESTARTS and _number(ledger, _USER_VERSION_AT) < stamped
    except (OSError, ValueError):
        return
    if foreign:
        wal.replace(f"{wal}.replaced")
        log.warning("%s is older than its log, which is now %s.replaced and is not used.", ledger, wal.name)


def _number(path: Path, at: int) -> int:
    with path.open("rb") as file:
        file.seek(at)
        return int.from_bytes(file.read(4))
