"""`async def connected(reader, writer)`: any protocol, on asyncio's own streams."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from .._channel.scoreboard import BEGUN, CONNECTIONS, ENDED
from .._log import log
from .base import Activity, Host, Luggage, Socket
from .tls import Tls
from .wire import Delivery, for_uvloop, reset_on_close

Connected = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[object]]


class StreamsEngine:
    speaks_http = False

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
    is_busy = False

    def __init__(self, connected: Connected, host: Host, sock: Socket, peer: Any) -> None:
        self.sock: Socket = for_uvloop(sock)
        self._host = host
        self._peer = peer
        self._writer: asyncio.StreamWriter | None = None
        self._delivery: Delivery | None = None  # Once the handler has returned.
        host.connections.add(self)
        host.slot[CONNECTIONS] += 1
        host.slot[BEGUN] += 1
        self.task: asyncio.Task[None] | None
        run = self._run(connected)
        self.task = host.loop.create_task(run, name="stream", context=host.context.copy())
        self.task.add_done_callback(self._ended)

    async def _run(self, connected: Connected) -> None:
        loop = self._host.loop
        reader = asyncio.StreamReader(loop=loop)
        protocol = _Protocol(reader, loop=loop)
        tls = self._host.tls and Tls(self._host.tls, protocol)
        plain, _ = await loop.connect_accepted_socket(lambda: tls or protocol, self.sock)  # type: ignore[arg-type]
        writer = self._writer = _Writer(tls or plain, protocol, reader, loop)
        protocol._client_connected_cb = connected  # How start_tls() knows that it is a server's.
        if tls:
            protocol.can_half_close = True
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
            self._delivery = Delivery()
            # A TLS layer, even that of start_tls(), still has its goodbye to say.
            if writer.transport is not plain or plain.get_write_buffer_size():
                with contextlib.suppress(OSError):  # The client has left.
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
        if self._delivery and self._writer and self.sock.fileno() >= 0:
            self._delivery.look(self.sock, self._writer.transport, interval)
            if self._delivery.stalled_for >= self._host.settings.body_timeout:
                self.abort()

    def end_stream(self) -> None:
        assert self.task is not None
        if self._delivery is None:  # Or else its client is still getting the last of it.
            self.task.cancel()

    def abort(self) -> None:
        assert self.task is not None
        if self._writer is not None:
            reset_on_close(self.sock)
            self._writer.transport.abort()
        self.task.cancel()


class _Protocol(asyncio.StreamReaderProtocol):
    _client_connected_cb: Connected | None
    can_half_close = False  # It assumes that no TLS transport can.

    def eof_received(self) -> bool:
        return super().eof_received() or self.can_half_close


class _Writer(asyncio.StreamWriter):
    """As on asyncio's own loop, drain() tells that the client has gone. uvloop's write() raises."""

    _transport: asyncio.Transport
    _protocol: Any
    _reader: Any

    def write(self, data: Any) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def drain(self) -> None:
        if self._protocol._paused or self._reader._exception or self._transport.is_closing():
            await super().drain()

    def writelines(self, data: Any) -> None:
        if not self.is_closing():
            super().writelines(data)

    def write_eof(self) -> None:
        if not self.is_closing():
            super().write_eof()
