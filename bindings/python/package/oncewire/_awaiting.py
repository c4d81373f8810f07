"""Runs the native waits within asyncio."""

import asyncio
import itertools
import weakref
from collections.abc import Awaitable

from oncewire._errors import ClosedError
from oncewire._native import Operation, Wakeups

# How often a wait looks for what wakes nobody, such as a halt.
_RECHECK_SECONDS = 0.25


class _Sleepers:
    """The operations that wait in one event loop, which share one descriptor."""

    def __init__(self) -> None:
        self.wakeups = Wakeups()
        self.tokens = itertools.count()
        self._futures: dict[int, asyncio.Future[None]] = {}

    def wake_all_due(self) -> None:
        for token in self.wakeups.take():
            self._wake(token)

    def _wake(self, token: int) -> None:
        future = self._futures.get(token)
        if future is not None and not future.done():
            future.set_result(None)

    async def sleep(self, loop: asyncio.AbstractEventLoop, token: int) -> None:
        self._futures[token] = loop.create_future()
        timer = loop.call_later(_RECHECK_SECONDS, self._wake, token)
        try:
            await self._futures[token]
        finally:
            timer.cancel()
            del self._futures[token]


_sleepers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers] = (
    weakref.WeakKeyDictionary()
)


def _sleepers_of(loop: asyncio.AbstractEventLoop) -> _Sleepers:
    sleepers = _sleepers.get(loop)
    if sleepers is None:
        sleepers = _sleepers[loop] = _Sleepers()
        loop.add_reader(sleepers.wakeups.fileno(), sleepers.wake_all_due)
    return sleepers


async def complete(operation: Operation) -> object:
    """Polls only within its own task, so a cancellation never falls between a result and its return."""
    loop = asyncio.get_running_loop()
    sleepers = _sleepers_of(loop)
    token = next(sleepers.tokens)
    try:
        while (done := operation.poll(sleepers.wakeups, token)) is None:
            await sleepers.sleep(loop, token)
        return done[0]
    finally:
        operation.close()


async def until_closed(next_item: Awaitable[object]) -> object:
    """One step of `async for`."""
    try:
        return await next_item
    except ClosedError:
        raise StopAsyncIteration from None
