"""Control channels: small frames and descriptors, over a Unix socket pair.

SOCK_SEQPACKET keeps each frame whole and with its own descriptors. The sockets are used raw,
because asyncio's transports throw descriptors away.
"""

import asyncio
import errno
import math
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from .._os.descriptors import File, private
from .frames import MAX_FRAME_BYTES, Frame, decode, encode

MAX_FRAME_FDS = 253  # SCM_MAX_FD
_RETRY_AFTER = 0.01
_FRAMES_A_TURN = 8  # Each answer can bring another batch, and those must get served too.
# On a Channel, a large frame goes in parts. Each starts with "+", and the last with a space.
_PART_BYTES, _MORE = MAX_FRAME_BYTES - 1, b"+"
_FD_BYTES = socket.CMSG_SPACE(4 * MAX_FRAME_FDS)
_CLOSE_ON_EXEC, _CUT_SHORT = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)

# None for the descriptors means that some were sent, and that this process had no room for them.
Received = tuple[Frame, list[int] | None]


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(sock: socket.socket, frame: Frame, files: Iterable[File] = ()) -> None:
    _send_bytes(sock, encode(frame), files)


def _send_bytes(sock: socket.socket, data: bytes, files: Iterable[File]) -> None:
    socket.send_fds(sock, [data], [file.fileno() for file in files])


def receive(sock: socket.socket) -> Received | None:
    """The next frame, or None at the channel's end."""
    data, fds = _receive_bytes(sock)
    return (decode(data), fds) if data else None


def _receive_bytes(sock: socket.socket) -> tuple[bytes, list[int] | None]:
    try:
        # Not socket.recv_fds, which ignores its flags and so gives inheritable descriptors.
        data, parts, flags, _ = sock.recvmsg(MAX_FRAME_BYTES, _FD_BYTES, _CLOSE_ON_EXEC)
    except ConnectionResetError:
        # The peer died with frames of ours unread. That is reported once, ahead of its last ones.
        return _receive_bytes(sock)
    fds = memoryview(parts[0][2]).cast("i").tolist() if parts else []
    # At RLIMIT_NOFILE, Linux delivers the bytes and drops the descriptors that do not fit.
    if flags & _CUT_SHORT:
        for fd in fds:
            os.close(fd)
        return data, None
    return data, fds


def _nothing() -> None:
    pass


class Channel:
    """A control channel on the running loop."""

    def __init__(
        self,
        sock: socket.socket,
        on_frame: Callable[[Frame, list[int] | None], None],
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self._sock = private(sock)
        self._on_frame = on_frame
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        # Short by construction: no sender has more than a few frames unanswered for each worker.
        self._unsent: deque[tuple[bytes, Sequence[File], Callable[[], None]]] = deque()
        self._parts: list[bytes] = []
        self._closed = False
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self.read, _FRAMES_A_TURN)

    def send(
        self, frame: Frame, files: Sequence[File] = (), then: Callable[[], None] = _nothing
    ) -> None:
        """Queue a frame. `then` is called once its files are no longer needed for it."""
        idle, data = not self._unsent, encode(frame)
        *parts, last = (data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES))
        self._unsent += ((_MORE + part, (), _nothing) for part in parts)
        self._unsent.append((b" " * bool(parts) + last, files, then))
        if idle:
            self._write()

    def read(self, most: float = math.inf) -> None:
        """Handle the frames that have arrived."""
        while not self._closed and (most := most - 1) >= 0:
            try:
                data, fds = _receive_bytes(self._sock)
            except BlockingIOError:
                return
            if not data:
                self.close()
                self._on_end()
            elif data.startswith(_MORE):
                self._parts.append(data[1:])
            else:
                if self._parts:
                    data, self._parts = b"".join([*self._parts, data[1:]]), []
                self._on_frame(decode(data), fds)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._sock.fileno())
            self._sock.close()
            self._write()

    def _write(self) -> None:
        while self._unsent:
            data, files, then = self._unsent[0]
            try:
                _send_bytes(self._sock, data, files)
            except OSError as error:
                # No event tells when this user's descriptors in flight have become fewer.
                if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS, errno.ENOBUFS, errno.ENOMEM):
                    self._loop.call_later(_RETRY_AFTER, self._write)
                    return
                # Otherwise the peer has gone, which reading finds out, or a file was closed.
            self._unsent.popleft()
            then()
