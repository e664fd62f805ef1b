"""TLS, as the protocol of a plain transport and the transport of another protocol.

uvloop's own layer cannot half-close, does not tell when the kernel has all that was written, and
cuts off a slow reader 30 s after close(). The engines depend on each of those.
"""

import asyncio
import contextlib
import math
import ssl
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import Any, cast

from .._log import log
from .framing import Refusal

FIRST_REQUEST_GRACE = 0.5  # After a handshake, a request is taken to be on its way.

_RECORD = 16 * 1024
_SLICE = 8 * _RECORD  # Encrypted at a time. OpenSSL's buffer keeps the largest size that it had.


class Tls(asyncio.Transport, asyncio.Protocol):
    """Its protocol is connected from the start, so that the protocol's timeouts hold."""

    def __init__(self, context: ssl.SSLContext, protocol: asyncio.Protocol) -> None:
        self.secure = False
        self.settled = asyncio.Event()  # The handshake is over, one way or the other.
        self.awaited_until = 0.0
        self._protocol = protocol
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._backlog: deque[memoryview] = deque()  # Not yet encrypted, since the socket is full.
        self._full = self._closing = self._eof_wanted = self._eof_sent = False

    # As a protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._plain = cast(asyncio.Transport, transport)
        self._plain.set_write_buffer_limits(0)
        self._protocol.connection_made(self)

    def data_received(self, data: bytes) -> None:
        incoming, session = self._incoming, self._session
        incoming.write(data)
        parts, ended = [], False
        try:
            if not self.secure:
                self._shake_hands()
            while incoming.pending:  # Asking once too often would cost an exception.
                if ended := not (part := session.read(_RECORD)):
                    break
                parts.append(part)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            ended = True
        except ssl.SSLError as error:
            self._fail(error)
            return
        if self._outgoing.pending:
            self._transmit()
        if parts:
            self.awaited_until = 0.0
            self._protocol.data_received(b"".join(parts))
        if ended and not self.eof_received():
            self.close()

    def _shake_hands(self) -> None:
        self.awaited_until = math.inf
        self._session.do_handshake()
        self.awaited_until = monotonic() + FIRST_REQUEST_GRACE
        self.secure = True
        self.settled.set()

    def _fail(self, error: ssl.SSLError) -> None:
        log.debug("TLS with %s failed: %s.", self.get_extra_info("peername"), error.reason)
        if error.reason == "HTTP_REQUEST":
            self._plain.write(Refusal(400, "this port speaks HTTPS").response())
        else:
            self._transmit()  # The alert, which tells the client why.
        self._plain.close()

    def eof_received(self) -> bool:
        if not (self.secure and self._protocol.eof_received()):
            self.close()
        return True

    def connection_lost(self, error: Exception | None) -> None:
        self._closing = True
        self._backlog.clear()
        self.settled.set()
        protocol, self._protocol = self._protocol, asyncio.Protocol()
        protocol.connection_lost(error)

    def pause_writing(self) -> None:
        if not self._full:
            self._full = True
            self._protocol.pause_writing()

    def resume_writing(self) -> None:
        while self._backlog and not self._is_held_up():
            self._encrypt(self._backlog.popleft())
        if self._full and not self._is_held_up():
            self._full = False
            self._protocol.resume_writing()
        self._end_if_asked()

    # As a transport

    def write(self, data: Any) -> None:
        if self._eof_wanted or not self.secure or not data or self._plain.is_closing():
            return
        if type(data) is not bytes:
            data = bytes(data)  # Its owner may change it while it is waiting.
        if not self._full and len(data) <= _SLICE:
            self._session.write(data)
            self._plain.write(self._outgoing.read())
            return
        view = memoryview(data)
        self._backlog += (view[at : at + _SLICE] for at in range(0, len(view), _SLICE))
        if not self._full:
            self.resume_writing()

    def writelines(self, list_of_data: Iterable[Any]) -> None:
        parts = list(list_of_data)
        for part in [b"".join(parts)] if sum(map(len, parts)) <= _SLICE else parts:
            self.write(part)

    def _encrypt(self, data: memoryview) -> None:
        self._session.write(data)
        self._transmit()

    def _transmit(self) -> None:
        if (data := self._outgoing.read()) and not (self._eof_sent or self._plain.is_closing()):
            self._plain.write(data)

    def _is_held_up(self) -> bool:
        return self._plain.is_closing() or self._plain.get_write_buffer_size() > 0

    def write_eof(self) -> None:
        self._eof_wanted = True
        self._end_if_asked()

    def close(self) -> None:
        self._closing = self._eof_wanted = True
        self._plain.pause_reading()
        self._end_if_asked()

    def _end_if_asked(self) -> None:
        if not self._eof_wanted or self._backlog or self._plain.is_closing():
            return
        if self.secure and not self._eof_sent:
            with contextlib.suppress(ssl.SSLError):  # It would wait for the client's goodbye.
                self._session.unwrap()
            self._transmit()
        self._eof_sent = True
        if self._closing:
            self._plain.close()
        elif not self._plain.is_closing():
            self._plain.write_eof()

    def abort(self) -> None:
        self._plain.abort()

    def is_closing(self) -> bool:
        return self._closing or self._plain.is_closing()

    def can_write_eof(self) -> bool:
        return True

    def is_reading(self) -> bool:
        return self._plain.is_reading()

    def pause_reading(self) -> None:
        self._plain.pause_reading()

    def resume_reading(self) -> None:
        if not self._closing:
            self._plain.resume_reading()

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return (0, 0)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        """The protocol is paused whenever the socket is full."""

    def get_write_buffer_size(self) -> int:
        return self._plain.get_write_buffer_size() + sum(map(len, self._backlog))

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        match name:
            case "sslcontext":
                return self._session.context
            case "ssl_object":
                return self._session
            case "peercert" if self.secure:
                return self._session.getpeercert()
            case "cipher":
                return self._session.cipher()
        return self._plain.get_extra_info(name, default)
