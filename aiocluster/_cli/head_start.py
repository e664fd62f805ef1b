"""Forking the command's first template early, while this is still all but a fresh interpreter.

It then gets ready on another core, as the primary does the same. What both need is imported
first, and so only once.
"""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial

import uvloop  # noqa: F401

from .._bus import worker  # noqa: F401
from .._channel import control, scoreboard  # noqa: F401
from .._os import inheritance, processes
from .._os.descriptors import occupy_standard_descriptors, private


def fork_template(app: str) -> Callable[[socket.socket], int]:
    """Returns what gives it its control channel, and returns its pid. Without one, it ends."""
    occupy_standard_descriptors()
    ours, theirs = socket.socketpair()
    private(ours)
    with theirs:
        pid = processes.fork(partial(_wait_for_channel, theirs, app))

    def hand_over(channel: socket.socket) -> int:
        with ours, contextlib.suppress(ConnectionError):  # The primary will find it dead.
            socket.send_fds(ours, [b"."], [channel.fileno()])
        return pid

    return hand_over


def _wait_for_channel(primary: socket.socket, app: str) -> None:
    os.setsid()
    inheritance.cut_off_parent(connections=False, spare=primary.fileno())  # Sockets passed to it.
    sys.path[:] = map(os.path.realpath, sys.path)  # A link that is switched later is not for us.
    from .._template.entry import run_new
    from .._template.loading import Given

    with primary:
        _, fds, _, _ = socket.recv_fds(primary, 1, 1)
    if fds:
        run_new(fds[0], Given(app, None, None), time.time_ns())
