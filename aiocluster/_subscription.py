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
        self._changed = asyncio.Event()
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
            self._changed.clear()
            await self._changed.wait()
        return self._items.popleft()

    def _put(self, item: T) -> None:
        self._overflowed |= len(self._items) >= self._limit
        if not self._overflowed:
            self._items.append(item)
            self._changed.set()

    def _close(self) -> None:
        self._closed = True
        self._changed.set()
