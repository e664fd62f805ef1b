"""The primary's side of the bus: the hub, its back end, and each worker's link to it."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .._bus.codec import BROADCAST, ELSEWHERE, EVERY_WORKER, PRIMARY
from .._bus.end import End
from .._bus.hub import Hub
from .._bus.hub.memory import MemoryBackend
from .._bus.link import Link
from .._settings import Settings

if TYPE_CHECKING:
    from .._bus.hub.redis import RedisBackend


class Switchboard:
    def __init__(
        self,
        settings: Settings,
        end: End,
        load: Callable[[int], int],
        on_missed: Callable[[int], None],
    ) -> None:
        self._end = end
        self._on_missed = on_missed
        self._elsewhere = End("")  # Other clusters' broadcasts come in as from one more process.
        self._memory = MemoryBackend(settings.state_limit)
        self._redis: RedisBackend | None = None
        if settings.redis and settings.name:
            from .._bus.hub import redis

            self._redis = redis.RedisBackend(
                settings.redis, settings.name, self._relay, self._missed
            )
        backend = self._redis or self._memory
        self.hub = Hub(
            backend, load=load, on_missed=on_missed, on_dropped=end.inbox.count_undelivered
        )
        self.hub.connect(PRIMARY, end, asyncio.get_running_loop())
        if self._redis is not None:
            end.shares_broadcasts = True
            self.hub.connect(ELSEWHERE, self._elsewhere, asyncio.get_running_loop())

    def attach(self, worker: int, sock: socket.socket) -> None:
        self.hub.attach(worker, Link(sock, partial(self.hub.receive, worker)))
        self.hub.set_state(worker, "starting")

    async def connected(self) -> Exception | None:
        """Why Redis could not be reached at the start, if it could not."""
        return await asyncio.shield(self._redis.connected) if self._redis else None

    async def close(self) -> None:
        self._end.lose_hub()
        self._end.disconnect()
        self._memory.close()
        if self._redis is not None:
            await self._redis.close()

    async def _relay(self, type: str, data: object) -> None:
        await self._elsewhere.post(BROADCAST, EVERY_WORKER, 0, type, data)

    def _missed(self) -> None:
        for worker in list(self._end.members):
            self._on_missed(worker)
