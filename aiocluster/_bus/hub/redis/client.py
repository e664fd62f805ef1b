"""Our connection to Redis. Commands go in order, and all that are waiting go together."""

import asyncio
from typing import Any
from urllib.parse import urlsplit

from redis import RedisError, ResponseError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ...._errors import StateUnavailableError

TIMEOUT = 5.0
MAX_BATCH = 1000
_SLOW_BYTES = 16 * 1024  # Many such answers can take a while, so each restarts the timeout.


class Client:
    def __init__(self, url: str) -> None:
        # No retries: an incr whose answer was lost must not count twice.
        self.redis = Redis.from_url(
            url, retry=Retry(NoBackoff(), 0), socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT
        )
        # Of our own. The pool, a pipeline and a timeout for each step take as long as Redis does.
        self._connection = self.redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        self._connection.socket_timeout = None
        parts = urlsplit(url)
        self._where = parts.netloc.rpartition("@")[2] or parts.path  # Without any password.
        self._queue: list[tuple[tuple[Any, ...], asyncio.Future[Any]]] = []
        self._writer: asyncio.Task[None] | None = None

    def execute(self, *command: Any) -> asyncio.Future[Any]:
        """It fails with ResponseError if Redis refuses, and StateUnavailableError if it is away."""
        future = asyncio.get_running_loop().create_future()
        self._queue.append((command, future))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())
        return future

    def unavailable(self, cause: object) -> StateUnavailableError:
        return StateUnavailableError(f"Redis at {self._where} is not available: {cause}")

    async def close(self) -> None:
        if self._writer is not None:
            await self._writer
        await self._connection.disconnect(nowait=True)
        await self.redis.aclose()

    async def _write(self) -> None:
        while self._queue:
            batch, self._queue = self._queue[:MAX_BATCH], self._queue[MAX_BATCH:]
            try:
                results = await self._exchange([command for command, _ in batch])
            except (RedisError, OSError) as error:
                await self._connection.disconnect(nowait=True)
                batch, self._queue = batch + self._queue, []  # They would only wait as long again.
                results = [error if error.args else TimeoutError("it does not answer")] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, ResponseError):
                    future.set_exception(result)
                elif isinstance(result, Exception):
                    future.set_exception(self.unavailable(result))
                else:
                    future.set_result(result)

    async def _exchange(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        connection, results = self._connection, []
        async with asyncio.timeout(TIMEOUT) as deadline:
            await self.redis.connection_pool.ensure_connection(connection)
            await connection.send_packed_command(connection.pack_commands(commands))
            for _ in commands:
                try:
                    results.append(result := await connection.read_response())
                except ResponseError as error:
                    results.append(result := error)
                if type(result) is bytes and len(result) > _SLOW_BYTES:
                    deadline.reschedule(asyncio.get_running_loop().time() + TIMEOUT)
        return results
