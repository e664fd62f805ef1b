"""One WebSocket, on the sans-I/O protocol of `websockets`.

That protocol handles every frame but the plainest: a whole, uncompressed message. For one of
those it would take as long as all the rest, and there is nothing to decide.
"""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from typing import TYPE_CHECKING

from websockets.datastructures import Headers
from websockets.extensions.permessage_deflate import enable_server_permessage_deflate
from websockets.frames import CloseCode, Frame, Opcode, apply_mask  # type: ignore[attr-defined]
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from ..base import Activity
from ..framing import Data, Refusal
from . import heads
from .exchange import ITEM_OVERHEAD, MAX_UNREAD_BYTES, Event, Exchange

if TYPE_CHECKING:
    from .connection import AsgiConnection

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
PING_EVERY = 20.0  # A client that has sent nothing by the next ping is dropped.

# A frame's first byte.
_WHOLE = _WHOLE_TEXT, _WHOLE_BINARY = 0x81, 0x82
_PONG = 0x8A
# Between two pings of ours. For a client that is not reading, they pile up.
_MAX_QUEUED_PONGS = 100
_EXTENSIONS = enable_server_permessage_deflate(None)
_QUIET = logging.Logger(__name__, logging.CRITICAL)  # A client's faults are not ours to log.
_OPEN, _TEXT, _BINARY, _CONTINUATION = State.OPEN, Opcode.TEXT, Opcode.BINARY, Opcode.CONT


