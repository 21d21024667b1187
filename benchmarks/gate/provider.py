"""The test kit's mock provider, in a process of its own so that it takes no time from the program that is measured."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from killcord.testing import MockProvider, Reply, Request

Script = Reply | Callable[[Request], Reply]


def _serve(script: Script, parent: Connection) -> None:
    with MockProvider(script) as provider:
        parent.send(provider.url)
        parent.recv()


@contextmanager
def mock_provider(script: Script) -> Iterator[str]:
    """Gives its URL. The script must pickle."""
    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("spawn").Process(target=_serve, args=[script, theirs], daemon=True)).start()
    try:
        yield ours.recv()
    finally:
        process.kill()
