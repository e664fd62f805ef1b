"""Two system calls that Pythons built for old systems, such as conda's, leave out of `os`."""

import os

_SYS_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1


def pidfd_open(pid: int) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _libc("syscall", _SYS_PIDFD_OPEN, pid, 0)


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _libc("memfd_create", name.encode(), _MFD_CLOEXEC)


def _libc(function: str, *arguments: object) -> int:
    import ctypes

    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
