"""The listening sockets, which the primary opens once and keeps until it stops."""

import contextlib
import errno
import os
import select
import socket
import stat
import sys

from .._errors import ListenError
from .._settings.values import Address
from .descriptors import private

BACKLOG = 65535  # The kernel lowers it to net.core.somaxconn.
MAX_LISTENERS = 253  # The most descriptors that one message can carry.
_QUEUE_GUESS = 8

_REMEDIES = {
    errno.EADDRINUSE: "Stop the program that is using it, or choose another address.",
    errno.EACCES: "Choose a port above 1023 or a directory that this user can write to.",
    errno.EADDRNOTAVAIL: "Choose an address of this machine, or 0.0.0.0 for all of them.",
    errno.ENOENT: "Create its directory first.",
}


class Listeners:
    def __init__(self, addresses: list[Address], socket_mode: int | None) -> None:
        self.sockets: list[socket.socket] = []
        self._addresses = addresses
        self._socket_mode = socket_mode
        self._files: dict[str, tuple[int, int]] = {}
        try:
            for address in addresses:
                self._open(address)
            if len(self.sockets) > MAX_LISTENERS:
                raise ListenError(f"Cannot listen on more than {MAX_LISTENERS} addresses.")
        except BaseException:
            self.close()
            self.remove_files()
            raise
        self.bound = [_bound_address(sock) for sock in self.sockets]

    def close(self) -> None:
        for sock in self.sockets:
            sock.close()

    def remove_files(self) -> None:
        for path, identity in self._files.items():
            with contextlib.suppress(OSError):
                if _identity(path) == identity:  # Or else it is a successor's.
                    os.unlink(path)

    def _open(self, address: Address) -> None:
        try:
            if address.kind == "tcp":
                self._open_tcp(address.name, address.number)
            elif address.kind == "unix":
                self._open_unix(address.name)
            else:
                self._inherit(address.number)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            remedy = _REMEDIES.get(getattr(error, "errno", 0), "Check the address.")
            raise ListenError(f"Cannot listen on {spell(address)}: {cause}. {remedy}") from None

    def _open_tcp(self, host: str, port: int) -> None:
        """A name such as localhost can have several addresses. All get the same port."""
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        targets = dict.fromkeys((family, where) for family, _, _, _, where in found)
        missing = []
        for family, where in targets:
            try:
                port = self._bind_tcp(family, (where[0], port, *where[2:]))
            except OSError as error:
                missing.append(error)
                absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                if not absent or len(missing) == len(targets):
                    raise

    def _bind_tcp(self, family: int, where: tuple[object, ...]) -> int:
        sock = socket.socket(family)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # Connections inherit both. The first finds the vanished clients of quiet WebSockets.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if family == socket.AF_INET6:
                # "::" takes IPv4 too, unless that has its own listener on the port.
                separate = any(
                    other.kind == "tcp" and ":" not in other.name and other.number == where[1] != 0
                    for other in self._addresses
                )
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, separate)
            sock.bind(where)
            sock.listen(BACKLOG)
        except OSError:
            sock.close()
            raise
        self._keep(sock)
        return int(sock.getsockname()[1])

    def _open_unix(self, path: str) -> None:
        _remove_if_stale(path)
        sock = self._keep(socket.socket(socket.AF_UNIX))
        sock.bind(path)
        self._files[os.path.abspath(path)] = _identity(path)
        if self._socket_mode is not None:
            os.chmod(path, self._socket_mode)  # No one can connect before listen().
        sock.listen(BACKLOG)

    def _inherit(self, fd: int) -> None:
        given = socket.socket(fileno=fd)
        try:
            sock = self._keep(given.dup())
        finally:
            given.detach()  # The original stays its owner's.
        if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            raise OSError("it is not a listening socket")

    def _keep(self, sock: socket.socket) -> socket.socket:
        sock.setblocking(False)
        self.sockets.append(private(sock))
        return sock


def count_queued(listener: socket.socket) -> int:
    """Connections that are waiting to be accepted. Only TCP tells, so for others it is a guess."""
    try:
        info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 28)
    except OSError:
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        return _QUEUE_GUESS if poll.poll(0) else 0
    return int.from_bytes(info[24:], sys.byteorder)  # A listener's `tcpi_unacked`.


def spell(address: Address) -> str:
    """The address as the `bind` setting takes it."""
    if address.kind == "tcp":
        host = f"[{address.name}]" if ":" in address.name else address.name
        return f"{host}:{address.number}"
    return f"{address.kind}:{address.name or address.number}"


def _bound_address(sock: socket.socket) -> Address:
    where = sock.getsockname()
    if sock.family == socket.AF_UNIX:
        return Address("unix", os.fsdecode(where), 0)
    return Address("tcp", where[0], where[1])


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_mtime_ns  # Inode numbers alone are reused at once.


def _remove_if_stale(path: str) -> None:
    """A primary that was killed leaves its file. Nothing answers on that one."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError("a file that is not a socket has that name")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
