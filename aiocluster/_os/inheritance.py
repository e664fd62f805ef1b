"""What a forked process inherits and must not share: finding it, and cutting it off."""

import contextlib
import fcntl
import gc
import io
import os
import socket
import stat
import subprocess
import sys
from collections.abc import Iterator

from .descriptors import disconnect, open_descriptors


def reseed() -> None:
    if "numpy.random" in sys.modules:  # Unlike `random`, it does not reseed itself in a fork.
        sys.modules["numpy.random"].seed()


def cut_off_parent(*, connections: bool, spare: int) -> None:
    """Let go of the parent's servers and event loops, and perhaps of its connections too."""
    unwanted = {*databases(), *helper_pipes()} if connections else set()
    for fd, target in open_descriptors().items():
        if target in ("anon_inode:[eventpoll]", "anon_inode:[io_uring]"):
            unwanted.add(fd)  # Closing an inherited server would edit the caller's epoll set.
        elif target.startswith("socket:"):
            with borrow(fd) as sock:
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
def borrow(fd: int) -> Iterator[socket.socket]:
    blocking = os.get_blocking(fd)  # socket.setdefaulttimeout() would change it.
    sock = socket.socket(fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()
        os.set_blocking(fd, blocking)


def databases() -> dict[int, str]:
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


def helper_pipes() -> dict[int, str]:
    """Pipes on which helper processes answer. Others, such as a Queue's, are made to be shared."""
    found: dict[int, str] = {}
    pipes = (fd for fd, target in open_descriptors().items() if target.startswith("pipe:"))
    if all(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ASYNC for fd in pipes):  # As our lifeline is.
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


def _mode_of_file(fd: int) -> int | None:
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        return None
    return fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_PATH)
