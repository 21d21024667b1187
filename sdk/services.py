"""One run across services, by W3C baggage."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from killcord._patches import install
from killcord._runs import context
from killcord._runs.context import headers
from killcord.errors import Halt

__all__ = ["headers", "install", "join"]


@contextmanager
def join(request_headers: Mapping[str, str]) -> Iterator[None]:
    """Serve a request as part of the run that its W3C `baggage` header names. With no such run, do nothing."""
    install()
    spans = context.extract(request_headers)
    if not (scope := context.from_baggage(spans)):
        yield
        return
    scope.halts = True
    try:
        with context.entered(scope, spans):
            yield
    except Halt as halt:
        raise halt.error from None
    if error := scope.error():
        raise error
