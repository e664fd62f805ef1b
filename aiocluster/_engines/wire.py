"""A connection's socket: adopting it, writing to slow readers, timing out and closing."""

import asyncio
import contextlib
import fcntl
import math
import os
import socket
import struct
import termios
from time import monotonic
from typing import IO, Any, cast

import uvloop

from .._channel.scoreboard import CONNECTIONS
from .._log import log
from .base import Host, Socket
from .direct import Direct
from .tls import Tls

_FILE_STEP = 4 * 1024 * 1024  # The most that is sent before other connections get a turn.
_FILE_PROBE = 16 * 1024
_BURST_GAP = 50e-6
_NONBLOCK = int(socket.SOCK_NONBLOCK)


def for_uvloop(bare: Socket) -> socket.socket:
    """It can only take the descriptor from a socket.socket. Any other, it closes twice."""
    return socket.socket(bare.family, bare.type | _NONBLOCK, 0, bare.detach())


def reset_on_close(sock: Socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Delivery:
    """How a client is getting on with what was written. The kernel alone can hold megabytes."""

    def __init__(self) -> None:
        self.unsent = -1
        self.stalled_for = 0.0

    def look(self, sock: Socket, transport: asyncio.WriteTransport, interval: float) -> None:
        [in_kernel] = struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, b"\0\0\0\0"))
        unsent = in_kernel + transport.get_write_buffer_size()
        self.stalled_for = self.stalled_for + interval if unsent == self.unsent else 0.0
        self.unsent = unsent


class Wire(asyncio.Protocol):
    # Slots here and in subclasses: an attribute with a default on its class is slow to read.
    __slots__ = (
        "_corked",
        "_delivery",
        "_flushed",
        "_last_part",
        "_time_left",
        "attaching",
        "host",
        "peername",
        "sock",
        "transport",
        "writing_paused",
    )

    def __init__(self, host: Host, sock: Socket, peer: Any) -> None:
        self.host = host
        self.sock = sock
        self.peername = peer
        self.transport: asyncio.Transport | None = None
        self.attaching: asyncio.Task[None] | None = None
        self.writing_paused = False  # True exactly while some bytes have not reached the kernel.
        self._flushed: asyncio.Event | None = None
        self._delivery: Delivery | None = None
        self._corked = False
        self._last_part = 0.0
        self._time_left = host.settings.header_timeout
        host.slot[CONNECTIONS] += 1

    def attach(self) -> None:
        """Give the socket a real transport, which reads it from then on."""
        if self.attaching is None:
            self.attaching = self.host.loop.create_task(self._attach())

    async def _attach(self) -> None:
        self.sock = for_uvloop(self.sock)
        protocol = Tls(self.host.tls, self) if self.host.tls else self
        try:
            await self.host.loop.connect_accepted_socket(lambda: protocol, self.sock)
        except OSError as error:
            self.sock.close()
            self.connection_lost(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        stand_in, self.transport = self.transport, cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)
        if isinstance(stand_in, Direct):
            stand_in.hand_over(self.transport)
            if self.writing_paused and not self.transport.get_write_buffer_size():
                self.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.transport = None
        self.host.slot[CONNECTIONS] -= 1
        self.writing_paused = False
        if self._flushed is not None:
            self._flushed.set()

    def pause_writing(self) -> None:
        if not self.writing_paused:
            self.writing_paused = True
            self._flushed = asyncio.Event()
            self._delivery = None

    def resume_writing(self) -> None:
        self.writing_paused = False
        assert self._flushed is not None
        self._flushed.set()

    async def flush(self) -> None:
        """Wait until the kernel has everything that was written."""
        if self.writing_paused:
            assert self._flushed is not None
            await self._flushed.wait()
        if self.transport is None:
            raise ConnectionResetError("Connection lost")

    def gather_if_bursting(self) -> None:
        """Before each part of a stream. A packet costs far more than a write, so the kernel packs
        those that come back to back, until the turn ends, they slow down, or 200 ms have passed.
        """
        earlier, self._last_part = self._last_part, monotonic()
        bursting = self._last_part - earlier < _BURST_GAP
        if bursting != self._corked:
            self._cork(bursting)
            if bursting:
                self.host.loop.call_soon(self._cork, False)

    def _cork(self, on: bool) -> None:
        self._corked = on
        if self.transport is not None:
            with contextlib.suppress(OSError):  # A Unix socket has no packets.
                self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, on)

    async def send_file(self, file: int, offset: int, count: int) -> None:
        end = offset + count
        while offset < end:
            await self.flush()
            assert self.transport is not None
            if self.transport.is_closing():
                raise ConnectionResetError("Connection lost")
            if type(self.transport) is Direct:
                self.sock.setblocking(False)
            try:
                sent = os.sendfile(self.sock.fileno(), file, offset, min(end - offset, _FILE_STEP))
                if sent == _FILE_STEP:
                    await asyncio.sleep(0)
            except OSError:
                # The socket is full, and only its transport may wait on it: so give that a little
                # to write. A file that cannot be sent this way goes out whole like this, and a
                # real fault comes up again.
                piece = os.pread(file, min(end - offset, _FILE_PROBE), offset)
                self.transport.write(piece)
                sent = len(piece)
            if not sent:
                raise OSError("The file shrank while it was being sent.")
            offset += sent

    def has_unread_bytes(self) -> bool:
        try:
            return bool(self.sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError:
            return False

    def reset(self) -> None:
        """Close with a reset. A plain close can pass for the end of a body."""
        if self.transport is not None:
            reset_on_close(self.sock)
            self.transport.abort()

    def tick(self, interval: float) -> None:
        if type(self.transport) is Direct:
            self.attach()  # This is taking a while, so it is worth knowing if the client leaves.
        # Ticks are counted and no clock is read: a request pays nothing for its timeouts, and a
        # client is not blamed for time in which our loop was blocked.
        if self.writing_paused:
            self._watch_reader(interval)
        elif self._time_left > 0:
            self._time_left -= interval
        else:
            self._time_left = math.inf
            self.timed_out()

    def timed_out(self) -> None:
        raise NotImplementedError

    def _watch_reader(self, interval: float) -> bool:
        """Returns whether the client has yet to get some of what was written."""
        delivery = self._delivery = self._delivery or Delivery()
        assert self.transport is not None
        delivery.look(self.sock, self.transport, interval)
        if delivery.unsent and delivery.stalled_for >= self.host.settings.body_timeout:
            log.debug("Dropped %s, which had stopped reading.", self.peername)
            self.reset()
        return delivery.unsent > 0


class Loop(uvloop.Loop):
    """uvloop, with the sendfile() that it lacks."""

    async def sendfile(
        self,
        transport: asyncio.BaseTransport,
        file: IO[bytes],
        offset: int = 0,
        count: int | None = None,
        *,
        fallback: bool = True,
    ) -> int:
        wire = transport.get_protocol()
        if wire is None:
            raise ConnectionResetError("Connection lost")
        if not isinstance(wire, Wire) or wire.host.tls:
            raise NotImplementedError
        if count is None:
            count = os.fstat(file.fileno()).st_size - offset
        await wire.send_file(file.fileno(), offset, count)
        return count
