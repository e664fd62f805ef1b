"""One WebSocket, on the sans-I/O protocol of `websockets`."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from typing import TYPE_CHECKING

from websockets.datastructures import Headers
from websockets.extensions.permessage_deflate import enable_server_permessage_deflate
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from ..base import Activity
from ..framing import Data, Refusal
from . import heads
from .exchange import MAX_UNREAD_BYTES, Event, Exchange

if TYPE_CHECKING:
    from .connection import AsgiConnection

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
PING_EVERY = 20.0  # A client that has sent nothing by the next ping is dropped.

_MESSAGE_OVERHEAD = 256
_PONG = 0x8A
_SLICE = 16 * 1024  # Parsed at a time, since a little compressed input can be a lot of output.
_EXTENSIONS = enable_server_permessage_deflate(None)
_QUIET = logging.Logger(__name__, logging.CRITICAL)  # A client's faults are not ours to log.
_OPEN, _TEXT, _BINARY, _CONTINUATION = State.OPEN, Opcode.TEXT, Opcode.BINARY, Opcode.CONT


class WebSocket(Exchange):
    """Until it is accepted, it is an HTTP exchange whose response is a denial."""

    def __init__(self, connection: AsgiConnection, scope: Event) -> None:
        super().__init__(connection, scope, keep_alive=False)
        # OPEN, because we have parsed the request ourselves.
        self._protocol = ServerProtocol(
            extensions=_EXTENSIONS, state=_OPEN, max_size=MAX_MESSAGE_BYTES, logger=_QUIET
        )
        offered = Headers(
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in scope["headers"]
            if name in (b"connection", b"upgrade") or name.startswith(b"sec-websocket-")
        )
        self._handshake = self._protocol.accept(Request(scope["path"], offered))
        if self._handshake.status_code != 101 or scope["http_version"] != "1.1":
            raise Refusal(400, "the WebSocket handshake is not valid")
        names = ",".join(offered.get_all("sec-websocket-protocol")).split(",")
        del scope["method"]
        scope |= {
            "type": "websocket",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "scheme": "wss" if scope["scheme"] == "https" else "ws",
            "subprotocols": [name.strip() for name in names if name.strip()],
            "extensions": {"websocket.http.response": {}},
        }
        self._inbox: deque[tuple[Event, int]] = deque([({"type": "websocket.connect"}, 0)])
        self._inbox_bytes = 0
        self._unparsed = bytearray()
        self._fragments: tuple[Opcode, bytearray] | None = None
        self._farewell: Event | None = None
        self._accepted = False
        self._heard = True
        self._pinger: asyncio.TimerHandle | None = None

    # From the client

    def body_received(self, part: Data) -> None:
        self._heard = True
        if len(part) <= _SLICE and not self._unparsed:
            self._parse(part)
        else:
            self._unparsed += part
        self._parse_held()

    def _parse_held(self) -> None:
        while self._unparsed and self._inbox_bytes <= MAX_UNREAD_BYTES:
            piece = self._unparsed[:_SLICE]
            del self._unparsed[:_SLICE]
            self._parse(piece)
        full = self._inbox_bytes > MAX_UNREAD_BYTES and not self.gone
        if full != self._connection.body_paused and not self.done:
            self._set_paused(full)

    def _parse(self, data: Data) -> None:
        protocol = self._protocol
        protocol.receive_data(bytes(data))
        for frame in protocol.events_received():
            assert isinstance(frame, Frame)
            opcode, payload = frame.opcode, frame.data
            if opcode is _CONTINUATION and self._fragments is not None:
                opcode, payload = self._fragments
                payload += frame.data
            if opcode is not _TEXT and opcode is not _BINARY:
                continue
            if not frame.fin:
                self._fragments = self._fragments or (opcode, bytearray(payload))
                continue
            self._fragments = None
            try:
                content = (
                    {"text": str(payload, "utf-8")}
                    if opcode is _TEXT
                    else {"bytes": bytes(payload)}
                )
            except UnicodeDecodeError:
                protocol.fail(CloseCode.INVALID_DATA, "the text is not UTF-8")
                break
            self._inbox.append(
                ({"type": "websocket.receive", **content}, size := len(payload) + _MESSAGE_OVERHEAD)
            )
            self._inbox_bytes += size
        self._transmit()
        if protocol.state is not _OPEN:
            close = protocol.close_rcvd or protocol.close_sent
            self._end_with(
                close.code if close else CloseCode.ABNORMAL_CLOSURE, close.reason if close else ""
            )
        self._wake()

    async def receive(self) -> Event:
        while not self._inbox:
            if self._farewell is not None:
                return self._farewell
            await self._wait()
        event, size = self._inbox.popleft()
        self._inbox_bytes -= size
        if self._connection.body_paused or self._unparsed:
            self._parse_held()
        return event

    def client_left(self) -> None:
        self._end_with(CloseCode.ABNORMAL_CLOSURE, "")

    def _end_with(self, code: int, reason: str) -> None:
        farewell = {"type": "websocket.disconnect", "code": int(code), "reason": reason}
        self._farewell = self._farewell or farewell
        if self._pinger is not None:
            self._pinger.cancel()
        super().client_left()

    # To the client

    async def send(self, event: Event) -> None:
        kind = event["type"]
        if not self._accepted:
            await self._answer(kind, event)
        elif kind == "websocket.send":
            if self.gone:
                raise ConnectionResetError("The WebSocket has closed.")
            if (text := event.get("text")) is not None:
                self._protocol.send_text(text.encode())
            else:
                self._protocol.send_binary(event["bytes"])
            self._transmit()
            await self._take_breath()
        elif kind == "websocket.close":
            self.say_goodbye(event.get("code") or 1000, event.get("reason") or "")
        else:
            raise RuntimeError(f"The app sent {kind!r} on an open WebSocket.")

    async def _answer(self, kind: str, event: Event) -> None:
        if kind == "websocket.accept" and self._head is None and not self.done:
            self._accept(event)
            return
        if kind == "websocket.close":
            await super().send({"type": "http.response.start", "status": 403})
            await super().send({"type": "http.response.body"})
        else:
            await super().send(event | {"type": kind.removeprefix("websocket.")})
        if self.done:
            self.client_left()

    def _accept(self, event: Event) -> None:
        headers = list(event.get("headers") or ())
        if subprotocol := event.get("subprotocol"):
            headers.append((b"sec-websocket-protocol", subprotocol.encode()))
        lines, _ = heads.serialize(headers)
        if self.gone:
            raise ConnectionResetError("The client has gone.")
        self._write(self._handshake.serialize()[:-2] + lines + b"\r\n")
        self._accepted, self._parts, self.activity = True, 0, Activity.WEBSOCKET
        self._connection.attach()
        self._pinger = self._connection.host.loop.call_later(PING_EVERY, self._ping)
        self._connection.start_tunnel()

    def _ping(self) -> None:
        if not (self._heard or self._connection.body_paused):
            self.say_goodbye(CloseCode.INTERNAL_ERROR, "no answer to a ping")
            return
        self._heard = False
        self._protocol.send_ping(b"")
        self._transmit()
        self._pinger = self._connection.host.loop.call_later(PING_EVERY, self._ping)

    def say_goodbye(self, code: int, reason: str = "") -> None:
        if self._accepted and not self.gone:
            self._protocol.send_close(code, reason.encode()[:123].decode(errors="ignore"))
            self._transmit()
            self._connection.close()  # Our side alone, until the client has closed too.
            self._end_with(code, reason)

    def _transmit(self) -> None:
        for data in self._protocol.data_to_send():
            if not data:
                self._connection.close()
            elif not (data[0] == _PONG and self._connection.writing_paused):
                self._write(data)  # Pongs for a client that is not reading would pile up.

    def app_ended(self, error: BaseException | None) -> None:
        if not self._accepted:
            super().app_ended(error)
            return
        self._log_unless_expected(error)
        self.say_goodbye(CloseCode.INTERNAL_ERROR if error else CloseCode.NORMAL_CLOSURE)
        self._leave().finish(False)
