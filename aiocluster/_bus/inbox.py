"""The receiving half of an end: handlers, their queues, and listeners."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import traceback
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from .._errors import WorkerGoneError
from .._log import log
from .._subscription import Subscription
from . import codec
from .codec import BROADCAST, ELSEWHERE, HUB, JOB
from .credit import Ledger

if TYPE_CHECKING:
    from .end import End

MAX_CONCURRENCY = 10_000  # For a handler that sets none.


class Message:
    """`sender` is a worker's id, PRIMARY, or None for a broadcast from another cluster."""

    __slots__ = ("_end", "_id", "data", "sender", "type")

    def __init__(self, type: str, data: Any, sender: int | None, end: End, id: int) -> None:
        self.type = type
        self.data = data
        self.sender = sender
        self._end = end
        self._id = id

    def __repr__(self) -> str:
        return f"Message(type={self.type!r}, data={self.data!r}, sender={self.sender})"

    async def progress(self, data: object = None) -> None:
        """Tell the requester, and restart its timeout. After a plain send, no one is told."""
        if self._id and self.sender is not None:
            with contextlib.suppress(WorkerGoneError):
                await self._end.post(codec.PROGRESS, self.sender, self._id, self.type, data)


class Handler:
    def __init__(self, function: Callable[[Message], object], concurrency: int | None) -> None:
        self.function = function
        self.concurrency = concurrency
        self.is_async = inspect.iscoroutinefunction(function)
        self.running = 0
        self.queue: OrderedDict[_Run, None] = OrderedDict()


class _Run:
    """One message on its way through its handler."""

    __slots__ = (
        "begun",
        "cancelled",
        "cost",
        "counted",
        "handler",
        "message",
        "op",
        "sender",
        "task",
    )

    def __init__(self, op: int, sender: int, message: Message, handler: Handler) -> None:
        self.op = op
        self.sender = sender
        self.message = message
        self.handler = handler
        self.task: asyncio.Task[None] | None = None
        self.begun = self.cancelled = False
        self.counted = op == JOB or handler.concurrency is not None  # By the hub.
        self.cost = 0


