"""What forked workers must not share: finding it, and cutting it off."""

import contextlib
import fcntl
import gc
import io
import json
import os
import socket
import stat
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from .._os import processes
from .._os.descriptors import disconnect, open_descriptors

_PF_EXITING = 0x4
# Libraries that notice a new process id, and start their threads again on next use.
_RESTARTED_ON_USE = ("sentry",)


def find_hazard() -> str | None:
    """Why forking this process would give broken workers, if it would."""
    for fd, target in open_descriptors().items():
        if peer := _peer_of(fd, target):
            return f"an open connection to {peer}"
    for path in _databases().values():
        return f"the database {path} open"
    for helper in _helper_pipes().values():
        return helper
    return find_lost_thread()


def find_lost_thread() -> str | None:
    for thread in _threads_lost_in_fork():
        return f"a running thread ({thread})"
    return None


def cut_off_caller(*, connections: bool, spare: int) -> None:
    """In a fork of the program that called serve(): let go of its servers and its event loops."""
    unwanted = {*_databases(), *_helper_pipes()} if connections else set()
    for fd, target in open_descriptors().items():
        if target in ("anon_inode:[eventpoll]", "anon_inode:[io_uring]"):
            unwanted.add(fd)  # Closing an inherited server would edit the caller's epoll set.
        elif target.startswith("socket:"):
            with _borrow(fd) as sock:
                listening = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listening or (connections and sock.type != socket.SOCK_DGRAM):
                    unwanted.add(fd)
    disconnect(unwanted - {spare})


def files_being_read() -> dict[int, int]:
    """The position of each file that is open for reading alone."""
    return {
        fd: os.lseek(fd, 0, os.SEEK_CUR)
        for fd in open_descriptors()
        if _mode_of_file(fd) == os.O_RDONLY
    }


def reopen(files: dict[int, int]) -> None:
    """A fork shares each file's position, so one worker's seek would move another's read."""
    for fd, position in files.items():
        with contextlib.suppress(OSError):
            copy = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(copy, position, os.SEEK_SET)
            os.dup2(copy, fd, inheritable=os.get_inheritable(fd))
            os.close(copy)


@contextlib.contextmanager
def _borrow(fd: int) -> Iterator[socket.socket]:
    blocking = os.get_blocking(fd)  # socket.setdefaulttimeout() would change it.
    sock = socket.socket(fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()
        os.set_blocking(fd, blocking)


def _peer_of(fd: int, target: str) -> str | None:
    """Datagram sockets, as for syslog and statsd, carry no replies. A pair has no name."""
    if target.startswith("socket:"):
        with contextlib.suppress(OSError), _borrow(fd) as sock:
            if sock.type != socket.SOCK_DGRAM and (peer := sock.getpeername()):
                return f"{peer[0]} port {peer[1]}" if isinstance(peer, tuple) else repr(peer)
    return None


def _mode_of_file(fd: int) -> int | None:
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        return None
    return fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_PATH)


def _databases() -> dict[int, str]:
    """Files that a C library, such as SQLite, holds open to both read and write."""
    found = {
        fd: path
        for fd, path in open_descriptors().items()
        if _mode_of_file(fd) == os.O_RDWR
        and not (path.endswith(" (deleted)") or path.startswith("/dev/shm/"))
    }
    if found:
        for file in gc.get_objects():
            if type(file) is io.FileIO and not file.closed:
                found.pop(file.fileno(), None)
    return found


def _helper_pipes() -> dict[int, str]:
    """Pipes on which helper processes answer. Others, such as a Queue's, are made to be shared."""
    found: dict[int, str] = {}
    if not any(target.startswith("pipe:") for target in open_descriptors().values()):
        return found
    pools = sys.modules.get("concurrent.futures.process")
    for helper in gc.get_objects():
        kind = type(helper)  # Not isinstance(), which would wake lazy proxies.
        if issubclass(kind, subprocess.Popen):
            what = "pipes to a subprocess"
            ends = [vars(helper).get(name) for name in ("stdin", "stdout", "stderr")]
        elif pools and issubclass(kind, pools.ProcessPoolExecutor):
            what = "a process pool"
            queues = [vars(helper).get(name) for name in ("_call_queue", "_result_queue")]
            ends = [end for queue in queues if queue for end in (queue._reader, queue._writer)]
        else:
            continue
        found |= {end.fileno(): what for end in ends if end is not None and not end.closed}
    return found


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
