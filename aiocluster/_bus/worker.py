"""A worker's end of the bus: `aiocluster.bus`."""

import contextlib
import socket

from .._errors import BusFullError, NotInClusterError, WorkerGoneError
from .bus import Bus, Message
from .codec import Envelope, encode
from .link import HIGH_WATER, Link


class WorkerBus(Bus):
    def __init__(self) -> None:
        super().__init__()
        self._link: Link | None = None

    async def _post(self, to: int, type: str, data: object) -> None:
        link = self._link
        if link is None:
            raise NotInClusterError(
                "aiocluster.bus sends only from a running worker. In the primary, use cluster.bus."
            )
        line = encode(to, type, data)
        if len(link.unsent) >= HIGH_WATER:
            await link.wait_below()
        if link.closed:
            raise WorkerGoneError("The primary has gone, and the bus with it.")
        link.write(line)

    def _set_reading(self, reading: bool) -> None:
        assert self._link is not None
        if reading:
            self._link.resume_reading()
        else:
            self._link.pause_reading()

    def _receive(self, envelopes: list[Envelope]) -> None:
        for sender, type, data in envelopes:
            # The primary marks a broadcast by inverting its sender.
            broadcast = sender < 0
            self._deliver(
                Message(type, data, ~sender if broadcast else sender), broadcast=broadcast
            )

    def _connect(self, sock: socket.socket) -> None:
        self._link = Link(sock, "The primary", self._receive)

    def _disconnect(self) -> None:
        self._link = None

    async def _flush(self) -> None:
        assert self._link is not None
        with contextlib.suppress(BusFullError):
            await self._link.wait_below(1)


bus = WorkerBus()
