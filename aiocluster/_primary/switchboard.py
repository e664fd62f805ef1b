"""The primary's side of the bus: the hub, its back end, and each worker's link to it."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .._bus.codec import BROADCAST, ELSEWHERE, EVERY_WORKER, PRIMARY
from .._bus.credit import OVERHEAD
from .._bus.end import End
from .._bus.hub import Hub
from .._bus.hub.memory import MemoryBackend
from .._bus.link import SocketLink
from .._errors import BusFullError
from .._settings import Settings

if TYPE_CHECKING:
    from .._bus.hub.redis import RedisBackend

MAX_INCOMING_BYTES = 64 * 1024 * 1024  # Of other clusters' broadcasts.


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
        self._incoming: deque[tuple[str, object, int]] = deque()
        self._incoming_bytes = 0
        self._relaying: asyncio.Task[None] | None = None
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
        link = SocketLink(sock, partial(self.hub.receive, worker), in_hub=True)
        self.hub.attach(worker, link)
        self.hub.set_state(worker, "starting")
        link.flush()  # So that it knows the other workers before any of the app's code runs.

    async def connected(self) -> Exception | None:
        """Why Redis could not be reached at the start, if it could not."""
        return await asyncio.shield(self._redis.connected) if self._redis else None

    async def close(self) -> None:
        self._end.lose_hub()
        self._end.disconnect()
        self._memory.close()
        if self._redis is not None:
            await self._redis.close()
        if self._relaying is not None:
            self._relaying.cancel()

    async def _relay(self, type: str, data: object, size: int) -> None:
        """Redis drops a subscriber that stops reading, so one slow worker must not make us."""
        self._incoming.append((type, data, size + OVERHEAD))
        self._incoming_bytes += size + OVERHEAD
        if self._relaying is None or self._relaying.done():
            self._relaying = asyncio.create_task(self._pass_on())
        while self._incoming_bytes > MAX_INCOMING_BYTES:
            self.hub.hurry(ELSEWHERE)
            await asyncio.sleep(0.01)

    async def _pass_on(self) -> None:
        while self._incoming:
            type, data, size = self._incoming.popleft()
            try:
                await self._elsewhere.post(BROADCAST, EVERY_WORKER, 0, type, data)
            except (BusFullError, TypeError, ValueError):
                self._missed()
            self._incoming_bytes -= size

    def _missed(self) -> None:
        for worker in list(self._end.members):
            self._on_missed(worker)
