"""A generator that is returned from inside a block runs after the block is left. The block stays open for it."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from inspect import isasyncgen, isgenerator
from typing import Any

from opentelemetry import context as otel

from killcord._client.mode import ASYNC, SYNC, Mode, run_sync
from killcord._runs import context, entries
from killcord._runs.scope import Scope
from killcord.errors import Halt

_BODY_ARGUMENTS = ("content", "response")


def respond(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the method that gives a web framework's response its body."""
    if args:
        args = (_follow_body(args[0]), *args[1:])
    return original(*args, **kwargs | {name: _follow_body(kwargs[name]) for name in _BODY_ARGUMENTS if name in kwargs})


def _follow_body(body: Any) -> Any:
    """Any lazy iterable may hide a generator, as `map` does. A server sends a file in a way of its own."""
    if isgenerator(body) or isasyncgen(body) or not entries.innermost():
        return follow(body)
    if isinstance(body, Sized) or any(hasattr(body, name) for name in ("read", "file", "filelike")):
        return body

    def items() -> Iterator[Any]:
        try:
            yield from body
        finally:
            getattr(body, "close", tuple)()

    async def async_items() -> AsyncGenerator[Any, None]:
        async for item in body:
            yield item

    return follow(async_items() if isinstance(body, AsyncIterable) else items() if isinstance(body, Iterable) else body)


def follow(body: Any) -> Any:
    """A generator whose code runs in the current block. Anything else is returned as it is."""
    if not ((isgenerator(body) or isasyncgen(body)) and (scope := entries.innermost())):
        return body
    unread = _Unread(scope)
    followed = _items(body, unread) if isgenerator(body) else _async_items(body, unread)
    # One that is dropped before its first item runs none of its code.
    weakref.finalize(followed, unread.drop)
    return followed


class _Unread:
    def __init__(self, scope: Scope) -> None:
        self.scope, self._spans = scope, otel.get_current()
        for block in scope.outwards():
            block.unread.add(self)

    @contextmanager
    def inside(self) -> Iterator[None]:
        try:
            with context.entered(self.scope, self._spans):
                yield
        except Halt as halt:
            raise halt.error from None

    async def end(self, mode: Mode | None, error: BaseException | None) -> None:
        """End the blocks that were waiting for just this. A reader that goes away is no failure of theirs."""
        if not isinstance(error, Exception | None):
            mode, error = None, None
        for block in self.scope.outwards():
            block.unread.discard(self)
            if not block.unread and (close := vars(block).pop("when_read", None)):
                await close(mode, error)

    def drop(self) -> None:
        run_sync(self.end(None, None))


def _items(body: Any, unread: _Unread) -> Generator[Any, Any, Any]:
    try:
        sent = None
        while True:
            with unread.inside():
                try:
                    item = body.send(sent)
                except StopIteration as stop:
                    result = stop.value
                    break
            sent = yield item
    except BaseException as error:
        with unread.inside():
            body.close()
        run_sync(unread.end(SYNC, error))
        raise
    run_sync(unread.end(SYNC, None))
    if killed := unread.scope.error():
        raise killed
    return result


async def _async_items(body: Any, unread: _Unread) -> AsyncGenerator[Any, Any]:
    try:
        sent = None
        while True:
            with unread.inside():
                try:
                    item = await body.asend(sent)
                except StopAsyncIteration:
                    break
            sent = yield item
    except BaseException as error:
        try:
            with unread.inside():
                await body.aclose()
        finally:
            await unread.end(ASYNC, error)
        raise
    await unread.end(ASYNC, None)
    if killed := unread.scope.error():
        raise killed
