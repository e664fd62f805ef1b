"""One process's connection to the hub. `Bus` and `State` are what users see of it."""

import asyncio
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from .._errors import NotInClusterError
from . import codec
from .calls import Call, error_named
from .codec import ANY, CALL, CANCEL, EVERY_WORKER, HUB, JOB, PRIMARY, REPLY, Envelope, encode
from .credit import OVERHEAD, Window, gone
from .inbox import Inbox
from .link import Link


class End:
    def __init__(self, outside: str) -> None:
        """`outside` is the error for using it while it is not connected."""
        self.id = PRIMARY
        self.link: Link | None = None
        self.loop: asyncio.AbstractEventLoop | None = None  # For calls from other threads.
        self.thread: int | None = None  # The only one that may make async calls, if any.
        self.shares_broadcasts = False
        self.members: dict[int, str] = {}  # Each worker's state.
        self.windows: dict[int, Window] = {}
        self.calls: dict[int, Call] = {}
        self.leases: dict[int, Callable[[float], None]] = {}
        self.last_id = 0
        self.call_class = Call
        self.inbox = Inbox(self)
        self._outside = outside
        self._lost = False

    def connect(self, id: int, link: Link, loop: asyncio.AbstractEventLoop) -> None:
        self.id, self.link, self.loop, self._lost = id, link, loop, False
        self.thread = get_ident()
        self.members.clear()
        self.windows.clear()
        self.inbox.reset()
        for type in self.inbox.handlers:
            self.announce(type)

    def lose_hub(self) -> None:
        self._lost = True
        for peer in {HUB, *self.windows, *(call.to for call in self.calls.values())}:
            self._lose(peer, PRIMARY)
        self.inbox.end_listeners()

    def disconnect(self) -> None:
        self.link = self.loop = None
        self.windows = {}

    def announce(self, type: str) -> None:
        self.emit(codec.HANDLES, HUB, 0, type, self.inbox.handlers[type].concurrency)

    def require_link(self) -> Link:
        if self.link is None:
            raise NotInClusterError(self._outside)
        if self._lost:
            raise gone(PRIMARY)
        return self.link

    def emit(self, op: int, to: int, id: int, type: str, data: object) -> None:
        """Send what needs no credit."""
        self.write(encode(op, to, id, type, data))

    def write(self, lines: bytes) -> None:
        if self.link is not None:
            self.link.write(lines)

    def post(self, op: int, to: int, id: int, type: str, data: object) -> Any:
        """Send within the destination's credit. Returns what to await, which is usually nothing."""
        if get_ident() != self.thread:
            self._check_thread()
        window = self.windows.get(to) or self._open_window(to)
        line = encode(op, to, id, type, data)
        if (room := window.room - len(line) - OVERHEAD) <= 0:
            return window.write(line)
        window.room = room
        self.link.write(line)  # type: ignore[union-attr]
        return SENT

    def begin(self, to: int) -> tuple[int, Call]:
        if get_ident() != self.thread:
            self._check_thread()
        if not self.calls and self.link is not None:
            self.link.expect_answer()
        self.last_id = id = self.last_id + 1
        self.calls[id] = call = self.call_class(to, asyncio.get_running_loop().create_future())
        return id, call

    async def call(self, name: str, key: str = "", *arguments: object) -> Any:
        """Ask the hub. Once made, a call takes effect even if its caller is cancelled."""
        link = self.require_link()
        id, call = self.begin(HUB)
        try:
            link.write(encode(CALL, HUB, id, key, [name, *arguments]))
            return await call.future
        finally:
            del self.calls[id]

    def receive(self, envelopes: Sequence[Envelope]) -> None:
        deliver = self.inbox.deliver
        for op, peer, id, type, data in envelopes:
            if op <= JOB:
                deliver(op, peer, id, type, data)
            elif op == REPLY:
                if call := self.calls.get(id):
                    call.succeed(data)
            else:
                self._receive_other(op, peer, id, type, data)

    def _receive_other(self, op: int, peer: int, id: int, type: str, data: Any) -> None:
        call = self.calls.get(id)
        if op == codec.FAIL and call:
            call.fail(error_named(type, data))
        elif op == codec.PROGRESS and call and call.on_progress:
            call.on_progress(data)
        elif op == CANCEL:
            self.inbox.cancel(peer, id)
        elif op == codec.LEASE and id in self.leases:
            self.leases[id](data)
        elif op == codec.MARK:
            self.inbox.ledger.mark(peer, data)
        elif op == codec.CREDIT and peer in self.windows:
            self.windows[peer].credit(data)
        elif op == codec.MEMBER and type == "exited":
            self.members.pop(peer, None)
            self._lose(peer, peer)
        elif op == codec.MEMBER:
            self.members[peer] = type

    def _lose(self, peer: int, blame: int) -> None:
        if peer >= 0:
            self.inbox.forget(peer)
        if window := self.windows.pop(peer, None):
            window.close()
        for call in self.calls.values():
            if call.to == peer:
                call.fail(gone(blame))

    def _check_thread(self) -> None:
        self.require_link()
        if self.thread is not None:
            raise RuntimeError(
                "The bus and the state belong to the event loop of another thread. "
                "From this one, use bus.sync and state.sync."
            )

    def _open_window(self, to: int) -> Window:
        link = self.require_link()
        if to not in (PRIMARY, ANY, EVERY_WORKER) and to not in self.members:
            if type(to) is not int or to < 0:
                raise TypeError(f"to= takes a worker's id, aiocluster.PRIMARY or ANY, not {to!r}.")
            raise gone(to)
        window = self.windows[to] = Window(to, link.write)
        return window


class _Sent:
    def __await__(self) -> Any:
        return iter(())


SENT = _Sent()
