"""Our own accept loop. uvloop's takes one connection a turn, and cannot pause."""

import asyncio
import errno
import math
import socket
from collections.abc import Callable
from typing import Any

from .._core.dealing import sticky_index
from .._log import log
from .descriptors import descriptor_limit
from .listeners import BACKLOG, count_queued

Socket = socket.SocketType  # Without the Python layer of socket.socket, which is slow to make.

BATCH = 16
RETRY_AFTER = 0.1
COMPLAIN_EVERY = 60.0

# The flag keeps an app's socket.setdefaulttimeout() from making our calls wait.
STREAM = int(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def home_of(sock: Socket, indexes: list[int]) -> int | None:
    """Under `sticky`, where an open connection belongs. `indexes` are those served, in order."""
    try:
        return sticky_index(sock.getpeername()[0], indexes[-1] + 1, indexes.__contains__)
    except OSError:  # Its client has left, so anywhere will do.
        return indexes[0]


class Acceptor:
    """It accepts nothing until `resume` is called."""

    def __init__(self, listeners: list[socket.socket], take: Callable[[Socket, Any], None]) -> None:
        self._listeners = listeners
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._listening = False
        self._last_exhausted = -math.inf

    def resume(self) -> None:
        self._timer = None
        if not self._listening:
            self._listening = True
            for listener in self._listeners:
                family = int(listener.family)
                self._loop.add_reader(listener.fileno(), self._on_readable, listener, family)

    def pause(self, seconds: float | None = None) -> None:
        if self._listening:
            self._listening = False
            for listener in self._listeners:
                self._loop.remove_reader(listener.fileno())
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if seconds is None else self._loop.call_later(seconds, self.resume)

    def close(self) -> None:
        self.pause()
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener.close()

    def take_queued(self) -> bool:
        """Returns False if there were not descriptors for them all."""
        for listener in self._listeners:
            self._accept(listener, int(listener.family), BACKLOG)
        ran_short = self._loop.time() - self._last_exhausted < RETRY_AFTER
        self.pause()
        return not (ran_short and any(map(count_queued, self._listeners)))

    def complain_of_no_room(self) -> None:
        if self._loop.time() - self._last_exhausted > COMPLAIN_EVERY:
            log.warning(
                "Cannot accept connections for now: Too many open files (the limit is %d "
                "descriptors). Raise the hard limit, with ulimit -n or LimitNOFILE.",
                descriptor_limit(),
            )
        self._last_exhausted = self._loop.time()

    def _on_readable(self, listener: socket.socket, family: int) -> None:
        self._accept(listener, family, BATCH)

    def _accept(self, listener: socket.socket, family: int, most: int) -> None:
        for _ in range(most):
            try:
                # accept() wraps this in Python that takes longer than the system call.
                fd, peer = listener._accept()  # type: ignore[attr-defined]
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    self._wait_for_room()
                    return
                continue  # The network's error on that one connection.
            self._take(Socket(family, STREAM, 0, fd), peer)

    def _wait_for_room(self) -> None:
        """The listener stays readable, so not pausing would spin. Clients wait in its queue."""
        self.pause(RETRY_AFTER)
        self.complain_of_no_room()
