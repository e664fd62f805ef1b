"""A listener's queue of events or messages."""

import asyncio
from collections import deque
from typing import Generic, Self, TypeVar

from ._errors import SubscriptionOverflowError

T = TypeVar("T")

DEFAULT_LIMIT = 10_000


class Subscription(Generic[T]):
    """An async iterator. It ends when it is closed, once its backlog has been read."""

    def __init__(self, limit: int = DEFAULT_LIMIT) -> None:
        self._limit = limit
        self._items: deque[T] = deque()
        self._waiters: list[asyncio.Future[None]] = []
        self._asleep = 0  # Readers that had caught up, and have not run since.
        self._closed = self._overflowed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._overflowed:
                raise SubscriptionOverflowError(
                    f"This listener fell {self._limit:,} behind, and has missed what came next."
                )
            if self._closed:
                raise StopAsyncIteration
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            self._asleep += 1
            try:
                await waiter
            finally:
                self._asleep -= 1
                if waiter in self._waiters:
                    self._waiters.remove(waiter)
        return self._items.popleft()

    def _put(self, item: T) -> None:
        # One read can bring thousands. A reader has not fallen behind until it has had a turn.
        self._overflowed |= len(self._items) >= self._limit and not self._asleep
        if not self._overflowed:
            self._items.append(item)
            self._wake()

    def _close(self) -> None:
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        while self._waiters:
            waiter = self._waiters.pop()
            if waiter.get_loop() is asyncio._get_running_loop():
                _resolve(waiter)
            else:  # Under testing.local(), any thread may deliver.
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
