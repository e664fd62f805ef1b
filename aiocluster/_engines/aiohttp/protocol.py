"""aiohttp's parser on our connection, and the protocol that its streams and WebSockets expect."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiohttp import hdrs
from aiohttp.http import HttpProcessingError, HttpRequestParser, HttpVersion11, RawRequestMessage
from aiohttp.http_exceptions import LineTooLong
from aiohttp.http_websocket import WebSocketReader
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader
from aiohttp.web_protocol import RequestPayloadError

from ..base import Socket
from ..framing import Data, Refusal, body_length
from ..movable import MovableConnection

if TYPE_CHECKING:
    from .engine import AiohttpEngine

_TRANSFER_ENCODING = hdrs.TRANSFER_ENCODING
_CONTENT_LENGTH = hdrs.CONTENT_LENGTH


class AiohttpProtocol(MovableConnection):
    __slots__ = (
        "_on_websocket_data",
        "_parser",
        "_parser_is_spent",
        "_websocket",
        "engine",
        "message",
        "payload",
    )

    _timeout_ceil_threshold = 5
    message: RawRequestMessage

    def __init__(self, engine: AiohttpEngine, sock: Socket, peer: Any) -> None:
        options = engine.options
        MovableConnection.__init__(
            self, engine.host, sock, peer, options.max_line_size, options.max_head_bytes
        )
        self.engine = engine
        self.payload: StreamReader = EMPTY_PAYLOAD
        self._parser: HttpRequestParser | None = None
        self._parser_is_spent = False  # It is in a state that the next request must not inherit.
        self._websocket: WebSocketReader | None = None
        self._on_websocket_data: Callable[[], None] | None = None

    def _new_parser(self) -> HttpRequestParser:
        options = self.engine.options
        self._parser = parser = HttpRequestParser(
            self,  # type: ignore[arg-type]
            self.host.loop,
            options.read_bufsize,
            max_line_size=options.max_line_size,
            max_field_size=options.max_field_size,
            max_headers=options.max_headers,
            payload_exception=RequestPayloadError,
            auto_decompress=options.auto_decompress,
        )
        return parser

    # Parsing

    def parse_head(self, head: bytes) -> int:
        try:
            [(message, payload)], upgraded, _ = (self._parser or self._new_parser()).feed_data(head)
        except Exception as error:
            raise _refusal(error) from None
        self.message = message
        self.payload = payload
        headers = message.headers
        if upgraded:
            self._parser_is_spent = True
        elif (
            payload is EMPTY_PAYLOAD
            and message.version is HttpVersion11
            and _TRANSFER_ENCODING not in headers
        ):
            return 0
        length = body_length(
            message.version, headers.get(_CONTENT_LENGTH), headers.get(_TRANSFER_ENCODING)
        )
        if length and upgraded:
            raise Refusal(400, "a CONNECT request cannot have a body")
        return length

    def parse_part_of_head(self, part: bytes) -> None:
        try:
            [], _, _ = (self._parser or self._new_parser()).feed_data(part)
        except Exception as error:
            raise _refusal(error) from None

    def parse_body(self, part: Data) -> None:
        assert self._parser is not None
        if self.payload._exception is None:  # Or else it could not be decompressed.
            try:
                if self._parser.feed_data(part)[1]:  # type: ignore[arg-type]
                    self._parser_is_spent = True
            except Exception as error:
                raise _refusal(error) from None

    def fail_body(self, error: Exception) -> None:
        self.payload.set_exception(RequestPayloadError(str(error)))

    def forget_request(self) -> None:
        """Drop what is left of a request that had a body or an upgrade."""
        self.body_wanted = False
        if self._parser_is_spent or not self.payload.is_eof():
            self._parser = None
            self._parser_is_spent = self.body_paused = False
            self.update_reading()
        self.payload = EMPTY_PAYLOAD

    def tunnel_received(self, data: Data) -> None:
        assert self._websocket is not None
        if self._on_websocket_data is not None:
            self._on_websocket_data()
        self._websocket.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        MovableConnection.connection_lost(self, error)
        if self.task is None:
            self._parser = None  # It refers back to us, and would wait for the garbage collector.
            return
        if not self.payload.is_eof():
            self.payload.set_exception(error or ConnectionResetError("Connection lost"))
        if self._websocket is not None:
            self._websocket.feed_eof()
            self._websocket = self._on_websocket_data = None
        if self.engine.options.handler_cancellation:
            self.cancel_handler()

    # What aiohttp calls

    @property
    def connected(self) -> bool:
        return self.transport is not None

    @property
    def ssl_context(self) -> ssl.SSLContext | None:
        return self.host.tls

    @property
    def sockname(self) -> Any:
        return self.transport and self.transport.get_extra_info("sockname")

    @property
    def max_field_size(self) -> int:
        return self.engine.options.max_field_size

    @property
    def max_headers(self) -> int:
        return self.engine.options.max_headers

    @property
    def _paused(self) -> bool:
        return self.writing_paused

    @property
    def _reading_paused(self) -> bool:
        return self.body_paused

    _drain_helper = MovableConnection.flush

    def pause_reading(self) -> None:
        self.body_paused = self._parser_is_spent = True
        if self._websocket is None and self._parser is not None and not self.payload.is_eof():
            self._parser.pause_reading()  # Stops it in the middle of decompressing.
        self.update_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if not self.body_paused:
            return
        self.body_paused = False
        if resume_parser and not self.payload.is_eof():
            try:
                self.parse_body(b"")
            except Refusal as refusal:
                self.abandon_body(refusal)
        self.update_reading()

    def set_parser(
        self, parser: WebSocketReader, data_received_cb: Callable[[], None] | None = None
    ) -> None:
        self._websocket = parser
        self._on_websocket_data = data_received_cb
        if self.transport is None:
            parser.feed_eof()
        self.start_tunnel()

    def keep_alive(self, allowed: bool) -> None:
        self.keep_alive_allowed &= allowed

    def force_close(self) -> None:
        if self.transport is not None:
            self.transport.close()


def _refusal(error: Exception) -> Refusal:
    """The parser's own messages quote the client, so they are not passed on."""
    if isinstance(error, LineTooLong):
        return Refusal(431, "a header is too long")
    if isinstance(error, HttpProcessingError):
        if error.message.startswith("Too many headers"):
            return Refusal(431, "there are too many headers")
        if error.message.startswith(("Missing 'Host'", "Duplicate '", "Can not decode")):
            return Refusal(400, error.message.rstrip("."))
    return Refusal(400, "the request is malformed")
