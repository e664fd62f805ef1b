"""A small server in the primary, for one question on each connection. No client can stall it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any

from .._os.accepting import Acceptor, Socket
from .._os.descriptors import private
from .._os.listeners import Listeners

MAX_CLIENTS = 64
CLIENT_TIMEOUT = 5.0  # To send its question, and to take each part of the answer.


class Service:
    def __init__(self, listeners: Listeners) -> None:
        self.listeners = listeners
        self._loop = asyncio.get_running_loop()
        self._clients: set[asyncio.Task[None]] = set()
        self._dawdling: dict[Any, None] = {}  # Tasks that wait on their clients, the longest first.
        self._acceptor = Acceptor(listeners.sockets, self._take)
        self._acceptor.resume()

    async def serve(self, client: socket.socket) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        self.listeners.remove_files()
        self._acceptor.close()
        if self._clients:
            await asyncio.wait(self._clients, timeout=0.5)
        for client in self._clients:
            client.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    async def read_until(self, client: socket.socket, end: bytes, most: int) -> bytes:
        """What comes before `end`. More than `most` bytes means that it did not come."""
        data = b""
        async with self._patience():
            while end not in data and len(data) <= most:
                if not (more := await self._loop.sock_recv(client, most)):
                    break
                data += more
        return data.partition(end)[0]

    async def write(self, client: socket.socket, data: bytes) -> None:
        async with self._patience():
            await self._loop.sock_sendall(client, data)

    async def let_it_finish(self, client: socket.socket) -> None:
        """If we closed while it was still sending, it would get an error instead of ours."""
        client.shutdown(socket.SHUT_WR)
        async with self._patience():
            while await self._loop.sock_recv(client, 65536):
                await asyncio.sleep(0)

    @contextlib.asynccontextmanager
    async def _patience(self) -> AsyncIterator[None]:
        self._dawdling[task := asyncio.current_task()] = None
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                yield
        finally:
            self._dawdling.pop(task, None)

    def _take(self, sock: Socket, peer: Any) -> None:
        client = private(socket.socket(sock.family, sock.type, 0, sock.detach()))
        client.setblocking(False)
        task = asyncio.create_task(self._serve(client))
        self._clients.add(task)
        task.add_done_callback(lambda _: self._forget(task, client))
        if len(self._clients) > MAX_CLIENTS and self._dawdling:  # Or they would keep probes out.
            del self._dawdling[slowest := next(iter(self._dawdling))]
            slowest.cancel()
        elif len(self._clients) > MAX_CLIENTS:
            self._acceptor.pause(0.01)

    async def _serve(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):  # It has left, or has stopped reading.
            await self.serve(client)

    def _forget(self, task: asyncio.Task[None], client: socket.socket) -> None:
        self._clients.discard(task)
        client.close()
