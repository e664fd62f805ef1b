"""One HTTP/1.1 connection: its limits, timeouts, pipelining, flow control and idleness.

It cuts the input into requests, and gives its adapter's parser one at a time. The next is not
looked at until the kernel has all of the last one's response.
"""

import asyncio
import socket
from asyncio import Task
from math import inf
from time import monotonic
from typing import Any, Final

from .._channel.scoreboard import BEGUN, ENDED
from .._log import log
from .base import Host, Luggage, Socket
from .direct import Direct
from .framing import CHUNKED, HEAD_END, ChunkedBody, Data, Refusal
from .wire import Wire

MAX_HEAD_BYTES = 64 * 1024
MAX_LINE_BYTES = 8190
MAX_HEADERS = 128
MAX_HELD_BYTES = 64 * 1024  # Of pipelined input. Past it, reading pauses.
CLOSE_TIMEOUT = 2.0  # For a client to stop sending, once we have answered and are closing.
WEBSOCKET_CLOSE_TIMEOUT = 10.0  # Its client may have many messages to work through first.

_DONT_WAIT = int(socket.MSG_DONTWAIT)

# What the next bytes from the client are. Plain numbers, since an Enum member is slow to look up.
IDLE: Final = 0  # The start of a request.
HEAD: Final = 1  # More of a head.
BODY: Final = 2
HELD: Final = 3  # Pipelined behind a request that is not yet answered.
TUNNEL: Final = 4  # Another protocol's.
IGNORED: Final = 5  # Of no use, since the connection is closing.
CLOSED: Final = 6
MOVING: Final = 7  # Perhaps another worker's.


