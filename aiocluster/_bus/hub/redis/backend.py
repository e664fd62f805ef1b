"""The keys are a stored format, described in docs/redis.md. Old ones must stay readable."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable
from typing import Any

from orjson import JSONDecodeError, dumps, loads
from redis import RedisError, ResponseError
from redis.exceptions import OutOfMemoryError

from ...._errors import StateFullError, StateUnavailableError
from ...._log import log
from ...codec import not_json
from ..backend import MAX_COUNT, MIN_COUNT, Caller, holds, not_a_counter, overflow
from .client import TIMEOUT, Client
from .locks import Locks

RECONNECT_AFTER = 0.2
MAX_CALLS = 128  # On their way at once. The hub holds back the rest.

# In each, ARGV[1] is the ttl in milliseconds, or 0.
_WRITE = """
redis.call('SET', KEYS[1], ARGV[2])
if ARGV[1] ~= '0' then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
"""
_SETDEFAULT = (
    f"local old = redis.call('GET', KEYS[1]) if old then return old end {_WRITE} return ARGV[2]"
)
_SWAP = f"if (redis.call('GET', KEYS[1]) or '') ~= ARGV[3] then return 0 end {_WRITE} return 1"
_INCR = """
local new = redis.call('EXISTS', KEYS[1]) == 0
redis.call('INCRBY', KEYS[1], ARGV[2])
if new then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
return redis.call('GET', KEYS[1])  -- As text, since Lua's numbers lose the low bits.
"""
# Numbered, so that a cluster that was away can tell whether it missed any.
_PUBLISH = """
local number = redis.call('INCR', KEYS[1])
redis.call('PUBLISH', ARGV[1], number .. ' ' .. ARGV[2])
return number
"""


class RedisBackend:
    def __init__(
        self,
        url: str,
        name: str,
        broadcast: Callable[[str, object, int], Awaitable[None]],
        on_missed: Callable[[], None],
    ) -> None:
        self._client = Client(url)
        self._prefix = f"{name}:"
        self._broadcast = broadcast
        self._on_missed = on_missed
        # Channels, unlike keys, are shared by all of a server's databases.
        database = self._client.redis.connection_pool.connection_kwargs.get("db", 0)
        self._messages, self._turns = f"{name}:messages:{database}", f"{name}:turns:{database}"
        self._counter = f"{name}:broadcasts"
        self._locks = Locks(self._client, self._prefix, self._turns)
        self._me = os.urandom(8).hex()
        self._away = False
        self._last_heard: int | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self.connected: asyncio.Future[Exception | None] = asyncio.Future()  # The first attempt.
        self._listener = asyncio.create_task(self._keep_listening())

    @property
    def busy(self) -> bool:
        return len(self._calls) >= MAX_CALLS

    def call(self, caller: Caller, name: str, arguments: list[Any]) -> None:
        self._calls.add(task := asyncio.create_task(self._call(caller, name, arguments)))
        task.add_done_callback(self._calls.discard)

    def lock(self, caller: Caller, key: str) -> None:
        self._locks.lock(caller, key)

    def unlock(self, caller: Caller, key: str) -> None:
        self._locks.unlock(caller)

    async def close(self) -> None:
        self._listener.cancel()
        self._locks.unlock_all()
        await asyncio.wait([self._listener, *self._calls, *self._locks.tasks])
        await self._client.close()

    async def _call(self, caller: Caller, name: str, arguments: list[Any]) -> None:
        try:
            caller.answer(await getattr(self, name)(*arguments))
        except OutOfMemoryError as error:
            caller.refuse(StateFullError(f"Redis is full: {error}"))
        except ResponseError as error:
            caller.refuse(self._client.unavailable(error))
        except (JSONDecodeError, UnicodeDecodeError):
            caller.refuse(not_json(arguments[0]))
        except (TypeError, OverflowError, StateUnavailableError) as error:
            caller.refuse(error)

    # The calls

    async def get(self, key: str, _: None) -> str | None:
        text = await self._client.execute("GET", self._key(key))
        return None if text is None else str(text, "utf-8")

    async def set(self, key: str, ttl: float | None, value: object) -> None:
        expiry = ("PX", _milliseconds(ttl)) if ttl else ()
        await self._client.execute("SET", self._key(key), dumps(value), *expiry)

    async def delete(self, key: str, _: None) -> bool:
        return bool(await self._client.execute("DEL", self._key(key)))

    async def setdefault(self, key: str, ttl: float | None, value: object) -> str:
        return str(await self._script(_SETDEFAULT, key, ttl, dumps(value)), "utf-8")

    async def compare_and_set(
        self, key: str, ttl: float | None, expected: object, value: object
    ) -> bool:
        while holds(text := await self._client.execute("GET", self._key(key)), expected):
            if await self._script(_SWAP, key, ttl, dumps(value), text or b""):
                return True
        return False

    async def incr(self, key: str, ttl: float | None, by: int) -> int:
        try:
            if ttl is None:
                return int(await self._client.execute("INCRBY", self._key(key), by))
            return int(await self._script(_INCR, key, ttl, by))
        except ResponseError as error:
            if "overflow" in str(error) or not MIN_COUNT <= by <= MAX_COUNT:
                raise overflow(key) from None
            if "not an integer" in str(error):
                raise not_a_counter(key) from None
            raise

    async def publish(self, type: str, data: object) -> None:
        if self._away:  # Or we would take our own for one that we had missed.
            raise self._client.unavailable("the connection was lost")
        text = dumps([self._me, type, data])
        number = await self._client.execute(
            "EVAL", _PUBLISH, 1, self._counter, self._messages, text
        )
        if number - 1 == self._last_heard:
            self._last_heard = number

    def _key(self, key: str) -> str:
        return f"{self._prefix}state:{key}"

    def _script(self, script: str, key: str, ttl: float | None, *more: object) -> Awaitable[Any]:
        return self._client.execute("EVAL", script, 1, self._key(key), _milliseconds(ttl), *more)

    # Listening

    async def _keep_listening(self) -> None:
        while True:
            try:
                await self._listen()
            except (RedisError, OSError, StateUnavailableError) as cause:
                known = isinstance(cause, StateUnavailableError)
                error = cause if known else self._client.unavailable(cause)
                if not self.connected.done():
                    self.connected.set_result(error)
                elif not self._away:
                    log.error("%s", error)
                self._away = True
                self._locks.on_outage()
                self._locks.on_recovery()
                await asyncio.sleep(RECONNECT_AFTER)

    async def _listen(self) -> None:
        async with self._client.redis.pubsub() as channels:
            await channels.subscribe(self._messages, self._turns)
            await channels.get_message(timeout=TIMEOUT)  # Its confirmation.
            latest = int(await self._client.execute("GET", self._counter) or 0)
            if self._away:
                log.info("Redis is back.")
            # If Redis has lost its data, it counts from 0 again.
            if self._last_heard is not None and latest not in (0, self._last_heard):
                self._on_missed()
            self._away, self._last_heard = False, latest
            if not self.connected.done():
                self.connected.set_result(None)
            pinged = False
            while True:
                if message := await channels.get_message(timeout=TIMEOUT):
                    pinged = False
                    await self._hear(message)
                elif pinged:
                    raise TimeoutError("it has stopped answering")
                else:  # A host that has vanished closes nothing.
                    pinged = True
                    await channels.ping()

    async def _hear(self, message: dict[str, Any]) -> None:
        if message["type"] != "message":
            return
        if message["channel"] == self._turns.encode():
            self._locks.wake(message["data"])
            return
        try:
            number, _, text = message["data"].partition(b" ")
            self._last_heard = max(int(number), self._last_heard or 0)
            origin, type, data = loads(text)
            if origin != self._me:
                await self._broadcast(type, data, len(text))
        except (ValueError, TypeError):
            log.warning("Ignored a message on %s that is not one of ours.", self._messages)


def _milliseconds(ttl: float | None) -> int:
    return math.ceil((ttl or 0) * 1000)
