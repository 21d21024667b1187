"""The data folder: private to its owner, marked with a format version, and used by one sidecar at a time."""

import fcntl
import json
import os
import re
import secrets
from pathlib import Path

from killcord.storage.migrations import NewerFormat

FORMAT = 4
LEDGER = "ledger.db"
SPOOL = "spool"
STREAM = "history.stream"
"""Names the ledger's rows in history, so that a ledger which takes the place of a lost one can find them."""
RESTORING = "restoring"
"""Present from the beginning of a restore to its end."""
RESTORED = "restored"
"""Present from then until the ledger has caught up with history."""
_DROP_CONTENT = "drop-content"


class FolderError(Exception):
    pass


def parse_format(marker: bytes, where: object) -> int:
    """The version that a FORMAT file gives. Raises `NewerFormat` if a later release wrote it."""
    found = marker.decode(errors="replace").strip()
    if found not in map(str, range(1, FORMAT + 1)):
        raise NewerFormat(f"{where} is in data format {found}, and this killcord reads {FORMAT}. Upgrade killcord.")
    return int(found)


def check_format(path: Path) -> int:
    """The folder's version, or 0 if it is not marked with one."""
    marker = path / "FORMAT"
    return parse_format(marker.read_bytes(), path) if marker.exists() else 0


def read_address(path: Path) -> str | None:
    """The URL of the sidecar that has, or last had, this folder."""
    try:
        return str(json.loads((path / "sidecar.json").read_text())["url"])
    except FileNotFoundError:
        return None


def read_operator_token(path: Path) -> str | None:
    try:
        return (path / "operator.token").read_text().strip()
    except FileNotFoundError:
        return None


def read_stream(path: Path) -> str | None:
    try:
        found = (path / STREAM).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    return found if re.fullmatch("[0-9a-f]+", found) else None


def drops_content(path: Path) -> bool:
    return (path / _DROP_CONTENT).exists()


class DataFolder:
    """A sidecar's claim on its folder, which ends with `close` or with the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = path / LEDGER
        self.spool = path / SPOOL
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise FolderError(f"Cannot use {path} as the data folder: {error.strerror}.") from error
        try:
            self._claim()
        except BaseException:
            os.close(self._lock)
            raise

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderError(f"Another sidecar is using {self.path}. Stop it, or choose another --data.") from None
        version = check_format(self.path)
        try:
            # A mounted volume may belong to another user, who alone can change its mode.
            if self.path.stat().st_uid == os.geteuid():
                self.path.chmod(0o700)
            if version != FORMAT:
                self.write("FORMAT", f"{FORMAT}\n")
            (self.path / "sidecar.json").unlink(missing_ok=True)
        except OSError as error:
            raise FolderError(f"Cannot write to the data folder {self.path}: {error.strerror}.") from error

    def operator_token(self) -> str:
        if not (token := read_operator_token(self.path)):
            token = secrets.token_urlsafe(32)
            self.write("operator.token", token + "\n")
        return token

    def drops_content(self, setting: bool | None) -> bool:
        """The folder remembers this, so that a start or an import without the option stores no prompt."""
        if setting:
            self.write(_DROP_CONTENT, "")
        elif setting is not None:
            (self.path / _DROP_CONTENT).unlink(missing_ok=True)
        return drops_content(self.path)

    def announce(self, url: str, grpc: str) -> None:
        """Tell commands, and whoever started this process, where it listens."""
        self.write("sidecar.json", json.dumps({"url": url, "grpc": grpc, "pid": os.getpid()}))

    def write(self, name: str, content: str) -> None:
        draft = self.path / f".{name}.draft"
        draft.touch(mode=0o600)
        draft.write_text(content)
        draft.replace(self.path / name)

    def close(self) -> None:
        os.close(self._lock)


def is_served(data: Path) -> bool:
    """Whether a sidecar is using the folder. This checks its lock, since `sidecar.json` can outlive the process."""
    if not read_address(data):
        return False
    folder = os.open(data, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(folder)
    return False
