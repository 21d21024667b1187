"""A sidecar for as long as any `killcord run` on one data folder needs it."""

import fcntl
import json
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from killcord._client import client
from killcord._client.client import Ask
from killcord._client.process import SidecarProcess
from killcord.errors import KillcordError, SidecarRefused
from killcord.protocol.budget_api import Changes
from killcord.sidecar.settings import DEFAULT_DATA
from killcord.sidecar.terminal import CommandError
from killcord.storage.folder import is_served, read_address

_STOP_SECONDS = 30


@contextmanager
def sidecar_for(data: Path, url: str | None, policy: Path | None) -> Iterator[str]:
    """The address to use. A sidecar that was named is never replaced by a new one, which would lack its policy."""
    if not url and data == DEFAULT_DATA and not is_served(data) and _answers(client.DEFAULT_URL):
        url = client.DEFAULT_URL
    if url:
        _refuse_policy(policy, url)
        yield url
        return
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        users = (data / "on-demand.users").open("a")
    except OSError as error:
        raise CommandError(f"Cannot use {data} as the data folder: {error.strerror}.") from error
    started_on_demand = data / "on-demand.pid"
    with users:
        with _exclusively(data):
            fcntl.flock(users, fcntl.LOCK_SH)
            if not is_served(data):
                SidecarProcess(data, policy=policy, args=["--on-demand"], detached=True).start()
                started_on_demand.write_text(str(_announced_pid(data)))
            else:
                _refuse_policy(policy, str(read_address(data)))
        try:
            yield str(read_address(data))
        finally:
            with _exclusively(data), suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if is_served(data) and started_on_demand.read_text() == str(pid := _announced_pid(data)):
                    _stop(pid, data)
                started_on_demand.unlink()
                users.close()


def _refuse_policy(policy: Path | None, url: str) -> None:
    if policy:
        raise CommandError(f"The sidecar at {url} has its own policy. Leave --policy out, or choose another --data.")


def _answers(url: str) -> bool:
    try:
        client.current(url).send(Ask("/v1/kills", None, Changes, patience=0, timeout=2))
    except KillcordError as error:
        return isinstance(error, SidecarRefused)
    return True


@contextmanager
def _exclusively(data: Path) -> Iterator[None]:
    with (data / "on-demand.turn").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _announced_pid(data: Path) -> int:
    return int(json.loads((data / "sidecar.json").read_text())["pid"])


def _stop(pid: int, data: Path) -> None:
    os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + _STOP_SECONDS
    while is_served(data) and time.monotonic() < deadline:
        time.sleep(0.02)