class WebSocket(Exchange):
    """Until it is accepted, it is an HTTP exchange whose response is a denial."""

    __slots__ = (
        "_accepted",
        "_farewell",
        "_fragments",
        "_frame_left",
        "_handshake",
        "_heard",
        "_inbox",
        "_pinger",
        "_protocol",
        "_queued_pongs",
        "_unparsed",
    )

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
            "asgi": {"version": "3.0", "spec_version": "2.5"},
            "scheme": "wss" if scope["scheme"] == "https" else "ws",
            "subprotocols": [name.strip() for name in names if name.strip()],
            "extensions": scope.get("extensions", {}) | {"websocket.http.response": {}},
        }
        self._inbox: deque[tuple[Event, int]] = deque([({"type": "websocket.connect"}, 0)])
        self._frame_left = 0  # Of one that the protocol has part of.
        self._unparsed = bytearray()
        self._fragments: tuple[Opcode, bytearray] | None = None
        self._farewell: Event | None = None
        self._accepted = False
        self._queued_pongs = 0
        self._heard = True
        self._pinger: asyncio.TimerHandle | None = None

    # From the client

    def body_received(self, part: Data) -> None:
        self._heard = True
        if self._unparsed:
            self._unparsed += part
            self._parse_held()
        elif (end := self._parse(part)) < len(part):
            self._unparsed += memoryview(part)[end:]

    def _parse_held(self) -> None:
        del self._unparsed[: self._parse(self._unparsed)]

    def _parse(self, data: Data) -> int:
        """Frame by frame, since a little compressed input can be a lot. Returns where it ended."""
        at, size = 0, len(data)
        while at < size and self._unread <= MAX_UNREAD_BYTES and self._farewell is None:
            if not self._frame_left:
                if size - at < 2:
                    break
                first, second = data[at], data[at + 1]
                length, start = second & 0x7F, at + 2
                if length >= 126:
                    start += 2 if length == 126 else 8
                    if start > size:
                        break
                    length = int.from_bytes(data[at + 2 : start])
                end = start + 4 + length
                plain = first in _WHOLE and second & 0x80 and length <= MAX_MESSAGE_BYTES
                if plain and not self._fragments:
                    if end > size:
                        break
                    whole = data if length <= 0xFFFF else memoryview(data)
                    payload = apply_mask(whole[start + 4 : end], data[start : start + 4])
                    self._deliver(payload, is_text=first == _WHOLE_TEXT)
                    at = end
                    continue
                self._frame_left = end - at
            piece = data[at : at + self._frame_left]
            at += len(piece)
            self._frame_left -= len(piece)
            self._feed_protocol(piece)
        full = self._unread > MAX_UNREAD_BYTES and not self.gone
        if full != self._connection.body_paused and not self.done:
            self._set_paused(full)
        self._wake()
        return at if self._farewell is None else size

    def _feed_protocol(self, data: Data) -> None:
        self._protocol.receive_data(data)
        for frame in self._protocol.events_received():
            assert isinstance(frame, Frame)
            opcode, payload = frame.opcode, frame.data
            if opcode is _CONTINUATION and self._fragments is not None:
                opcode, payload = self._fragments
                payload += frame.data
            if opcode is not _TEXT and opcode is not _BINARY:
                continue
            if frame.fin:
                self._fragments = None
                self._deliver(bytes(payload), is_text=opcode is _TEXT)
            else:
                self._fragments = self._fragments or (opcode, bytearray(payload))
        self._follow_protocol()

    def _follow_protocol(self) -> None:
        self._transmit()
        if self._protocol.state is not _OPEN:
            close = self._protocol.close_rcvd or self._protocol.close_sent
            self._end_with(
                close.code if close else CloseCode.ABNORMAL_CLOSURE, close.reason if close else ""
            )

    def _deliver(self, payload: bytes, *, is_text: bool) -> None:
        event: Event = {"type": "websocket.receive"}
        try:
            event["text" if is_text else "bytes"] = payload.decode() if is_text else payload
        except UnicodeDecodeError:
            self._protocol.fail(CloseCode.INVALID_DATA, "the text is not UTF-8")
            self._follow_protocol()
            return
        self._inbox.append((event, size := len(payload) + ITEM_OVERHEAD))
        self._unread += size

    async def receive(self) -> Event:
        while not self._inbox:
            if not self.gone:
                await self._wait()
                continue
            self._parse_held()  # What it sent before it left.
            if not self._inbox:
                return self._farewell or _farewell(CloseCode.ABNORMAL_CLOSURE, "")
        event, size = self._inbox.popleft()
        self._unread -= size
        if self._connection.body_paused and self._unread <= MAX_UNREAD_BYTES // 2:
            self._parse_held()
        return event

    def client_left(self) -> None:
        if self._pinger is not None:
            self._pinger.cancel()
        super().client_left()

    def _end_with(self, code: int, reason: str) -> None:
        self._farewell = self._farewell or _farewell(code, reason)
        self.client_left()

    # To the client

    async def send(self, event: Event) -> None:
        kind = event["type"]
        if not self._accepted:
            await self._answer(kind, event)
        elif kind == "websocket.send":
            if self.gone:
                raise ConnectionResetError("The WebSocket has closed.")
            if (text := event.get("text")) is not None:
                self._send_message(_WHOLE_TEXT, text.encode())
            else:
                self._send_message(_WHOLE_BINARY, event["bytes"])
            if self._needs_breath():
                await self._take_breath()
        elif kind == "websocket.close":
            self.say_goodbye(event.get("code") or 1000, event.get("reason") or "")
        else:
            raise RuntimeError(f"The app sent {kind!r} on an open WebSocket.")

    def _send_message(self, first: int, payload: bytes) -> None:
        protocol = self._protocol
        if protocol.extensions or type(payload) is not bytes:
            (protocol.send_text if first == _WHOLE_TEXT else protocol.send_binary)(payload)
            self._transmit()
        elif (length := len(payload)) < 126:
            self._write(b"%c%c%b" % (first, length, payload))
        elif length <= 0xFFFF:
            self._write(b"%c\x7e%b%b" % (first, length.to_bytes(2), payload))
        else:
            self._head = b"%c\x7f%b" % (first, length.to_bytes(8))  # Saves copying the payload.
            self._write(payload)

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
        self._accepted, self.activity = True, Activity.WEBSOCKET
        self._connection.status = 101
        self._connection.attach()
        self._pinger = self._connection.host.loop.call_later(PING_EVERY, self._ping)
        self._connection.start_tunnel()

    def _ping(self) -> None:
        if not (self._heard or self._connection.body_paused):
            self.say_goodbye(CloseCode.INTERNAL_ERROR, "no answer to a ping")
            return
        self._heard, self._queued_pongs = False, 0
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
                continue
            if data[0] == _PONG and self._connection.writing_paused:
                self._queued_pongs += 1
                if self._queued_pongs > _MAX_QUEUED_PONGS:
                    continue
            self._write(data)

    def app_ended(self, error: BaseException | None) -> None:
        if not self._accepted:
            super().app_ended(error)
            return
        self._log_unless_expected(error)
        self.say_goodbye(CloseCode.INTERNAL_ERROR if error else CloseCode.NORMAL_CLOSURE)
        self._leave().finish(False)


def _farewell(code: int, reason: str) -> Event:
    return {"type": "websocket.disconnect", "code": int(code), "reason": reason}
