"""A stand-in transport for a connection that carries one request and closes.

Setting up and closing a real transport takes more system calls than the whole exchange. This one
writes straight to the socket. Asked for anything more, it has the real one made, and from then on
passes every call to it.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .wire import Wire

_NOW = int(socket.MSG_DONTWAIT)
_NOW_WITH_FIN = int(socket.MSG_DONTWAIT | socket.MSG_MORE)  # Leaves in one packet with the close.


class Direct(asyncio.Transport):
    __slots__ = ("_closing", "_deferred", "_real", "_wire")

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._real: asyncio.Transport | None = None
        self._deferred: list[tuple[str, tuple[Any, ...]]] = []
        self._closing = False

    def hand_over(self, real: asyncio.Transport) -> None:
        self._real = real
        for name, arguments in self._deferred:
            getattr(real, name)(*arguments)
        self._deferred.clear()

    def write(self, data: Any, *, last: bool = False) -> None:
        wire = self._wire
        if self._real is not None:
            self._real.write(data)
            return
        sent = 0
        if not wire.attaching and type(data) is bytes:
            try:  # noqa: SIM105
                sent = wire.sock.send(data, _NOW_WITH_FIN if last else _NOW)
            except OSError:
                pass  # The real transport will meet it too, and knows what to do.
        if sent < len(data) and not self._closing:
            self._call("write", bytes(data)[sent:])
            wire.pause_writing()

    def close(self) -> None:
        wire = self._wire
        if wire.attaching:
            self._call("close")
        elif not self._closing:
            wire.sock.close()
            wire.connection_lost(None)
        self._closing = True

    def abort(self) -> None:
        self._call("abort")
        self._closing = True

    def is_closing(self) -> bool:
        return self._closing or (self._real is not None and self._real.is_closing())

    def is_reading(self) -> bool:
        return not self._closing if self._real is None else self._real.is_reading()

    def can_write_eof(self) -> bool:
        return True

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._wire if self._real is None else self._real.get_protocol()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._call("set_protocol", protocol)

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return (0, 0) if self._real is None else self._real.get_write_buffer_limits()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._call("set_write_buffer_limits", high, low)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "peername":
            return self._wire.peername
        if name == "sockname" and not self.is_closing():
            return self._wire.sock.getsockname()
        return self._wire.sock if name == "socket" else default

    def get_write_buffer_size(self) -> int:
        if self._real is not None:
            return self._real.get_write_buffer_size()
        return sum(len(arguments[0]) for name, arguments in self._deferred if name == "write")

    def writelines(self, list_of_data: Iterable[Any]) -> None:
        self.write(b"".join(list_of_data))

    def write_eof(self) -> None:
        self._call("write_eof")

    def pause_reading(self) -> None:
        self._call("pause_reading")

    def resume_reading(self) -> None:
        self._call("resume_reading")

    def _call(self, name: str, *arguments: Any) -> None:
        if self._real is not None:
            getattr(self._real, name)(*arguments)
        elif not self._closing:
            self._deferred.append((name, arguments))
            self._wire.attach()
