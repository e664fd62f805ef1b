"""The primary's end of the bus, which also passes messages between workers."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial

import orjson

from .._errors import NotInClusterError, WorkerGoneError
from .bus import EVERY_WORKER, PRIMARY, Bus, Message
from .codec import Envelope, encode, relay
from .link import HIGH_WATER, Link

MAX_BACKLOG = 64 * 1024 * 1024  # Bytes held for one worker on behalf of the others.


class Router(Bus):
    def __init__(self) -> None:
        super().__init__()
        self._links: dict[int, Link] = {}
        # Set while the cluster runs. It is told of a worker that has missed a message.
        self._on_overflow: Callable[[int], None] | None = None

    async def _post(self, to: int, type: str, data: object) -> None:
        if self._on_overflow is None:
            raise NotInClusterError("The cluster is not running, so its bus cannot send.")
        line = encode(~PRIMARY if to == EVERY_WORKER else PRIMARY, type, data)
        if to == PRIMARY:
            message = Message(type, orjson.loads(line)[2], PRIMARY)
            asyncio.get_running_loop().call_soon(self._deliver, message)
            await asyncio.sleep(0)
            return
        for link in self._links_to(to).values():
            if len(link.unsent) >= HIGH_WATER:
                await link.wait_below()
        links = self._links_to(to)
        if not links and to != EVERY_WORKER:
            raise WorkerGoneError(f"There is no worker {to}: it has exited, or never existed.")
        for link in links.values():
            link.write(line)

    def _links_to(self, to: int) -> dict[int, Link]:
        if to == EVERY_WORKER:
            return self._links.copy()
        return {to: self._links[to]} if to in self._links else {}

    def _set_reading(self, reading: bool) -> None:
        for link in self._links.values():
            if reading:
                link.resume_reading()
            else:
                link.pause_reading()

    def _receive(self, sender: int, envelopes: list[Envelope]) -> None:
        for envelope in envelopes:
            to, type, data = envelope
            if to == PRIMARY:
                self._deliver(Message(type, data, sender))
                continue
            links = self._links_to(to)
            if not links and to != EVERY_WORKER:
                self._count_undelivered(type, f"there is no worker {to}")
            line = relay(~sender if to == EVERY_WORKER else sender, envelope)
            for worker, link in links.items():
                if len(link.unsent) < MAX_BACKLOG:
                    link.write(line)
                elif self._on_overflow is not None:
                    self.undelivered += 1
                    self._on_overflow(worker)

    def _attach(self, worker: int, sock: socket.socket) -> None:
        link = self._links[worker] = Link(sock, f"Worker {worker}", partial(self._receive, worker))
        if not self._saturated:
            link.resume_reading()

    def _detach(self, worker: int) -> None:
        if link := self._links.pop(worker, None):
            link.close(read_rest=True)  # Its last words count.
