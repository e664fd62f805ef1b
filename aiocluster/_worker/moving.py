"""Passing idle connections to another worker, and taking those that others pass.

A descriptor has one owner. The sender reads nothing and keeps its copy until it is answered. The
receiver answers before it reads. Only a refusal gives a connection back; a timeout never does.
"""

import asyncio
import contextlib
from base64 import b64decode, b64encode
from collections import deque

from .._channel import frames
from .._channel.control import Channel
from .._engines.base import Engine, Luggage, Socket, WebConnection

MAX_BATCH = 128  # Taking one over stalls the receiver's requests for a few milliseconds.
MAX_BATCH_BYTES = 96 * 1024  # Of pipelined input. In base64, it still fits in a frame.
RETRY_AFTER = 0.1


class Mover:
    """One batch is on its way at a time, which bounds what the primary holds."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[WebConnection] = deque()
        self._sent: list[WebConnection] = []
        self._batch = MAX_BATCH
        self._retry_at = 0.0

    def offer(self, connection: WebConnection) -> bool:
        if self._loop.time() < self._retry_at:
            return False
        if not self._waiting:
            self._loop.call_soon(self._send)
        # The latest first: it has just been used, so its next request is the nearest.
        self._waiting.appendleft(connection)
        return True

    def on_answer(self, *, taken: bool) -> None:
        sent, self._sent = self._sent, []
        if taken:
            for connection in sent:
                connection.let_go()
            self._batch = min(self._batch * 2, MAX_BATCH)
            self._send()
        else:  # Someone may be short of descriptors. We serve them ourselves for a moment.
            self._batch = max(len(sent) // 4, 1)
            self._retry_at = self._loop.time() + RETRY_AFTER
            self._waiting.extend(sent)
            self.take_back()

    def take_back(self) -> None:
        """Those that have not been sent."""
        waiting, self._waiting = self._waiting, deque()
        for connection in waiting:
            connection.resume()

    def abandon(self) -> None:
        """No answer will come. Another worker may be reading those that were sent."""
        self.take_back()
        self.on_answer(taken=True)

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


def take(move: frames.Move, fds: list[int] | None, channel: Channel, engine: Engine) -> None:
    def adopt() -> None:
        for fd, (unread, idle_until) in zip(fds or (), move.luggage, strict=False):
            sock, peer = Socket(fileno=fd), None
            sock.setblocking(False)
            with contextlib.suppress(OSError):  # Its client has left, which reading will show.
                peer = sock.getpeername()
            engine.adopt(sock, peer, Luggage(b64decode(unread), idle_until))

    channel.send(frames.Moved(taken=fds is not None), then=adopt)
