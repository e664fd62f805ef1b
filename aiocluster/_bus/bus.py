"""What the two ends of the bus share: the calls, and running the handlers."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from .._log import log

PRIMARY: Final = 0  # Worker ids start at 1.
EVERY_WORKER: Final = -1
MAX_RUNNING_HANDLERS = 10_000


@dataclass(slots=True)
class Message:
    type: str
    data: Any
    sender: int  # A worker's id, or PRIMARY.


Handler = Callable[[Message], object]
H = TypeVar("H", bound=Handler)


class Bus(ABC):
    """JSON messages between the processes of a cluster."""

    def __init__(self) -> None:
        self.undelivered = 0  # Messages sent here that had no handler, or no such worker.
        self._handlers: dict[str, Handler] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._saturated = False

    def on(self, type: str) -> Callable[[H], H]:
        """Register the decorated function, plain or async, as the handler of a message type."""
        _require_type(type)

        def register(handler: H) -> H:
            if type in self._handlers:
                raise ValueError(
                    f"{type!r} messages already have a handler, {self._handlers[type]!r}. "
                    "A type has only one."
                )
            self._handlers[type] = handler
            return handler

        return register

    async def send(self, type: str, data: object = None, *, to: int) -> None:
        """Send a message to one process: a worker's id, or `aiocluster.PRIMARY`."""
        _require_type(type)
        if to.__class__ is not int or to < PRIMARY:
            raise TypeError(f"to= takes a worker's id or aiocluster.PRIMARY, not {to!r}.")
        await self._post(to, type, data)

    async def broadcast(self, type: str, data: object = None) -> None:
        """Send a message to every worker, the sender included. The primary does not get it."""
        _require_type(type)
        await self._post(EVERY_WORKER, type, data)

    @abstractmethod
    async def _post(self, to: int, type: str, data: object) -> None: ...

    @abstractmethod
    def _set_reading(self, reading: bool) -> None: ...

    def _deliver(self, message: Message, *, broadcast: bool = False) -> None:
        handler = self._handlers.get(message.type)
        if handler is None:
            if not broadcast:
                self._count_undelivered(message.type, "it has no handler here")
        elif self._running or inspect.iscoroutinefunction(handler):
            # A task starts a turn later. Plain handlers queue behind it, to keep the order.
            self._start(self._call(handler, message))
        else:
            try:
                result = handler(message)
            except Exception:
                _log_failure(message)
            else:
                if result is not None and inspect.isawaitable(result):
                    self._start(self._call(lambda _: result, message))

    def _start(self, call: Any) -> None:
        task = asyncio.get_running_loop().create_task(call)
        self._running.add(task)
        task.add_done_callback(self._ended)
        if len(self._running) >= MAX_RUNNING_HANDLERS and not self._saturated:
            self._saturated = True
            self._set_reading(False)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        if self._saturated and len(self._running) < MAX_RUNNING_HANDLERS:
            self._saturated = False
            self._set_reading(True)

    async def _call(self, handler: Handler, message: Message) -> None:
        try:
            if isinstance(result := handler(message), Awaitable):
                await result
        except Exception:
            _log_failure(message)

    def _count_undelivered(self, type: str, why: str) -> None:
        self.undelivered += 1
        # The first ten, then ever fewer, so that a flood of them cannot flood the log.
        if self.undelivered <= 10 or self.undelivered.bit_count() == 1:
            log.warning("Dropped a %r message: %s (%d so far).", type, why, self.undelivered)


def _require_type(type: object) -> None:
    if not isinstance(type, str):
        raise TypeError(f'A message\'s type is a string, as in bus.on("resize"), not {type!r}.')


def _log_failure(message: Message) -> None:
    log.exception("The handler of a %r message raised.", message.type)
