"""An HTTP connection as its worker sees it: what it is doing, and moving it between requests."""

from math import inf
from time import monotonic

from .base import Activity, Luggage
from .http import HELD, IDLE, MAX_HELD_BYTES, MOVING, HttpConnection
from .tls import Tls
from .wire import Wire

BUSY_FOR = 5.0  # After a request, its connection counts as part of the worker's load.


class MovableConnection(HttpConnection):
    """Each adapter builds on this, and adds the first three."""

    __slots__ = ()

    def describe(self) -> str:
        raise NotImplementedError

    def close_websocket(self, code: int) -> None:
        raise NotImplementedError

    def end_stream(self) -> None:
        raise NotImplementedError

    @property
    def activity(self) -> Activity:
        transport = self.transport
        awaited = type(transport) is Tls and monotonic() < transport.awaited_until
        return Activity.IDLE if self._phase == IDLE and not awaited else Activity.WORK

    @property
    def is_busy(self) -> bool:
        if not (self._reused and self._seasoned) or self.host.tls:
            return False
        if self._phase == IDLE:
            return self.host.settings.keepalive_timeout - self._time_left < BUSY_FOR
        return self._phase <= HELD and self.activity is Activity.WORK

    def tick(self, interval: float) -> None:
        self._seasoned = True
        Wire.tick(self, interval)

    def move_if_idle(self) -> bool:
        transport, mover = self.transport, self.host.mover
        if (
            self._phase != IDLE
            or mover is None
            or transport is None
            or not (self.attaching and self.attaching.done())  # uvloop would start reading again.
            or transport.is_closing()
            or self._client_finished
            or len(self._buffer) > MAX_HELD_BYTES
        ):
            return False
        self._idle_until = min(self._idle_until, monotonic() + self._time_left)
        if self._idle_until < monotonic() and not (self._buffer or self.has_unread_bytes()):
            self.close()
            return True
        if not mover(self):
            return False
        transport.pause_reading()
        self._phase = MOVING
        self._time_left = inf
        return True

    @property
    def luggage(self) -> Luggage:
        return Luggage(bytes(self._buffer), self._idle_until)

    def resume(self) -> None:
        if self._phase == MOVING:
            self._phase = HELD
            self._next_request()
            if self._phase == IDLE:
                self._time_left = self._idle_until - monotonic()
            self.update_reading()

    def let_go(self) -> None:
        if self.transport is not None:
            self.transport.abort()  # Never a shutdown or a reset, which act on every copy.

    def abort(self) -> None:
        if self._phase == MOVING:
            self.let_go()
        else:
            self.reset()
        self.cancel_handler()
