"""Small things that many tests need."""

import os
import shutil
import time

import pytest

from killcord.storage.database import SECOND


class FakeClock:
    def __init__(self, now=1_798_761_600 * SECOND):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += round(seconds * SECOND)


def missing(what):
    """Skip the test, or under CI fail it."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def program(name, path=None):
    """The path of an outside program. Without it the test skips, or under CI fails."""
    found = shutil.which(name) or (path and shutil.which(name, path=path))
    if not found:
        missing(f"the program {name}")
    return found


def eventually(check, timeout=30):
    """The first true value of `check`, asked again and again."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.05)
    return value
