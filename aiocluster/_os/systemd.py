"""What systemd passes to a service, and what it wants to hear. See sd_listen_fds and sd_notify."""

import contextlib
import os
import socket

from .._settings.values import Address

_FIRST_FD = 3


def take_sockets() -> list[Address]:
    """Only once, and only in the process that they were meant for."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    del os.environ["LISTEN_PID"]
    fds = range(_FIRST_FD, _FIRST_FD + int(os.environ.get("LISTEN_FDS", "0")))
    return [Address("fd", "", fd) for fd in fds]


def notify(*lines: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        address = "\0" + path[1:] if path.startswith("@") else path
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(1)
            sock.sendto("\n".join(lines).encode(errors="replace"), address)


def watchdog_interval() -> float | None:
    """How often to say that we are alive."""
    if os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return None
    return int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6 / 3 or None
