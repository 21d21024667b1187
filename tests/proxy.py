"""`killcord proxy` in a process of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile

COMMAND = [sys.executable, "-m", "killcord.sidecar", "proxy"]


@dataclass
class Proxy:
    url: str
    process: subprocess.Popen
    log: object

    @property
    def said(self):
        self.log.seek(0)
        return self.log.read().decode()


@contextmanager
def proxy_for(sidecar_url, *arguments, **env):
    with TemporaryFile("a+b") as log:
        command = [*COMMAND, "--port", "0", "--url", sidecar_url, *arguments]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | env)
        proxy = Proxy("", process, log)
        try:
            assert process.stdout.readline(), proxy.said
            proxy.url = process.stdout.readline().split()[0].removesuffix("/openai")
            yield proxy
        finally:
            process.kill()
            process.communicate()
