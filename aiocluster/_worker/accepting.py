"""Our own accept loop. uvloop's takes one connection a turn, and cannot pause."""

import asyncio
import errno
import math
import socket

from .._engines.base import Engine, Socket
from .._log import log
from .._os.descriptors import descriptor_limit, private
from .._os.listeners import BACKLOG

BATCH = 16
RETRY_AFTER = 0.1
COMPLAIN_EVERY = 60.0

# The flag keeps an app's socket.setdefaulttimeout() from making our calls wait.
_STREAM = int(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Acceptor:
    def __init__(self, fds: list[int], engine: Engine) -> None:
        self._listeners = [private(socket.socket(fileno=fd)) for fd in fds]
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._last_exhausted = -math.inf
        for listener in self._listeners:
            listener.setblocking(False)
            if listener.family != socket.AF_UNIX:
                # Wake us when the request is there too, or after a second of silence.
                listener.setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, engine.client_speaks_first
                )
        self._resume()

    def close(self, *, take_queued: bool) -> None:
        """At a stop, those in the kernel's queue have sent requests that no one else will read."""
        self._pause()
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            if take_queued:
                self._accept(listener, int(listener.family), BACKLOG)
            listener.close()

    def _resume(self) -> None:
        for listener in self._listeners:
            self._loop.add_reader(
                listener.fileno(), self._accept, listener, int(listener.family), BATCH
            )

    def _pause(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())

    def _accept(self, listener: socket.socket, family: int, most: int) -> None:
        for _ in range(most):
            try:
                # accept() wraps this in Python that takes longer than the system call.
                fd, peer = listener._accept()  # type: ignore[attr-defined]
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    self._wait_for_room(error)
                    return
                continue  # The network's error on that one connection.
            self._engine.adopt(Socket(family, _STREAM, 0, fd), peer)

    def _wait_for_room(self, error: OSError) -> None:
        """The listener stays readable, so not pausing would spin. Clients wait in its queue."""
        self._pause()
        self._loop.call_later(RETRY_AFTER, self._resume)
        if self._loop.time() - self._last_exhausted > COMPLAIN_EVERY:
            log.warning(
                "Cannot accept connections for now: %s (the limit is %d descriptors). "
                "Raise the hard limit, with ulimit -n or LimitNOFILE.",
                error.strerror,
                descriptor_limit(),
            )
        self._last_exhausted = self._loop.time()
