"""A real sidecar in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

from killcord._client.client import TICKET_VARIABLE
from killcord.errors import SidecarUnavailable, needs_whole_product

_START_SECONDS = 60


class SidecarProcess:
    """`killcord serve` on free loopback ports. Started again, it has the same ports and the same data folder."""

    def __init__(
        self,
        data: Path,
        *,
        policy: Path | None = None,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        port: int = 0,
        detached: bool = False,
    ) -> None:
        """A `detached` sidecar is out of reach of a terminal's Ctrl-C, and of signals to the caller's process group."""
        if not find_spec("killcord.sidecar"):
            raise needs_whole_product("Starting a sidecar")
        self.data = Path(data)
        self.policy = policy
        self.args = list(args)
        self.env = dict(env or {})
        self.url = f"http://127.0.0.1:{port}"
        self.grpc = "127.0.0.1:0"
        self.process: subprocess.Popen[bytes] | None = None
        self._detached = detached
        self._log = TemporaryFile("a+b")  # noqa: SIM115

    def start(self) -> Self:
        """Returns when the sidecar answers."""
        command = [sys.executable, "-m", "killcord.sidecar", "serve", "--data", str(self.data)]
        command += ["--port", self.url.rpartition(":")[2], "--grpc-port", self.grpc.rpartition(":")[2]]
        command += ["--policy", str(self.policy)] if self.policy else []
        env = {name: value for name, value in os.environ.items() if name != TICKET_VARIABLE} | self.env
        self.process = subprocess.Popen(
            [*command, *self.args],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=self._detached,
        )
        try:
            self._wait_until_ready(self.process)
        except BaseException:
            self.kill()
            raise
        return self

    def _wait_until_ready(self, process: subprocess.Popen[bytes]) -> None:
        announcement = self.data / "sidecar.json"
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            try:
                address = json.loads(announcement.read_text())
            except FileNotFoundError:
                address = {}
            if address.get("pid") == process.pid:
                self.url, self.grpc = address["url"], address["grpc"]
                return
            time.sleep(0.02)
        raise SidecarUnavailable(f"The sidecar did not start. It said:\n{self.log}")

    def stop(self) -> None:
        """Shut down in good order, so that all history is in Parquet."""
        self._end(signal.SIGTERM)

    def kill(self) -> None:
        """SIGKILL."""
        self._end(signal.SIGKILL)

    def restart(self) -> None:
        """SIGKILL, then start."""
        self.kill()
        self.start()

    def _end(self, how: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(how)
            try:
                self.process.wait(30)
            finally:
                self.process.kill()
                self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        """All that it has printed."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    @property
    def operator_token(self) -> str:
        given = (os.environ | self.env).get("KILLCORD_OPERATOR_TOKEN")
        return given or (self.data / "operator.token").read_text().strip()
