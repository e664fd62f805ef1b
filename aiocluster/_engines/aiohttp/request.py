"""A real aiohttp Request that builds its parts only when they are asked for."""

from __future__ import annotations

import asyncio
import re
from typing import TYPE_CHECKING, Any

from aiohttp import hdrs, web
from aiohttp.http import StreamWriter
from aiohttp.streams import StreamReader
from aiohttp.web_urldispatcher import AbstractRoute, UrlMappingMatchInfo
from propcache import cached_property

if TYPE_CHECKING:
    from ..base import Host
    from .connection import AiohttpConnection


class Writer(StreamWriter):
    def _write_chunked_payload(self, chunk: Any) -> None:
        self._protocol.gather_if_bursting()  # type: ignore[attr-defined]
        self._writelines((b"%x\r\n" % len(chunk), chunk, b"\r\n"))

    async def write_eof(self, chunk: bytes = b"") -> None:
        # aiohttp counts every other write against Content-Length.
        if self.length is not None and not self._eof:
            self.length -= len(chunk)
        await super().write_eof(chunk)


class BodylessWriter(Writer):
    """For HEAD, 204 and 304. A streamed body would be read as the start of the next response."""

    async def write(self, chunk: Any, **_: Any) -> None:
        await asyncio.sleep(0)  # An endless stream has nothing else to wait for.
        await self._protocol._drain_helper()

    async def write_eof(self, chunk: bytes = b"") -> None:
        self._compress = None
        await super().write_eof()


class Request(web.Request):
    """The connection fills in an empty one. clone() still goes through aiohttp's constructor."""

    ATTRS = web.Request.ATTRS | {"_route", "_variables"}

    _protocol: AiohttpConnection  # type: ignore[assignment]
    _app: web.Application
    _route: AbstractRoute | None = None
    _variables: re.Match[str] | None = None
    _client_max_size = 1024**2
    _client_max_fields = 1000

    @cached_property
    def _state(self) -> dict[Any, Any]:  # type: ignore[override]
        return {}

    @cached_property
    def _payload_writer(self) -> Writer:  # type: ignore[override]
        return self._protocol.open_writer(self)

    @cached_property
    def _transport_peername(self) -> Any:  # type: ignore[override]
        return self._protocol.peername

    @cached_property
    def _transport_sockname(self) -> Any:  # type: ignore[override]
        return self._protocol.sockname

    @cached_property
    def _match_info(self) -> UrlMappingMatchInfo | None:  # type: ignore[override]
        if self._route is None:
            return None
        # Only paths without escapes get a _route, so there is nothing to unquote.
        variables = self._variables.groupdict() if self._variables else {}
        info = UrlMappingMatchInfo(variables, self._route)
        info._apps.append(self._app)
        info._current_app = self._app
        info._frozen = True
        return info

    @property
    def keep_alive(self) -> bool:
        return self._protocol.will_keep_alive(self._message)

    def clone(self, **changes: Any) -> web.Request:
        """What a proxy said of the client holds for the clone too."""
        kept: dict[str, Any] = {"remote": self.remote}
        if self._cache.get("scheme") == "https" or self._transport_sslcontext:
            kept["scheme"] = self.scheme
        return super().clone(**kept | changes)

    async def read(self) -> bytes:
        payload = self._payload
        # A small body usually arrives with its head, and needs no copying.
        if (
            self._read_bytes is None
            and type(payload) is StreamReader
            and payload._eof
            and len(payload._buffer) == 1
            and payload._size <= self._client_max_size
            and payload._exception is None
        ):
            self._read_bytes = payload._read_nowait_chunk(-1)
        return self._read_bytes or await super().read()

    async def text(self) -> str:
        body = await self.read()
        # Only a parameter can name a charset, and most requests have none to parse.
        has_parameters = ";" in self._headers.get(hdrs.CONTENT_TYPE, "")
        return body.decode((has_parameters and self.charset) or "utf-8")

    async def _prepare_hook(self, response: web.StreamResponse) -> None:
        if self._payload_writer is self._protocol.writer:  # Or else our turn is over.
            self._protocol.response = response
            self._protocol.status = response.status if 0 <= response.status < 1000 else 0
        if response._must_be_empty_body and response.status != 101 and self._method != "CONNECT":
            self._payload_writer.__class__ = BodylessWriter
        await super()._prepare_hook(response)


def request_class(app: web.Application | None, host: Host) -> type[Request]:
    """What is the same for every request of an app is stored once, in a class of its own."""
    shared: dict[str, object] = {"_loop": host.loop, "_transport_sslcontext": host.tls}
    if app is not None:
        shared |= {
            "_app": app,
            "_client_max_size": app._client_max_size,
            "_client_max_fields": app._client_max_fields,
        }
    return type("Request", (Request,), shared)


class InvitingReader(StreamReader):
    """The body of a request that waits for `100 Continue`, which is sent when the app reads."""

    __slots__ = ()

    async def _wait(self, func_name: str) -> None:
        self.__class__ = StreamReader  # type: ignore[assignment]
        connection: AiohttpConnection = self._protocol  # type: ignore[assignment]
        connection.invite_body()
        await self._wait(func_name)