class Inbox:
    def __init__(self, end: End) -> None:
        self.handlers: dict[str, Handler] = {}
        self.work: set[asyncio.Future[Any]] = set()  # What a drain waits for.
        self.undelivered = 0
        self.draining = False
        self._unawaited: set[asyncio.Future[Any]] = set()
        self._end = end
        self._listeners: dict[str | None, dict[Subscription[Message], None]] = {}
        self.reset()

    def reset(self) -> None:
        """For a new connection. Messages are held until `open`."""
        self.context = contextvars.copy_context()
        self.ledger = Ledger(self._grant)
        self._early: dict[object, tuple[codec.Envelope, int]] | None = {}
        self._requests: dict[tuple[int, int], _Run] = {}
        self._unstarted = 0
        for handler in self.handlers.values():
            handler.running = 0
            handler.queue.clear()

    def open(self) -> None:
        early, self._early = self._early or {}, None
        for envelope, cost in early.values():
            self.deliver(*envelope)
            self.ledger.release(_account(*envelope[:2]), cost)

    @contextlib.contextmanager
    def listening(
        self, types: tuple[str | None, ...], limit: int
    ) -> Iterator[Subscription[Message]]:
        subscription: Subscription[Message] = Subscription(limit)
        for type in set(types):
            self._listeners.setdefault(type, {})[subscription] = None
        try:
            yield subscription
        finally:
            subscription._close()
            for type in set(types):
                del self._listeners[type][subscription]
                if not self._listeners[type]:
                    del self._listeners[type]

    def end_listeners(self) -> None:
        for listeners in self._listeners.values():
            for subscription in listeners:
                subscription._close()

    def deliver(self, op: int, sender: int, id: int, type: str, data: Any) -> None:
        if self._early is not None:
            cost = self.ledger.hold(_account(op, sender), type, data)
            self._early[(sender, id) if id else object()] = [op, sender, id, type, data], cost
            return
        message = Message(type, data, None if sender == ELSEWHERE else sender, self._end, id)
        heard = bool(self._listeners) and self._tell_listeners(message)
        handler = self.handlers.get(type)
        if handler is None:
            self._refuse(op, sender, message, heard=heard)
        # A task starts a turn later, so a plain handler queues behind those that have yet to.
        elif handler.is_async or self._unstarted or handler.concurrency or op == JOB:
            self._enqueue(_Run(op, sender, message, handler))
        else:
            try:
                result = handler.function(message)
                if result is not None and inspect.isawaitable(result):
                    self._enqueue(_Run(op, sender, message, Handler(lambda _: result, None)))
                elif id:
                    self._end.emit(codec.REPLY, sender, id, type, result)
            except BaseException as error:  # Or the rest of this batch would be lost with it.
                self._report(sender, message, error)

    def cancel(self, sender: int, id: int) -> None:
        if run := self._requests.get((sender, id)):
            run.cancelled = True
            if run.task is not None:
                run.task.cancel()
            else:
                del run.handler.queue[run]
                self.ledger.release(sender, run.cost)
                self._retire(run)
        elif self._early and (early := self._early.pop((sender, id), None)):
            self.ledger.release(sender, early[1])

    def forget(self, sender: int) -> None:
        """It has gone, so no one waits for the answers to its requests."""
        self.ledger.forget(sender)
        self.ledger.forget(~sender)
        for key in [key for key in self._requests if key[0] == sender]:
            self.cancel(*key)

    def count_undelivered(self, type: str, why: str) -> None:
        self.undelivered += 1
        # The first ten, then ever fewer, so that a flood of them cannot flood the log.
        if self.undelivered <= 10 or self.undelivered.bit_count() == 1:
            log.warning("Dropped a %r message: %s (%d so far).", type, why, self.undelivered)

    def add_work(self, work: Awaitable[Any]) -> asyncio.Future[Any]:
        self.work.add(future := asyncio.ensure_future(work))
        future.add_done_callback(self.work.discard)
        return future

    def _tell_listeners(self, message: Message) -> bool:
        listeners = (*self._listeners.get(message.type, ()), *self._listeners.get(None, ()))
        for subscription in listeners:
            subscription._put(message)
        return bool(listeners)

    def _refuse(self, op: int, sender: int, message: Message, *, heard: bool) -> None:
        if message._id:
            why = f"There is no handler for {message.type!r} in {codec.name_of(self._end.id)}."
            self._end.emit(codec.FAIL, sender, message._id, "NoHandlerError", [why])
        elif not heard and op != BROADCAST:
            self.count_undelivered(message.type, "it has no handler or listener here")
        if op == JOB:
            self._end.emit(codec.DONE, HUB, message._id, message.type, sender)

    def _enqueue(self, run: _Run) -> None:
        handler, message = run.handler, run.message
        if message._id:
            self._requests[run.sender, message._id] = run
        if handler.concurrency and run.op != JOB:
            self._end.emit(codec.TAKEN, HUB, 0, message.type, None)
        if handler.running < (handler.concurrency or MAX_CONCURRENCY):
            self._start(run)
        else:
            run.cost = self.ledger.hold(_account(run.op, run.sender), message.type, message.data)
            handler.queue[run] = None

    def _start(self, run: _Run) -> None:
        run.handler.running += 1
        self._unstarted += 1
        loop = asyncio.get_running_loop()
        run.task = task = loop.create_task(self._run(run), context=self.context.copy())
        # A steady stream of broadcasts must not keep a draining worker for ever.
        optional = self.draining and run.op == BROADCAST and not run.handler.concurrency
        (self._unawaited if optional else self.work).add(task)
        task.add_done_callback(lambda _: self._ended(run, task))

    async def _run(self, run: _Run) -> None:
        run.begun = True
        self._unstarted -= 1
        message = run.message
        try:
            result = run.handler.function(message)
            if run.handler.is_async or inspect.isawaitable(result):
                result = await result  # type: ignore[misc]
            if message._id:
                reply = codec.encode(codec.REPLY, run.sender, message._id, message.type, result)
                # Together, or the caller's next job would find us still counted as busy.
                self._end.write(reply + self._free_slot(run))
        except asyncio.CancelledError:
            if message._id and not run.cancelled:  # By a drain's deadline, or from within.
                why = (
                    f"The {message.type!r} handler was cancelled in {codec.name_of(self._end.id)}."
                )
                self._end.emit(codec.FAIL, run.sender, message._id, "WorkerGoneError", [why])
            raise
        except GeneratorExit:
            raise
        except BaseException as error:
            self._report(run.sender, message, error)

    def _ended(self, run: _Run, task: asyncio.Task[None]) -> None:
        handler = run.handler
        self._requests.pop((run.sender, run.message._id), None)  # Before anything can cancel it.
        run.task = None
        self._unstarted -= not run.begun
        self.work.discard(task)
        self._unawaited.discard(task)
        handler.running -= 1
        if handler.queue:
            self._start(waiting := handler.queue.popitem(last=False)[0])
            self.ledger.release(_account(waiting.op, waiting.sender), waiting.cost)
        self._retire(run)

    def _retire(self, run: _Run) -> None:
        self._requests.pop((run.sender, run.message._id), None)
        if line := self._free_slot(run):
            self._end.write(line)

    def _free_slot(self, run: _Run) -> bytes:
        """What tells the hub, the first time that it is asked for."""
        counted, run.counted = run.counted, False
        done = [codec.DONE, HUB, run.message._id, run.message.type, run.sender]
        return codec.pack(done) if counted else b""

    def _report(self, sender: int, message: Message, error: BaseException) -> None:
        if not message._id:
            log.error("The handler of a %r message raised.", message.type, exc_info=error)
            return
        summary, details = traceback.format_exception_only(error), traceback.format_exception(error)
        where = f"The {message.type!r} handler raised in {codec.name_of(self._end.id)}"
        texts = [f"{where}: {''.join(summary).strip()[:1000]}", "".join(details)[-50_000:]]
        texts = [text.encode(errors="backslashreplace").decode() for text in texts]
        self._end.emit(codec.FAIL, sender, message._id, "RemoteError", texts)

    def _grant(self, account: int, total: int) -> None:
        if account >= 0:
            self._end.emit(codec.CREDIT, account, 0, "", total)
        else:
            self._end.emit(codec.CREDIT, HUB, 0, "", [~account, total])


def _account(op: int, sender: int) -> int:
    """A sender's broadcasts are counted apart from its messages, under its id inverted."""
    return ~sender if op == BROADCAST else sender
