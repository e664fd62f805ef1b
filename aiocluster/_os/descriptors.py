"""Keeping our descriptors out of forked children.

A copy in a child would hold a port, hide a process's death from its peer, or keep a client
waiting. Close-on-exec covers subprocesses; this covers a plain fork, such as a process pool's.
"""

import contextlib
import os
import resource
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakSet

_MAX_LIMIT = 1 << 20  # Some containers allow a billion, and subprocesses loop over them all.


class File(Protocol):
    def fileno(self) -> int: ...


F = TypeVar("F", bound=File)
T = TypeVar("T")

_private: WeakSet[File] = WeakSet()
_sources: WeakKeyDictionary[Any, Callable[[Any], Iterable[File]]] = WeakKeyDictionary()


def private(file: F) -> F:
    _private.add(file)
    return file


def private_source(owner: T, files_of: Callable[[T], Iterable[File]]) -> None:
    """For files that come and go too fast to be registered one by one."""
    _sources[owner] = files_of


def disconnect(fds: Iterable[int]) -> None:
    """Make descriptors useless without freeing their numbers.

    If they were closed, a stale socket object could write to whatever got the number next.
    """
    if fds := list(fds):
        os.close(fds[0])  # Makes room to open one, even at the limit.
        null = os.open(os.devnull, os.O_RDONLY)
        for fd in fds:
            if fd != null:
                os.dup2(null, fd, inheritable=False)
        if null not in fds:
            os.close(null)


def open_descriptors() -> dict[int, str]:
    """What each descriptor above standard error refers to, as the kernel names it."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # The listing's own.
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return {fd: target for fd, target in found.items() if fd > 2}


def occupy_standard_descriptors() -> None:
    """If one was closed, a client's socket would get its number, and our log."""
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 exists for select(), and would cap our connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_LIMIT)), hard))


def _drop_private() -> None:
    fds = set()
    for file in (*_private, *(file for owner, of in _sources.items() for file in of(owner))):
        with contextlib.suppress(ValueError):  # A closed file raises; a closed socket gives -1.
            fds.add(file.fileno())
    _private.clear()
    _sources.clear()
    disconnect(fds - {-1})


os.register_at_fork(after_in_child=_drop_private)
