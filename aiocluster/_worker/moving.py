"""Passing idle connections to another worker, and taking those that are passed or dealt.

A descriptor has one owner. The sender reads nothing and keeps its copy until it is answered. The
receiver answers before it reads. Only a refusal gives a connection back; a timeout never does.
"""

import contextlib
from base64 import b64decode, b64encode
from collections import deque
from itertools import compress
from operator import not_

from .._channel import frames
from .._channel.control import Channel
from .._engines.base import Activity, Engine, Host, Luggage, WebConnection
from .._os.accepting import STREAM, Socket, home_of

MAX_BATCH = 128  # Taking one over stalls the receiver's requests for a few milliseconds.
MAX_BATCH_BYTES = 96 * 1024  # Of pipelined input. In base64, it still fits in a frame.
RETRY_AFTER = 0.1
STAY_FOR = 1.0
SHED_WITHIN = 0.5  # Or the primary's next count would miss some of them.


class Mover:
    """One batch is on its way at a time, which bounds what the primary holds."""

    def __init__(self, channel: Channel, host: Host) -> None:
        self._channel = channel
        self._host = host
        self._loop = host.loop
        self._waiting: deque[WebConnection] = deque()
        self._sent: list[WebConnection] = []
        self._batch = MAX_BATCH
        self._retry_at = 0.0
        self._to_shed = 0
        self._shed_until = 0.0

    def shed(self, count: int) -> None:
        """Pass on the next busy connections that finish a request."""
        self._to_shed, self._shed_until = count, self._loop.time() + SHED_WITHIN
        self._host.mover = self._offer_if_busy

    def send_home(self, index: int, indexes: list[int]) -> None:
        """Or a sticky client would meet one worker on this connection, and another on its next."""
        host = self._host
        strangers = {c for c in host.connections if home_of(c.sock, indexes) != index}
        host.mover = None
        if strangers and not host.tls:
            host.mover = lambda connection: connection in strangers and self.offer(connection)
            for connection in host.doing(Activity.IDLE):
                connection.move_if_idle()

    def _offer_if_busy(self, connection: WebConnection) -> bool:
        if not self._to_shed or self._loop.time() > self._shed_until:
            self._host.mover = None
        elif connection.is_busy and self.offer(connection):
            self._to_shed -= 1
            return True
        return False

    def offer(self, connection: WebConnection) -> bool:
        if self._loop.time() < self._retry_at:
            return False
        if not self._waiting:
            self._loop.call_soon(self._send)
        # The latest first: it has just been used, so its next request is the nearest.
        self._waiting.appendleft(connection)
        return True

    def on_answer(self, taken: list[bool]) -> None:
        sent, self._sent = self._sent, []
        for connection in compress(sent, taken):
            connection.let_go()
        if refused := list(compress(sent, map(not_, taken))):
            # Someone may be short of descriptors. We serve them ourselves for a moment.
            self._batch = max(len(sent) // 4, 1)
            self._retry_at = self._loop.time() + RETRY_AFTER
            self._waiting += refused
            self.take_back()
        else:
            self._batch = min(self._batch * 2, MAX_BATCH)
            self._send()

    def take_back(self) -> None:
        """Those that have not been sent."""
        waiting, self._waiting = self._waiting, deque()
        for connection in waiting:
            connection.resume()

    def abandon(self) -> None:
        """No answer will come. Another worker may be reading those that were sent."""
        self.take_back()
        self.on_answer([True] * len(self._sent))

    def _send(self) -> None:
        if self._sent or not self._waiting:
            return
        room = MAX_BATCH_BYTES
        while self._waiting and len(self._sent) < self._batch:
            if (room := room - len(self._waiting[0].luggage.unread)) < 0:
                break
            self._sent.append(self._waiting.popleft())
        luggage = [(b64encode(c.luggage.unread).decode(), c.luggage.idle_until) for c in self._sent]
        self._channel.send(frames.Move(luggage), [connection.sock for connection in self._sent])


def take(
    frame: frames.Deal | frames.Move,
    fds: list[int] | None,
    channel: Channel,
    engine: Engine,
    host: Host,
) -> None:
    def adopt() -> None:
        if fds is None and host.closing:  # It will be offered again, and has nowhere else to go.
            host.loop.call_later(STAY_FOR, host.work.discard, pending)
            return
        host.work.discard(pending)
        if fds and isinstance(frame, frames.Deal):
            _adopt_dealt(engine, frame, fds)
        elif fds and isinstance(frame, frames.Move):
            _adopt_moved(engine, frame, fds)

    # The answer can be held up behind a large report, and a drain must not end meanwhile.
    host.work.add(pending := host.loop.create_future())
    channel.send(frames.Taken(fds is not None), then=adopt)


def _adopt_dealt(engine: Engine, deal: frames.Deal, fds: list[int]) -> None:
    for fd, (family, peer) in zip(fds, deal.clients, strict=True):
        engine.adopt(Socket(family, STREAM, 0, fd), tuple(peer) if peer else "")


def _adopt_moved(engine: Engine, move: frames.Move, fds: list[int]) -> None:
    for fd, (unread, idle_until) in zip(fds, move.luggage, strict=True):
        sock, peer = Socket(type=STREAM, fileno=fd), None
        with contextlib.suppress(OSError):  # Its client has left, which reading will show.
            peer = sock.getpeername()
        engine.adopt(sock, peer, Luggage(b64decode(unread), idle_until))
