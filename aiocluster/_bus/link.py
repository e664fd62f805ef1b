"""What joins an end of the bus to the hub: a socket, or in the same process a plain call."""

import asyncio
import socket
from collections.abc import Callable
from typing import Protocol

import orjson

from .._os.descriptors import private
from .codec import Decoder, Envelope, pack

_READ_BYTES = 64 * 1024
_WRITE_BYTES = 64 * 1024  # Written without waiting for the turn to end, so the peer can start.

Receive = Callable[[list[Envelope]], None]


class Wire(Protocol):
    @property
    def unsent(self) -> bytes | bytearray: ...

    def write(self, line: bytes) -> None: ...

    def put(self, envelope: Envelope) -> None: ...

    def read(self) -> None:
        """Take in what has arrived, without waiting for the loop to notice it."""

    def close(self) -> None: ...


class Loopback:
    unsent = b""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive

    def write(self, line: bytes) -> None:
        self._receive([orjson.loads(line)])

    def put(self, envelope: Envelope) -> None:
        self._receive([envelope])

    def read(self) -> None:
        pass

    def close(self) -> None:
        pass


class Link:
    """A turn's first line leaves at once, for latency. The rest leave together, for throughput."""

    def __init__(
        self, sock: socket.socket, receive: Receive, on_end: Callable[[], None] = lambda: None
    ) -> None:
        self.unsent = bytearray()
        self._sock = private(sock)
        self._receive = receive
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._decoder = Decoder()
        self._closed = self._corked = self._blocked = False
        sock.setblocking(False)
        self.listen()

    def listen(self) -> None:
        """What is read from now on is handled in the current context."""
        if not self._closed:
            self._loop.add_reader(self._sock.fileno(), self._read)

    def write(self, line: bytes) -> None:
        unsent = self.unsent
        unsent += line
        if not self._corked:
            self._corked = True
            self._send()
            self._loop.call_soon(self._uncork)
        elif len(unsent) >= _WRITE_BYTES and not self._blocked:
            self._send()

    def put(self, envelope: Envelope) -> None:
        self.write(pack(envelope))

    def read(self) -> None:
        for _ in range(64):  # More than the kernel holds, and a limit if the peer keeps writing.
            if not self._read():
                return

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._sock.fileno())
            self._loop.remove_writer(self._sock.fileno())
            self._sock.close()
            self.unsent.clear()
            self._on_end()

    def _read(self) -> bool:
        try:
            data = self._sock.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self.close()
        elif envelopes := self._decoder.feed(data):
            self._receive(envelopes)
        return bool(data)

    def _uncork(self) -> None:
        self._corked = False
        if self.unsent:
            self._send()

    def _send(self) -> None:
        try:
            del self.unsent[: self._sock.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The peer has gone. What it sent before that is still to be read.
            self.unsent.clear()
        if bool(self.unsent) != self._blocked and not self._closed:
            self._blocked = not self._blocked
            if self._blocked:
                self._loop.add_writer(self._sock.fileno(), self._send)
            else:
                self._loop.remove_writer(self._sock.fileno())
