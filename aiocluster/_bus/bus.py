"""`Bus`: messages between the processes of a cluster."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, TypeVar

from .._log import log
from .._subscription import DEFAULT_LIMIT, Subscription
from .calls import Call
from .codec import BROADCAST, CANCEL, EVERY_WORKER, MESSAGE, encode, name_of, require_type
from .end import SENT, End
from .inbox import Handler, Message
from .sync import blocking, require_seconds

DEFAULT_TIMEOUT = 30.0

H = TypeVar("H", bound=Callable[[Message], object])


class Bus:
    def __init__(self, end: End) -> None:
        self._end = end

    @property
    def undelivered(self) -> int:
        """How many messages were dropped here, for want of a handler or of their worker."""
        return self._end.inbox.undelivered

    @cached_property
    def sync(self) -> "SyncBus":
        """The same calls for threads. They block."""
        return SyncBus(self)

    def on(self, type: str, *, concurrency: int | None = None) -> Callable[[H], H]:
        """Make the decorated function, plain or async, the handler of a type of message.

        What it returns is the reply to a request. At most `concurrency` run at once here.
        """
        require_type(type)
        if concurrency is not None:
            _require_count("concurrency", concurrency)

        def register(function: H) -> H:
            handlers = self._end.inbox.handlers
            if type in handlers:
                raise ValueError(
                    f"{type!r} messages already have a handler, {handlers[type].function!r}. "
                    "A type has only one. For more listeners, use subscribe()."
                )
            handlers[type] = Handler(function, concurrency)
            self._end.announce(type)
            return function

        return register

    def subscribe(
        self, *types: str, limit: int = DEFAULT_LIMIT
    ) -> AbstractContextManager[Subscription[Message]]:
        """Listen to the messages of these types, or of all, that reach this process."""
        for type in types:
            require_type(type)
        _require_count("limit", limit)
        return self._end.inbox.listening(types or (None,), limit)

    async def send(self, type: str, data: object = None, *, to: int) -> None:
        """Send a message to a worker's id, to PRIMARY, or to ANY: the least busy worker."""
        if (sending := self._end.post(MESSAGE, to, 0, type, data)) is not SENT:
            await sending

    async def broadcast(self, type: str, data: object = None) -> None:
        """Send a message to every worker, the sender included. The primary does not get it."""
        if self._end.shares_broadcasts:
            # Half of it would leave this cluster, and no other, without the message.
            await asyncio.shield(self._end.inbox.add_work(self._broadcast_everywhere(type, data)))
        else:
            await self._end.post(BROADCAST, EVERY_WORKER, 0, type, data)

    async def _broadcast_everywhere(self, type: str, data: object) -> None:
        await self._end.call("publish", type, data)
        await self._end.post(BROADCAST, EVERY_WORKER, 0, type, data)

    async def request(
        self,
        type: str,
        data: object = None,
        *,
        to: int,
        timeout: float | None = DEFAULT_TIMEOUT,
        on_progress: Callable[[Any], object] | None = None,
    ) -> Any:
        """Send a message, and return what its handler does.

        Each progress report restarts the timeout. A timeout or a cancellation cancels the handler.
        """
        end = self._end
        if timeout is not DEFAULT_TIMEOUT:
            timeout = require_seconds("timeout", timeout)
        id, call = end.begin(to)
        try:
            too_late = partial(_too_late, type, to, timeout)
            call.on_progress = partial(self._progress, call, timeout, too_late, on_progress)
            sending = end.post(MESSAGE, to, id, type, data)
            call.fail_after(timeout, too_late)  # Only now, while the peer is at work.
            if sending is not SENT:
                try:
                    async with asyncio.timeout(timeout):
                        await sending
                except TimeoutError:
                    raise too_late() from None
            return await call.future
        except (asyncio.CancelledError, TimeoutError):
            end.emit(CANCEL, to, id, "", None)
            raise
        finally:
            del end.calls[id]
            call.on_progress = None
            if call.timer is not None:
                call.timer.cancel()

    async def gather(
        self, type: str, data: object = None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> dict[int, Any]:
        """Ask every serving worker. Returns each one's reply, or its exception, by id."""
        self._end.require_link()
        # A mistake of the caller is raised, and not returned as each worker's.
        encode(MESSAGE, 0, 0, type, data)
        require_seconds("timeout", timeout)
        ids = sorted(id for id, state in self._end.members.items() if state == "serving")
        requests = (self.request(type, data, to=id, timeout=timeout) for id in ids)
        return dict(zip(ids, await asyncio.gather(*requests, return_exceptions=True), strict=True))

    def _progress(
        self,
        call: Call,
        timeout: float | None,
        too_late: Callable[[], Exception],
        listener: Callable[[Any], object] | None,
        report: object,
    ) -> None:
        call.fail_after(timeout, too_late)
        try:
            if listener is not None and inspect.isawaitable(result := listener(report)):
                self._end.inbox.add_work(result)
        except Exception:
            log.exception("on_progress raised.")


class SyncBus:
    def __init__(self, bus: Bus) -> None:
        self.send = blocking(bus._end, bus.send)
        self.broadcast = blocking(bus._end, bus.broadcast)
        self.request = blocking(bus._end, bus.request)
        self.gather = blocking(bus._end, bus.gather)


def _too_late(type: str, to: int, timeout: float | None) -> TimeoutError:
    return TimeoutError(
        f"No reply or progress for {type!r} came from {name_of(to)} in {timeout:g} s."
    )


def _require_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is a whole number from 1 up, not {value!r}.")
