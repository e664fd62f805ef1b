"""`async def connected(reader, writer)`: any protocol, on asyncio's own streams."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from .._channel.scoreboard import BEGUN, CONNECTIONS, ENDED
from .._log import log
from .base import Activity, Host, Luggage, Socket
from .tls import Tls
from .wire import reset_on_close

Connected = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[object]]


class StreamsEngine:
    client_speaks_first = False

    def __init__(self, connected: Connected, host: Host) -> None:
        self._connected = connected
        self._host = host

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def announce_drain(self) -> None:
        """Handlers can await `current_worker().draining`."""

    def adopt(self, sock: Socket, peer: Any, luggage: Luggage | None = None) -> None:
        if luggage is None:
            _Stream(self._connected, self._host, sock, peer)
        else:  # From before a reload that changed the protocol.
            sock.close()


class _Stream:
    """We know nothing of its protocol, so it is never idle, never times out and never moves."""

    activity = Activity.STREAM

    def __init__(self, connected: Connected, host: Host, sock: Socket, peer: Any) -> None:
        self.sock: Socket = socket.socket(sock.family, sock.type, 0, sock.detach())
        self.sock.setblocking(False)
        self._host = host
        self._peer = peer
        self._writer: asyncio.StreamWriter | None = None
        host.connections.add(self)
        host.slot[CONNECTIONS] += 1
        host.slot[BEGUN] += 1
        self.task: asyncio.Task[None] | None
        self.task = host.loop.create_task(self._run(connected), context=host.context.copy())
        self.task.add_done_callback(self._ended)

    async def _run(self, connected: Connected) -> None:
        loop, reader = self._host.loop, asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        tls = self._host.tls and Tls(self._host.tls, protocol)
        transport, _ = await loop.connect_accepted_socket(lambda: tls or protocol, self.sock)  # type: ignore[arg-type]
        self._writer = writer = asyncio.StreamWriter(tls or transport, protocol, reader, loop)
        if tls:
            await asyncio.wait_for(tls.settled.wait(), self._host.settings.header_timeout)
            if not tls.secure:
                return
        try:
            await connected(reader, writer)
        except (Exception, SystemExit) as error:
            left = isinstance(error, ConnectionError | asyncio.IncompleteReadError)
            if not (left and (reader.at_eof() or writer.is_closing())):
                log.exception("Error handling %s", self.describe())
        finally:
            writer.close()
            with contextlib.suppress(OSError):  # The client has left, or has stopped reading.
                async with asyncio.timeout(self._host.settings.body_timeout):
                    await writer.wait_closed()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if self._writer is None:
            self.sock.close()
        else:
            self._writer.transport.abort()
        if not task.cancelled() and (error := task.exception()):
            log.debug("Lost %s: %r", self.describe(), error)
        host = self._host
        host.connections.discard(self)
        host.slot[CONNECTIONS] -= 1
        host.slot[ENDED] += 1
        if host.slot[ENDED] == host.request_limit:
            host.on_request_limit()

    def describe(self) -> str:
        return f"a stream from {self._peer}"

    def tick(self, interval: float) -> None:
        pass

    def end_stream(self) -> None:
        assert self.task is not None
        self.task.cancel()

    def abort(self) -> None:
        if self._writer is not None:
            reset_on_close(self.sock)
            self._writer.transport.abort()
        self.end_stream()
