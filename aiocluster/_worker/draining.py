"""Finishing a worker's work in stages, within a deadline."""

import asyncio
import math
from collections import Counter

from .._engines.base import Activity, Connection, Host, WebConnection
from .._log import count, log

STEP = 0.01
IDLE_GRACE = 0.25  # For a request that is already on its way over an idle connection.
WEBSOCKET_SPREAD = 3.0  # So that their clients do not all reconnect at once.
DEAF_AFTER = 5.0
REPORT_AFTER = 1.0

GOING_AWAY = 1001
SERVICE_RESTART = 1012

_NOUNS = {
    Activity.IDLE: "idle connection",
    Activity.WORK: "request",
    Activity.WEBSOCKET: "WebSocket",
    Activity.EVENT_STREAM: "event stream",
    Activity.STREAM: "stream",
}


class Drain:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._tasks = host.work
        self._began = host.loop.time()
        self._timeout = math.inf
        self._stopping = False
        self._idle_close_at = math.inf
        self._told: dict[Connection, float] = {}  # When each WebSocket was closed.
        self._ended: set[Connection] = set()
        self._last_websocket_at: float | None = None

    def limit(self, timeout: float, *, stopping: bool) -> None:
        """Have it over within `timeout` from now. A stop can come in the middle of a drain."""
        self._timeout = min(self._timeout, self._elapsed() + timeout)
        self._stopping |= stopping
        if stopping or self._host.tls:  # Its connections have nowhere to go, or cannot go there.
            self._host.closing = True
            grace = IDLE_GRACE if stopping else self._host.settings.linger_timeout
            self._idle_close_at = min(self._idle_close_at, self._elapsed() + grace)

    @property
    def is_overdue(self) -> bool:
        return self._elapsed() >= self._timeout

    async def run(self) -> None:
        reported = False
        while self._host.connections or self._tasks:
            elapsed = self._elapsed()
            self._advance(elapsed)
            if elapsed >= self._timeout:
                await self._cancel_the_rest()
                return
            if elapsed >= REPORT_AFTER and not reported:
                reported = True
                log.info("Waiting up to %.0f s for %s.", self._timeout - elapsed, self._summary())
            await asyncio.sleep(min(max(STEP, elapsed / 10), 0.25, self._timeout - elapsed))

    def _advance(self, elapsed: float) -> None:
        host = self._host
        linger = min(host.settings.linger_timeout, self._timeout)
        for idle in host.doing(Activity.IDLE):
            if not idle.move_if_idle() and elapsed >= min(self._idle_close_at, self._timeout):
                idle.close_if_idle()
        # Requests may still have something to say to WebSockets, but cannot hold them for long.
        busy = any(connection.activity is Activity.WORK for connection in host.connections)
        if not busy or elapsed >= min(linger, self._timeout / 2):
            self._close_websockets(host.doing(Activity.WEBSOCKET), elapsed)
        if elapsed >= linger:
            for connection in host.connections - self._ended:
                # A WebSocket's handler that is still here has not noticed that it is closed.
                told_for = elapsed - self._told.get(connection, math.inf)
                deaf = (
                    told_for >= min(linger, DEAF_AFTER)
                    and connection.activity is Activity.WEBSOCKET
                )
                if deaf or connection.activity in (Activity.EVENT_STREAM, Activity.STREAM):
                    self._ended.add(connection)
                    connection.end_stream()

    def _close_websockets(self, websockets: list[WebConnection], elapsed: float) -> None:
        waiting = [connection for connection in websockets if connection not in self._told]
        if not waiting:
            return
        if self._last_websocket_at is None:
            spread = min(WEBSOCKET_SPREAD, len(waiting) * STEP, (self._timeout - elapsed) / 2)
            self._last_websocket_at = elapsed + spread
        steps_left = max((self._last_websocket_at - elapsed) / max(STEP, elapsed / 10), 1)
        for connection in waiting[: math.ceil(len(waiting) / steps_left)]:
            self._told[connection] = elapsed
            connection.close_websocket(GOING_AWAY if self._stopping else SERVICE_RESTART)

    async def _cancel_the_rest(self) -> None:
        await asyncio.sleep(STEP)  # What was just closed or ended gets to say so.
        if self._host.connections or self._tasks:
            examples = [connection.describe() for connection in list(self._host.connections)[:5]]
            log.warning(
                "Time is up: cancelling %s.%s", self._summary(), "".join(f" {e}." for e in examples)
            )
        for connection in list(self._host.connections):
            connection.abort()
        for task in self._tasks:
            task.cancel()
        # The other half is for the app's clean-up, even if a handler ignores its cancellation.
        patience = self._elapsed() + self._host.settings.kill_timeout / 2
        while (self._host.connections or self._tasks) and self._elapsed() < patience:
            await asyncio.sleep(STEP)

    def _summary(self) -> str:
        counts = Counter(_NOUNS[connection.activity] for connection in self._host.connections)
        counts["background task"] = len(self._tasks - {c.task for c in self._host.connections})
        return ", ".join(count(number, noun) for noun, number in counts.items() if number)

    def _elapsed(self) -> float:
        return self._host.loop.time() - self._began
