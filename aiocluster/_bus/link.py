"""One end of the bus channel between the primary and a worker."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from .._errors import BusFullError
from .._os.descriptors import private
from .codec import Decoder, Envelope

HIGH_WATER = 1024 * 1024  # Unsent bytes at which senders wait.
FULL_TIMEOUT = 5.0
_READ_BYTES = 64 * 1024


class Link:
    """Lines written in one turn of the loop leave in one system call."""

    def __init__(
        self, sock: socket.socket, peer: str, on_messages: Callable[[list[Envelope]], None]
    ) -> None:
        self.unsent = bytearray()
        self.closed = False
        self._sock = private(sock)
        self._peer = peer
        self._on_messages = on_messages
        self._loop = asyncio.get_running_loop()
        self._decoder = Decoder()
        self._progress = asyncio.Event()
        self._waiting_to_write = False
        sock.setblocking(False)

    def resume_reading(self) -> None:
        if not self.closed:
            self._loop.add_reader(self._sock.fileno(), self._read)

    def pause_reading(self) -> None:
        if not self.closed:
            self._loop.remove_reader(self._sock.fileno())

    def write(self, line: bytes) -> None:
        if not self.closed:
            if not self.unsent:
                self._loop.call_soon(self._flush)
            self.unsent += line

    async def wait_below(self, size: int = HIGH_WATER) -> None:
        while len(self.unsent) >= size:
            self._progress.clear()
            try:
                async with asyncio.timeout(FULL_TIMEOUT):
                    await self._progress.wait()
            except TimeoutError:
                raise BusFullError(
                    f"{self._peer} has taken no message for {FULL_TIMEOUT:g} s. "
                    "Its event loop is blocked, or its handlers cannot keep up."
                ) from None

    def close(self, *, read_rest: bool = False) -> None:
        while read_rest and not self.closed and self._read():
            pass
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._sock.fileno())
            self._loop.remove_writer(self._sock.fileno())
            self._sock.close()
            self.unsent.clear()
            self._progress.set()

    def _read(self) -> bool:
        try:
            data = self._sock.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self.close()
        elif messages := self._decoder.feed(data):
            self._on_messages(messages)
        return bool(data)

    def _flush(self) -> None:
        if self.closed:
            return
        try:
            with contextlib.suppress(BlockingIOError):
                del self.unsent[: self._sock.send(self.unsent)]
                self._progress.set()
        except ConnectionError:  # What the peer sent before it went is still to be read.
            self.unsent.clear()
            self._progress.set()
        if self.unsent and not self._waiting_to_write:
            self._loop.add_writer(self._sock.fileno(), self._flush)
        elif self._waiting_to_write and not self.unsent:
            self._loop.remove_writer(self._sock.fileno())
        self._waiting_to_write = bool(self.unsent)
