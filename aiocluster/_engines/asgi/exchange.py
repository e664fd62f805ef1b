"""One HTTP request and its response: the app's `receive` and `send`."""

from __future__ import annotations

import asyncio
import contextlib
from io import FileIO
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..._log import log
from ..base import Activity
from ..framing import Data, date_line
from . import heads

if TYPE_CHECKING:
    from .connection import AsgiConnection

Event = dict[str, Any]

MAX_UNREAD_BYTES = 512 * 1024  # Past it, reading pauses.
ITEM_OVERHEAD = 256  # Counted against that for each part or message.
UNHEARD_LIMIT = 10.0  # Seconds that an app may go on streaming to a client that has gone.
_MAX_JOINED_BYTES = 64 * 1024  # A larger body is not worth copying to save a buffer.
_FILE_PART_BYTES = 256 * 1024
_YIELD_EVERY = 64  # Parts of a stream. A fast client would let it keep the loop to itself.

# How the end of the response's body is shown.
_UNSTARTED, _COUNTED, _CHUNKED, _UNTIL_CLOSE, _BODYLESS = range(5)


class Exchange:
    """It outlives its turn on the connection, and must then leave the connection alone."""

    __slots__ = (
        "_body",
        "_connection",
        "_head",
        "_keep_alive",
        "_left",
        "_method",
        "_mode",
        "_parts",
        "_unheard_since",
        "_unread",
        "_waiters",
        "activity",
        "done",
        "ending",
        "expects",
        "gone",
        "scope",
        "task",
    )

    def __init__(self, connection: AsgiConnection, scope: Event, keep_alive: bool) -> None:
        self.scope = scope
        self.done = False  # The response is over, and the connection has moved on.
        self.gone = False  # No one will read it.
        self.expects = self.ending = False
        self.activity: Activity | None = None
        self.task: asyncio.Task[None] | None = None
        self._connection = connection
        self._keep_alive = keep_alive
        self._body: list[bytes] | None = []  # What the app has yet to read. None after the last.
        self._unread = 0
        self._waiters: tuple[asyncio.Future[None], ...] = ()
        self._head: bytes | None = None  # Until it is written; then empty.
        self._mode = _UNSTARTED
        self._method: str = scope["method"]  # The app may change its scope.
        self._parts = 0
        self._unheard_since = 0.0

    def describe(self) -> str:
        return f"{self.scope.get('method', 'WebSocket')} {self.scope['path']!r}"

    # The request

    def body_received(self, part: Data) -> None:
        if part and self._body is not None:
            self._body.append(bytes(part))
            self._unread += len(part) + ITEM_OVERHEAD
            if self._unread > MAX_UNREAD_BYTES:
                self._set_paused(True)
        if self._waiters:
            self._wake()

    async def receive(self) -> Event:
        connection = self._connection
        while not self.done:
            parts = self._body
            more = connection.body_incomplete
            if parts or (parts is not None and not more):
                # A large part is not worth copying to save an event.
                number = 1 if parts and len(parts[0]) > _MAX_JOINED_BYTES else len(parts)
                body = b"".join(parts[:number])
                del parts[:number]
                self._unread -= len(body) + number * ITEM_OVERHEAD
                if not (more := more or bool(parts)):
                    self._body = None
                if connection.body_paused and not parts:
                    self._set_paused(False)
                return {"type": "http.request", "body": body, "more_body": more}
            if self.gone:
                break
            if self.expects and more and self._head != b"":
                self.expects = False
                connection.send_continue()
            await self._wait()
        return {"type": "http.disconnect"}

    def client_left(self) -> None:
        self.gone = True
        self._wake()

    def cut_short(self, status: int, why: str) -> None:
        """Answer in the app's place, if the client has seen nothing of its response."""
        connection = self._connection
        if not self.gone and self._head != b"":
            connection.refuse(status, why)
        elif not self.gone and self._mode == _UNTIL_CLOSE:
            connection.reset()  # A plain close would pass for the body's end.
        elif not self.gone:
            connection.close()
        self.client_left()

    # The response

    async def send(self, event: Event) -> None:
        kind, mode = event["type"], self._mode
        if kind == "http.response.start" and mode == _UNSTARTED and not self.done:
            self._start((event["status"], *event.get("headers", ())))
        elif kind == "http.response.body" and mode != _UNSTARTED and not self.done:
            if event.get("more_body"):
                await self._stream(event.get("body", b""))
            else:
                self._end(event.get("body", b""))
        elif kind == "http.response.pathsend" and mode != _UNSTARTED and not self.done:
            with open(event["path"], "rb", buffering=0) as file:
                await self._send_file(file)
        else:
            when = "after" if self.done else "before" if mode == _UNSTARTED else "during"
            raise RuntimeError(f"The app sent {kind!r} {when} the response, which is out of order.")

    def _start(self, key: tuple[Any, ...]) -> None:
        try:
            known = heads.known.get(key)
        except (TypeError, ValueError):  # It gave lists, which cannot be looked up.
            head, length, dated, closes = heads.make(key, remember=False)
        else:
            head, length, dated, closes = known or heads.make(key, remember=True)
        scope = self.scope
        self._connection.status = status = key[0]
        keep_alive = (
            self._keep_alive and not closes and self._connection.may_keep_alive(self.expects)
        )
        if status == 204 or status == 304 or self._method == "HEAD":
            self._mode = _BODYLESS
        elif length is not None:
            self._mode, self._left = _COUNTED, length
        elif scope["http_version"] == "1.1":
            self._mode = _CHUNKED
            head += b"transfer-encoding: chunked\r\n"
        else:
            self._mode, keep_alive = _UNTIL_CLOSE, False
        if not keep_alive:
            self._keep_alive = False
            head += b"connection: close\r\n"
        elif scope["http_version"] != "1.1":
            head += b"connection: keep-alive\r\n"
        self._head = (head if dated else head + date_line()) + b"\r\n"
        if self._mode != _COUNTED:
            if self._method == "GET" and b"\ncontent-type: text/event-stream" in head.lower():
                self.activity = Activity.EVENT_STREAM
            # A stream's first part may be long in coming, and its client is waiting for the head.
            self._connection.host.loop.call_soon(self._write_head)

    def _write_head(self) -> None:
        if self._head and not self.done:
            self._write(b"")

    def _frame(self, body: Any, *, last: bool) -> bytes:
        if type(body) is not bytes:
            body = bytes(memoryview(body))  # Its owner may change it while it is waiting.
        if self._mode == _COUNTED:
            left = self._left - len(body)
            if left < 0 or (last and left):
                raise RuntimeError(
                    f"The app sent {'more' if left < 0 else 'less'} than its Content-Length."
                )
            self._left = left
        elif self._mode == _CHUNKED:
            framed = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            return framed + b"0\r\n\r\n" if last else framed
        elif self._mode == _BODYLESS:
            return b""
        return body  # type: ignore[no-any-return]

    def _write(self, data: bytes) -> None:
        head, self._head = self._head, b""
        transport = self._connection.transport
        if transport is None or self.gone:
            return
        if head:
            transport.writelines((head, data))
        else:
            transport.write(data)

    async def _stream(self, body: Any) -> None:
        self._connection.gather_if_bursting()
        self._write(self._frame(body, last=False))
        if self._needs_breath():
            with contextlib.suppress(ConnectionResetError):
                await self._take_breath()
        if self.gone:
            # Frameworks stop on `http.disconnect` and clean up, which raising would skip.
            self._unheard_since = self._unheard_since or monotonic()
            if monotonic() - self._unheard_since > UNHEARD_LIMIT:
                raise ConnectionResetError("The client has gone.")
            await asyncio.sleep(0)

    async def _send_file(self, file: FileIO) -> None:
        connection, last = self._connection, b""
        if self._mode == _COUNTED and self._left <= _MAX_JOINED_BYTES:
            last = file.read(self._left)
        elif self._mode == _COUNTED and not connection.host.tls:
            self._write(b"")
            try:
                await connection.send_file(file.fileno(), 0, self._left)
            except ConnectionError:
                self.client_left()
            self._left = 0
        elif self._mode != _BODYLESS:
            while not self.gone and (part := file.read(self._next_part_size())):
                await self._stream(part)
                await asyncio.sleep(0)
        if self.gone:
            self._leave().finish(False)
        else:
            self._end(last)

    def _next_part_size(self) -> int:
        """A file that has grown since its length was stated is sent as it was."""
        return min(self._left, _FILE_PART_BYTES) if self._mode == _COUNTED else _FILE_PART_BYTES

    def _needs_breath(self) -> bool:
        self._parts += 1
        return self._connection.writing_paused or not self._parts % _YIELD_EVERY

    async def _take_breath(self) -> None:
        await (self._connection.flush() if self._connection.writing_paused else asyncio.sleep(0))

    def _end(self, body: Any) -> None:
        whole = self._mode == _COUNTED and type(body) is bytes and len(body) == self._left
        data = body if whole else self._frame(body, last=True)
        if self._head and len(data) <= _MAX_JOINED_BYTES and not self.gone:
            self._leave().send_whole(self._head + data, self._keep_alive)
        else:
            self._write(data)
            self._leave().finish(self._keep_alive)

    def _log_unless_expected(self, error: BaseException | None) -> None:
        assert self.task is not None
        cancelled = isinstance(error, asyncio.CancelledError) and self.task.cancelling()
        if error is not None and not (cancelled or (self.gone and _is_about_leaving(error))):
            log.error("Error handling %s", self.describe(), exc_info=error)

    def app_ended(self, error: BaseException | None) -> None:
        self._log_unless_expected(error)
        if self.done:
            return
        if self.ending and self._mode in (_CHUNKED, _UNTIL_CLOSE):
            self._keep_alive = False
            self._end(b"")
            return
        if error is None and not self.gone:
            log.error("The app returned without finishing its response to %s.", self.describe())
        self.cut_short(500, "the app failed")
        self._leave().finish(False)

    def say_goodbye(self, code: int) -> None:
        """Only a WebSocket can."""

    def _leave(self) -> AsgiConnection:
        connection = self._connection
        self.done = True
        connection.exchange = None
        connection.body_wanted = False
        if connection.body_paused:
            self._set_paused(False)
        if self._waiters:
            self._wake()
        return connection

    def _set_paused(self, paused: bool) -> None:
        self._connection.body_paused = paused
        self._connection.update_reading()

    def _wait(self) -> asyncio.Future[None]:
        """Until something changes. Each caller has its own, since one may be cancelled."""
        future: asyncio.Future[None] = self._connection.host.loop.create_future()
        if self._waiters:  # Apps poll for a disconnect with a timeout.
            self._waiters = tuple(waiter for waiter in self._waiters if not waiter.done())
        self._waiters += (future,)
        return future

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters = ()


def _is_about_leaving(error: BaseException) -> bool:
    """Frameworks wrap it, or raise their own on being told of the disconnect."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_about_leaving, error.exceptions))
    return isinstance(error, ConnectionError) or "Disconnect" in type(error).__name__