class HttpConnection(Wire):
    __slots__ = (
        "_body_left",
        "_buffer",
        "_chunks",
        "_client_finished",
        "_idle_until",
        "_parsed",
        "_phase",
        "_reused",
        "_seasoned",
        "_tunnel_after_body",
        "began",
        "body_fault",
        "body_incomplete",
        "body_paused",
        "body_wanted",
        "first_line",
        "forwarded_for",
        "keep_alive_allowed",
        "max_head_bytes",
        "max_line_bytes",
        "status",
        "task",
    )

    wants_chunks_decoded = False  # Or else `parse_body` gets them as they came.

    def __init__(
        self, host: Host, sock: Socket, peer: Any, max_line_bytes: int, max_head_bytes: int
    ) -> None:
        Wire.__init__(self, host, sock, peer)
        self.max_line_bytes = max_line_bytes
        self.max_head_bytes = max_head_bytes
        self.task: asyncio.Task[None] | None = None  # The handler's.
        self.keep_alive_allowed = True
        self.body_paused = False  # The app has more of the body than it has read.
        self.body_incomplete = False  # Its rest is still to come, or never came.
        self.body_fault: Refusal | None = None
        self.status = 0  # Of the response, for the metrics and the log.
        self.forwarded_for: str | None = None
        self.began = 0.0
        self.first_line: Data = b""
        self._phase = IDLE
        self._buffer = bytearray()
        self._parsed = 0  # How much of the head in the buffer the parser has seen.
        self._tunnel_after_body = False
        self._client_finished = False
        self._reused = self._seasoned = False  # It has outlived a request, and a tick.
        self._idle_until = inf  # Set by a move, until its next request.
        host.connections.add(self)  # type: ignore[arg-type]  # It is a MovableConnection.

    def open(self, luggage: Luggage | None) -> None:
        """The first request has often arrived already, so read it without waiting a turn."""
        if self.host.tls:
            self.attach()
            return
        try:
            data = self.sock.recv(MAX_HELD_BYTES, _DONT_WAIT)
        except OSError:
            data = b""
        if luggage is not None:
            self._reused = self._seasoned = True
            data = luggage.unread + data
            self._idle_until = luggage.idle_until
            self._time_left = luggage.idle_until - monotonic()
        # Only a guess, and either way is right for any request. Proxies often send these.
        one_request = data.find(b"onnection: close") > 0 or data.find(b" HTTP/1.0\r") > 0
        if one_request and not data.startswith(b"CON"):
            self.transport = Direct(self)
            self.data_received(data)
            if self._phase != HELD:
                self.attach()
        else:
            if data:
                self._phase = HEAD
                self._buffer += data
            self.attach()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        unread = self.transport is None and self._buffer
        Wire.connection_made(self, transport)
        if unread:
            self._phase = IDLE
            self._read_buffer()

    # What subclasses provide

    def parse_head(self, head: bytes) -> int:
        """Parse the rest of a head, and return its body's length or CHUNKED. May refuse."""
        raise NotImplementedError

    def parse_part_of_head(self, part: bytes) -> None:
        """So that garbage is refused at once, and not when its time is up."""
        raise NotImplementedError

    def parse_body(self, part: Data) -> None:
        raise NotImplementedError

    def fail_body(self, error: Exception) -> None:
        """The rest of the body will not come: raise `error` in whoever reads it."""
        raise NotImplementedError

    def tunnel_received(self, data: Data) -> None:
        raise NotImplementedError

    async def respond(self) -> None:
        """Answer the request that was parsed last, and end in `send_whole` or `finish`.

        Its first step takes one off `host.outbox.unstarted`.
        """
        raise NotImplementedError

    def move_if_idle(self) -> bool:
        raise NotImplementedError

    # Input

    def data_received(self, data: bytes) -> None:
        phase = self._phase
        if phase == IDLE:
            end = data.find(HEAD_END) + 4
            # Nearly always a whole head, with no blank line before it.
            if 4 < end <= self.max_head_bytes and data[0] > 13:
                if (end := self._begin(data, 0, end)) < len(data):
                    self._hold(data[end:])
                return
        if phase <= HEAD:
            self._buffer += data
            self._read_buffer()
        elif phase == BODY:
            self._continue_body(data)
        else:
            self._hold(data)

    def _read_buffer(self) -> None:
        buffer, parsed = self._buffer, self._parsed
        if not parsed:
            if buffer.startswith((b"\r", b"\n")):  # Blank lines between requests are allowed.
                buffer[:] = buffer.lstrip(b"\r\n")
            if not buffer:
                return
            self._phase = HEAD
            self._time_left = self.host.settings.header_timeout
        end = buffer.find(HEAD_END, max(parsed - 3, 0), self.max_head_bytes) + 4
        if end > 3:
            self._parsed = 0
            del buffer[: self._begin(buffer, parsed, end)]
            return
        self._parsed = len(buffer)
        try:
            self.parse_part_of_head(bytes(buffer[parsed : self.max_head_bytes]))
            if len(buffer) >= self.max_head_bytes:
                raise Refusal(431, "the request's head is too large")
        except Refusal as refusal:
            self._refuse(refusal, buffer)

    def _begin(self, data: Data, start: int, end: int) -> int:
        """Start the request whose head ends at `end`. Returns where its bytes in `data` end."""
        self._time_left = self._idle_until = inf
        self._phase = HELD
        host = self.host
        if host.meter is not None:
            self.began = monotonic()
            if host.meter.logs:
                self.first_line = data[: data.find(b"\r")]
        try:
            if length := self.parse_head(data[start:end]):  # type: ignore[arg-type]
                self._phase = BODY
                self.body_wanted = True  # Until the adapter says otherwise.
                self._body_left = length
                self._chunks = ChunkedBody() if length == CHUNKED else None
                end = self._take_body(data, end)
        except Refusal as refusal:
            self._refuse(refusal, data)
            return len(data)
        host.slot[BEGUN] += 1
        host.outbox.unstarted += 1
        # Not a copy of the current context, which may be that of the request before.
        if host.loop.get_task_factory() is None:  # The name saves formatting a new one.
            self.task = Task(
                self.respond(), loop=host.loop, name="request", context=host.context.copy()
            )
        else:
            self.task = host.loop.create_task(self._respond_in_turn(), context=host.context.copy())
        return end

    async def _respond_in_turn(self) -> None:
        if self.task is None:  # The app's task factory is eager, and we are still inside `_begin`.
            await asyncio.sleep(0)
        await self.respond()

    def _take_body(self, data: Data, start: int) -> int:
        if self._chunks is None:
            end = start + self._body_left
            if not (done := end <= len(data)):
                end = len(data)
                self._body_left -= end - start
        else:
            end = self._chunks.scan(data, start)
            done = self._chunks.done
        self.body_incomplete = not done
        if self.body_wanted:  # An unwanted body gets body_timeout for all of its rest.
            self._time_left = inf if done else self.host.settings.body_timeout
            if self._chunks is not None and self.wants_chunks_decoded:
                self.parse_body(b"".join([data[a:b] for a, b in self._chunks.spans]))
            else:
                self.parse_body(data[start:end])
        if done:
            self._phase = TUNNEL if self._tunnel_after_body else HELD
        return end

    def _continue_body(self, data: bytes) -> None:
        try:
            end = self._take_body(data, 0)
        except Refusal as refusal:
            self.abandon_body(refusal)
            return
        if end < len(data):
            self._hold(data[end:])
        if self.task is None and self._phase == HELD:
            self._next_request()

    def abandon_body(self, refusal: Refusal) -> None:
        self._phase = IGNORED
        self._time_left = inf
        self.keep_alive_allowed = False
        if self.task is None:
            self.close()
        else:
            self.body_fault = refusal
            self.fail_body(refusal)

    def _hold(self, data: bytes) -> None:
        if self._phase == TUNNEL:
            self.tunnel_received(data)
        elif self._phase == HELD:
            self._buffer += data
            self.update_reading()

    def start_tunnel(self) -> None:
        """What follows this request belongs to another protocol."""
        self.keep_alive_allowed = False
        self._tunnel_after_body = True
        if self._phase == HELD:
            self._phase = TUNNEL
            early, self._buffer = self._buffer, bytearray()
            if early:
                self.tunnel_received(early)
            self.update_reading()

    def update_reading(self) -> None:
        if self.transport is None or self._phase == MOVING:
            return
        # To be moved, a connection must work off what it holds.
        most = MAX_HELD_BYTES if self.host.mover is None else 1
        if self.body_paused or (self._phase == HELD and len(self._buffer) >= most):
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()
            if self._phase == BODY:
                self._time_left = self.host.settings.body_timeout

    def send_continue(self) -> None:
        if self.transport is not None:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def may_keep_alive(self, awaits_continue: bool) -> bool:
        """For a response's head to say."""
        return (
            self.keep_alive_allowed
            and not (self.host.closing and not self._buffer)  # Pipelined requests have begun.
            # A client that asked first may now never send its body, and we could not tell.
            and not (awaits_continue and self.body_incomplete)
        )

    def eof_received(self) -> bool:
        """A client that stops sending has gone, unless it is owed answers to pipelined requests."""
        # Each resume_reading() finds the end again.
        owed = self._client_finished or bool(self._buffer.strip(b"\r\n"))
        self._client_finished = True
        if owed and self._phase == HELD:
            self._time_left = self.host.settings.body_timeout  # It may have gone all the same.
            return True
        return False

    # Between requests

    def send_whole(self, response: bytes, keep_alive: bool) -> None:
        """Write a complete response, and finish."""
        if keep_alive:
            self.host.outbox.send(self, response)
            return
        if type(self.transport) is Direct:
            self.transport.write(response, last=True)
        elif self.transport is not None:
            self.transport.write(response)
        self.finish(False)

    def finish(self, keep_alive: bool) -> None:
        """The handler has returned, and its response is written."""
        self.task = None
        host = self.host
        host.slot[ENDED] = ended = host.slot[ENDED] + 1
        if ended == host.request_limit:
            host.on_request_limit()
        if host.meter is not None:
            host.meter.count(self)
        phase = self._phase
        if phase == HELD and keep_alive and self.keep_alive_allowed:
            self._next_request()
        elif phase == CLOSED:
            host.connections.discard(self)
        elif phase == BODY and keep_alive and self.keep_alive_allowed:
            self.update_reading()
        else:
            self.close()

    def _next_request(self) -> None:
        if self.writing_paused:
            return
        if self.attaching is None:
            self.attach()
        self._phase = IDLE
        self._reused = True
        host = self.host
        self._time_left = host.settings.keepalive_timeout
        if host.mover is not None and self.move_if_idle():
            return
        if self._buffer:
            self._read_buffer()
            if self._client_finished and not (self._phase == HELD and self.task):
                self.close()
            else:
                self.update_reading()
        elif self._client_finished:
            self.close()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.task is None and self._phase == HELD:
            self._next_request()

    # Ending

    def refuse(self, status: int, why: str) -> None:
        self._refuse(Refusal(status, why))

    def _refuse(self, refusal: Refusal, head: Data = b"") -> None:
        if refusal.status == 431 and head and head.find(b"\n", 0, self.max_line_bytes) < 0:
            refusal = Refusal(414, "the request's first line is too long")
        log.debug("Refused a request from %s with %d: %s.", self.peername, refusal.status, refusal)
        if self.transport is not None:
            self.transport.write(refusal.response())
        self.status = refusal.status
        if self.task is None and self.host.meter is not None:
            self.began = monotonic()
            self.host.meter.count(self)
        self._phase = IGNORED
        self.close()

    def close(self) -> None:
        """Close once everything is written.

        Closing a socket that has unread input resets it, and the client may lose our answer. So
        if more may come, we close our side alone, and read on until the client closes too.
        """
        transport = self.transport
        if transport is None or transport.is_closing():
            return
        more_may_come = self._phase > HELD or self._phase in (HEAD, BODY) or self._buffer
        # Many clients read no answer until they have sent all of their body.
        if self._phase == BODY:
            self._time_left = self.host.settings.body_timeout
        elif self._phase != IGNORED or self._time_left == inf:
            self._time_left = WEBSOCKET_CLOSE_TIMEOUT if self._phase == TUNNEL else CLOSE_TIMEOUT
        self._phase = IGNORED
        if transport.get_protocol() is not self:  # The app gave it to a protocol of its own.
            transport.close()
            self.connection_lost(None)
        elif more_may_come and not self._client_finished:
            self._buffer.clear()
            transport.write_eof()
            transport.resume_reading()
        else:
            transport.close()

    def close_if_idle(self) -> None:
        if self._phase == IDLE and not self.has_unread_bytes():
            self.close()

    def timed_out(self) -> None:
        if self._phase == IDLE:
            self._time_left = 0  # To come back, if it has no transport yet.
            self.close_if_idle()
        elif self._phase == HEAD:
            self.refuse(408, "the request's head took too long to arrive")
        elif self._phase == BODY:
            if not self.body_paused:
                self.abandon_body(Refusal(408, "the request's body stopped arriving"))
        elif self.transport is None or self.transport.is_closing():
            pass
        elif self._watch_reader(CLOSE_TIMEOUT):  # If we closed, its next byte would reset the rest.
            self._time_left = CLOSE_TIMEOUT
        else:
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        Wire.connection_lost(self, error)
        self._phase = CLOSED
        if self.task is None:
            self.host.connections.discard(self)

    def cancel_handler(self) -> None:
        if self.task is not None:
            # A turn later, since a task that is cancelled before its first step runs no `finally`.
            self.host.loop.call_soon(self.task.cancel)
