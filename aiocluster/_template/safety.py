"""Whether a process can be forked into workers that work."""

import contextlib
import json
import os
import socket
import threading
from collections import Counter
from pathlib import Path

from .._os import processes
from .._os.descriptors import open_descriptors
from .._os.inheritance import borrow, databases, helper_pipes

_PF_EXITING = 0x4
# Libraries that notice a new process id, and start their threads again on next use.
_RESTARTED_ON_USE = ("sentry",)


def find_hazard() -> str | None:
    """Why forking this process would give broken workers, if it would."""
    for fd, target in open_descriptors().items():
        if peer := _peer_of(fd, target):
            return f"an open connection to {peer}"
    for path in databases().values():
        return f"the database {path} open"
    for helper in helper_pipes().values():
        return helper
    return find_lost_thread()


def find_lost_thread() -> str | None:
    for thread in _threads_lost_in_fork():
        return f"a running thread ({thread})"
    return None


def _peer_of(fd: int, target: str) -> str | None:
    """Datagram sockets, as for syslog and statsd, carry no replies. A pair has no name."""
    if target.startswith("socket:"):
        with contextlib.suppress(OSError), borrow(fd) as sock:
            if sock.type != socket.SOCK_DGRAM and (peer := sock.getpeername()):
                return f"{peer[0]} port {peer[1]}" if isinstance(peer, tuple) else repr(peer)
    return None


def _threads_lost_in_fork() -> list[str]:
    """Tried for real: numpy ends its threads at a fork, and OpenTelemetry restarts its own."""
    if not _other_threads():
        return []
    reader, writer = os.pipe()
    child = processes.fork(lambda: os.write(writer, json.dumps(_other_threads()).encode()))
    os.close(writer)
    with open(reader, "rb") as pipe:
        restarted = json.loads(pipe.read() or "[]")
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    return list(Counter(_other_threads()) - Counter(restarted))


def _other_threads() -> list[str]:
    """From /proc, because `threading` does not see those that C libraries start."""
    known = {thread.native_id: thread.name for thread in threading.enumerate()}
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            start, _, rest = (task / "stat").read_text().rpartition(")")
            exiting = int(rest.split()[6]) & _PF_EXITING
            if int(task.name) != threading.get_native_id() and not exiting:
                names.append(known.get(int(task.name)) or start.partition("(")[2])
    return [name for name in names if not name.lower().startswith(_RESTARTED_ON_USE)]
