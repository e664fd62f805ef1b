"""What joins an end of the bus to the hub: a socket, or in the same process a plain call."""

import asyncio
import os
import select
import socket
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

from .._os.descriptors import private
from .codec import Decoder, Envelope, pack

_READ_BYTES = 64 * 1024
# A long turn is not waited out, so that the peer can work on the first lines meanwhile.
_FIRST_WRITE_BYTES = 512
_WRITE_BYTES = 64 * 1024
_MAX_UNSENT_BYTES = 16 * 1024 * 1024
_HUB_PATIENCE = 0.5
_STAY_AWAKE = 100e-6

Receive = Callable[[Sequence[Envelope]], None]


class Link(Protocol):
    @property
    def unsent(self) -> bytes | bytearray: ...

    def write(self, line: bytes) -> None: ...

    def put(self, *envelopes: Envelope) -> None: ...

    def expect_answer(self) -> None: ...

    def read(self) -> None:
        """Take in what has arrived, without waiting for the loop to notice it."""

    def close(self) -> None: ...


class Loopback:
    unsent = b""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive

    def write(self, line: bytes) -> None:
        self._receive(Decoder().feed(line))

    def put(self, *envelopes: Envelope) -> None:
        self._receive(envelopes)

    def expect_answer(self) -> None:
        pass

    def read(self) -> None:
        pass

    def close(self) -> None:
        pass


class SocketLink:
    """A turn's first line leaves at once, for latency. The rest leave together, for throughput."""

    def __init__(
        self,
        sock: socket.socket,
        receive: Receive,
        on_end: Callable[[], None] = lambda: None,
        *,
        in_hub: bool = False,
    ) -> None:
        self.unsent = bytearray()
        self._sock = private(sock)
        self._receive = receive
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._decoder = Decoder(parses_bulk=not in_hub)
        self._in_hub = in_hub
        self._closed = self._corked = self._blocked = self._stalled = False
        self._write_at = _FIRST_WRITE_BYTES
        self._awake_until = 0.0
        self._naps = self._misses = 0
        sock.setblocking(False)
        self.listen()

    def listen(self) -> None:
        """What is read from now on is handled in the current context."""
        if not self._closed:
            self._loop.add_reader(self._sock.fileno(), self._read)

    def write(self, line: bytes | bytearray) -> None:
        unsent = self.unsent
        unsent += line
        if not self._corked:
            self._corked = True
            self._write_at = _FIRST_WRITE_BYTES
            self.flush()
            self._loop.call_soon(self._uncork)
        elif len(unsent) >= self._write_at and not self._blocked:
            self._write_at = min(self._write_at * 2, _WRITE_BYTES)
            self.flush()
        if self._blocked and len(unsent) > _MAX_UNSENT_BYTES and not self._in_hub:
            self._wait_for_hub()

    def _wait_for_hub(self) -> None:
        """Replies need no credit, and one turn can make more than our memory holds.

        The hub never stops reading, so this is brief. If it is paused, we go on without it.
        """
        poll = select.poll()
        poll.register(self._sock, select.POLLOUT)
        while len(self.unsent) > _MAX_UNSENT_BYTES and not self._stalled:
            if poll.poll(_HUB_PATIENCE * 1000):
                self.flush()
            else:
                self._stalled = True

    def put(self, *envelopes: Envelope) -> None:
        lines = bytearray()
        for envelope in envelopes:  # Not join(): each of orjson's results holds a large buffer.
            lines += pack(envelope)
        self.write(lines)

    def expect_answer(self) -> None:
        """Keep the loop turning for a moment: waking from sleep takes longer than the answer.

        The loop goes on with all its other work meanwhile, and any other process goes first.
        """
        if self._naps:
            self._naps -= 1
        elif not self._awake_until:
            self._awake_until = monotonic() + _STAY_AWAKE

    def _stay_awake(self) -> None:
        if not self._awake_until:
            self._misses = 0
        elif monotonic() < self._awake_until:
            os.sched_yield()
            self._loop.call_soon(self._stay_awake)
        else:  # Answers are slow just now. Try again ever more rarely.
            self._awake_until = 0.0
            self._naps = 2**self._misses
            self._misses = min(self._misses + 1, 8)

    def read(self) -> None:
        for _ in range(64):  # More than the kernel holds, and a limit if the peer keeps writing.
            if not self._read():
                return

    def close(self) -> None:
        if not self._closed:
            self._closed, self._blocked = True, False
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
        self._awake_until = 0.0
        if not data:
            self.close()
        elif envelopes := self._decoder.feed(data):
            self._receive(envelopes)
        return bool(data)

    def _uncork(self) -> None:
        self._corked = False
        if self.unsent:
            self.flush()
        if self._awake_until:
            self._stay_awake()

    def flush(self) -> None:
        try:
            del self.unsent[: self._sock.send(self.unsent)]
            self._stalled = False
        except BlockingIOError:
            pass
        except OSError:  # The peer has gone. What it sent before that is still to be read.
            self.unsent.clear()
        if bool(self.unsent) != self._blocked and not self._closed:
            self._blocked = not self._blocked
            if self._blocked:
                self._loop.add_writer(self._sock.fileno(), self.flush)
            else:
                self._loop.remove_writer(self._sock.fileno())
