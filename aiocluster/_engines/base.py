"""All that a worker and an engine know of each other."""

import asyncio
import contextvars
import math
import ssl
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Protocol, cast

from .._channel.scoreboard import BUSY, HEARTBEAT, LAG, Slot
from .._core.hangs import BEAT_EVERY
from .._os.accepting import Socket as Socket
from .._settings import Settings
from .meter import Meter
from .outbox import Outbox
from .proxies import Proxies

MAX_TICK = 0.5  # Timeouts fire up to twice this late, and never early.


class Activity(Enum):
    """What a connection is doing, as far as a drain cares."""

    IDLE = auto()  # No byte of a next request read, and no byte of a response unwritten.
    WORK = auto()
    WEBSOCKET = auto()
    EVENT_STREAM = auto()
    STREAM = auto()  # Of the streams engine.


class Luggage(NamedTuple):
    """What must go with a connection that moves."""

    unread: bytes  # Pipelined input.
    idle_until: float  # On the monotonic clock. Or frequent moves would keep it open for ever.


class Connection(Protocol):
    sock: Socket
    task: asyncio.Task[None] | None

    @property
    def activity(self) -> Activity: ...

    @property
    def is_busy(self) -> bool:
        """A keep-alive connection that is in use, and could move."""

    def describe(self) -> str: ...

    def tick(self, interval: float) -> None:
        """Count `interval` seconds against its timeouts."""

    def end_stream(self) -> None:
        """End an endless stream cleanly, so that its client reconnects."""

    def abort(self) -> None:
        """Cancel its work, and close it so that the client sees an error."""


class WebConnection(Connection, Protocol):
    """One that can be IDLE or a WEBSOCKET."""

    def close_if_idle(self) -> None: ...

    def move_if_idle(self) -> bool:
        """Offer it to `Host.mover`. It then reads nothing until `resume` or `let_go`."""

    @property
    def luggage(self) -> Luggage: ...

    def resume(self) -> None: ...

    def let_go(self) -> None:
        """Close our copy of the socket, without touching the connection itself."""

    def close_websocket(self, code: int) -> None: ...


class Host:
    """The worker, as an engine sees it."""

    def __init__(self, settings: Settings, slot: Slot, tls: ssl.SSLContext | None = None) -> None:
        self.tls = tls
        self.settings = settings
        self.slot = slot
        self.loop = asyncio.get_running_loop()
        # Each request runs in a copy of it, so it sees what the app's start-up has set.
        self.context = contextvars.copy_context()
        # A connection is here until its socket is closed and its handler has returned.
        self.connections: set[Connection] = set()
        self.work: set[asyncio.Future[Any]] = set()  # What else a drain waits for.
        self.proxies = Proxies(settings.trusted_proxies or ())
        self.outbox = Outbox(self.loop)
        self.closing = False  # At a stop, and in any drain under TLS. Responses then say so.
        # In any other drain, or to even the load, this takes idle connections. It may decline.
        self.mover: Callable[[WebConnection], bool] | None = None
        self.meter: Meter | None = None  # Only if someone may want to know.
        self.request_limit = 0
        self.on_request_limit: Callable[[], None] = lambda: None

    def begin_serving(self) -> None:
        """Once the app has started."""
        self.context = contextvars.copy_context()
        settings = self.settings
        shortest = min(settings.keepalive_timeout, settings.header_timeout, settings.body_timeout)
        self._tick_every = min(max(shortest / 4, 0.01), MAX_TICK)
        if settings.admin or settings.access_log or "prometheus_client" in sys.modules:
            self.start_metering()
        self._beat(time.monotonic_ns(), 0)

    def start_metering(self) -> None:
        self.meter = self.meter or Meter(logs=self.settings.access_log)

    def doing(self, activity: Literal[Activity.IDLE, Activity.WEBSOCKET]) -> list[WebConnection]:
        return [cast(WebConnection, c) for c in self.connections if c.activity is activity]

    def stop_ticking(self) -> None:
        self._ticker.cancel()

    def _beat(self, due: int, number: int) -> None:
        """One timer for both the heartbeat and the ticks, since an idle worker should sleep."""
        beats = math.ceil(self._tick_every / BEAT_EVERY)
        pause, now = self._tick_every / beats, time.monotonic_ns()
        self._ticker = self.loop.call_later(pause, self._beat, now + int(pause * 1e9), number + 1)
        self.slot[HEARTBEAT], self.slot[LAG] = now, max(now - due, 0)
        if not number % beats:
            self.slot[BUSY] = sum(connection.is_busy for connection in self.connections)
            for connection in list(self.connections):
                connection.tick(self._tick_every)


class Engine(Protocol):
    speaks_http: bool

    def running(self) -> AbstractAsyncContextManager[None]:
        """The app's own start-up and clean-up."""

    async def announce_drain(self) -> None: ...

    def adopt(self, sock: Socket, peer: Any, luggage: Luggage | None = None) -> None:
        """Take over a connected socket. One that was moved here comes with `luggage`."""


EngineFactory = Callable[[Any, Host], Engine]
