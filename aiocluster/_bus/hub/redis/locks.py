"""Fair locks: a queue of tokens whose first holds it. Each token must keep renewing its lease."""

import asyncio
import contextlib
import os
from time import monotonic

from redis import ResponseError

from ...._errors import StateUnavailableError
from ..backend import Caller
from .client import Client

LEASE = 10.0
SAFETY = 0.8  # The holder stops this far into its lease, so that it has ended before the next.
AFTER_OUTAGE = 1.0  # For holders elsewhere to stop, if Redis came back without their leases.

# KEYS: the queue, by turn, and the leases, by expiry. ARGV: a token, a lease in ms, 1 to join.
# Returns the token's place in the queue, or -1 if it has lost it.
_RENEW = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
for _, token in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now)) do
    redis.call('ZREM', KEYS[1], token)
    redis.call('ZREM', KEYS[2], token)
end
if not redis.call('ZSCORE', KEYS[1], ARGV[1]) then
    if ARGV[3] ~= '1' then return -1 end
    local last = redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2] or 0
    redis.call('ZADD', KEYS[1], last + 1, ARGV[1])
end
redis.call('ZADD', KEYS[2], now + ARGV[2], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
redis.call('PEXPIRE', KEYS[2], ARGV[2])
return redis.call('ZRANK', KEYS[1], ARGV[1])
"""
# ARGV: a token, and the channel on which to name the next holder.
_LEAVE = """
redis.call('ZREM', KEYS[1], ARGV[1])
redis.call('ZREM', KEYS[2], ARGV[1])
local first = redis.call('ZRANGE', KEYS[1], 0, 0)[1]
if first then redis.call('PUBLISH', ARGV[2], first) end
"""


class Locks:
    def __init__(self, client: Client, prefix: str, channel: str) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._client = client
        self._prefix = prefix
        self._channel = channel
        self._wanted: dict[Caller, bytes] = {}
        self._wakers: dict[bytes, asyncio.Event] = {}
        self._outages = 0
        self._calm_at = 0.0

    def lock(self, caller: Caller, key: str) -> None:
        self._wanted[caller] = token = os.urandom(12).hex().encode()
        self._wakers[token] = asyncio.Event()
        self.tasks.add(task := asyncio.create_task(self._run(caller, token, key)))
        task.add_done_callback(self.tasks.discard)

    def unlock(self, caller: Caller) -> None:
        self.wake(self._wanted.pop(caller))

    def unlock_all(self) -> None:
        for caller in list(self._wanted):
            self.unlock(caller)

    def wake(self, token: bytes) -> None:
        if waker := self._wakers.get(token):
            waker.set()

    def on_outage(self) -> None:
        """Redis may come back empty, and then grant each lock afresh."""
        self._outages += 1
        for waker in self._wakers.values():
            waker.set()

    def on_recovery(self) -> None:
        self._calm_at = monotonic() + AFTER_OUTAGE

    async def _run(self, caller: Caller, token: bytes, key: str) -> None:
        keys = (2, f"{self._prefix}lock:{key}", f"{self._prefix}lease:{key}")
        try:
            await self._hold(caller, token, keys)
        except (StateUnavailableError, ResponseError) as error:
            caller.refuse(
                self._client.unavailable(error) if isinstance(error, ResponseError) else error
            )
        caller.lease(0)
        # Our place stays until the holder has really ended, or its lease runs out.
        while caller in self._wanted:
            await self._wakers[token].wait()
            self._wakers[token].clear()
        del self._wakers[token]
        with contextlib.suppress(StateUnavailableError, ResponseError):
            await self._client.execute("EVAL", _LEAVE, *keys, token, self._channel)

    async def _hold(self, caller: Caller, token: bytes, keys: tuple[object, ...]) -> None:
        waker, outages = self._wakers[token], self._outages
        holding = waiting = False
        while caller in self._wanted:
            if outages != self._outages:
                raise self._client.unavailable("the connection was lost")
            waker.clear()
            asked = monotonic()
            lease = int(LEASE * 1000)
            place = await self._client.execute(
                "EVAL", _RENEW, *keys, token, lease, int(not holding)
            )
            if holding and place != 0:
                return
            pause = LEASE / 5
            if place == 0 and (holding or asked >= self._calm_at):
                caller.lease(asked + LEASE * SAFETY)
                if not holding:
                    holding = True
                    caller.answer(None)
            elif place == 0:
                pause = min(pause, self._calm_at - asked)
            elif not waiting:
                waiting = True
                caller.must_wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await waker.wait()
