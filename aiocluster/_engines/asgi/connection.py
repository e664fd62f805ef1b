"""httptools on our connection, and running the app for each request.

httptools sees heads alone. It would skip the body of a request that offers an upgrade, and pass
trailers off as headers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import httptools

from ..base import Activity, Socket
from ..framing import Data, Refusal, body_length
from ..http import MAX_HEAD_BYTES, MAX_HEADERS, MAX_LINE_BYTES
from ..movable import MovableConnection
from . import tls
from .exchange import Event, Exchange
from .websocket import WebSocket

if TYPE_CHECKING:
    from .engine import AsgiEngine

_FORWARDED = (b"x-forwarded-for", b"x-forwarded-proto")
_NOTED = frozenset(
    {b"host", b"content-length", b"transfer-encoding", b"expect", b"upgrade", *_FORWARDED}
)
# Their places are kept, so that a scope never has to grow.
_OF_EACH_REQUEST = dict.fromkeys(
    ("http_version", "method", "path", "raw_path", "query_string", "headers", "state")
)
_MALFORMED = "the request is malformed"


class AsgiConnection(MovableConnection):
    __slots__ = (
        "_engine",
        "_headers",
        "_keep_alive",
        "_long",
        "_noted",
        "_parser",
        "_scope",
        "_target",
        "exchange",
    )

    wants_chunks_decoded = True

    def __init__(self, engine: AsgiEngine, sock: Socket, peer: Any) -> None:
        MovableConnection.__init__(self, engine.host, sock, peer, MAX_LINE_BYTES, MAX_HEAD_BYTES)
        self.exchange: Exchange | None = None
        self._engine = engine
        self._parser: httptools.HttpRequestParser | None = None
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._noted: dict[bytes, bytes] = {}
        self._keep_alive: bool | None = None  # None until a head is whole.
        self._long = False  # The head came in parts, so any of its lines may be over the limit.
        self._scope: Event | None = None  # What all of its requests have in common.

    # What httptools calls

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._headers.append((name, value.rstrip()))
        if name in _NOTED:
            # A repeat spoils the value, so that it is refused below.
            noted = self._noted
            noted[name] = b"\n" if name in noted else value

    def on_headers_complete(self) -> None:
        self._keep_alive = self._parser.should_keep_alive()  # type: ignore[union-attr]

    # Parsing

    def parse_part_of_head(self, part: bytes) -> None:
        self._long = True
        self._feed(part)
        if self._keep_alive is not None:
            raise Refusal(400, _MALFORMED)

    def _feed(self, data: bytes) -> httptools.HttpRequestParser:
        if (parser := self._parser) is None:
            parser = self._parser = httptools.HttpRequestParser(self)  # type: ignore[arg-type,unused-ignore]
        try:
            parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._parser = None
        except httptools.HttpParserError:
            raise Refusal(400, _MALFORMED) from None
        return parser

    def parse_head(self, head: bytes) -> int:
        parser = self._feed(head)
        target, headers = self._target, self._headers
        noted, keep_alive = self._noted, self._keep_alive
        self._target, self._headers = b"", []
        self._noted, self._keep_alive = {}, None
        if keep_alive is None:
            raise Refusal(400, _MALFORMED)
        if self._long or len(head) > MAX_LINE_BYTES or len(headers) > MAX_HEADERS:
            self._check_sizes(target, headers)
        version = parser.get_http_version()
        host = noted.get(b"host")
        if host == b"\n" or (host is None and version != "1.0"):
            raise Refusal(400, "there must be exactly one Host header")
        method = parser.get_method().decode()
        if target[0] != 47:  # Not "/".
            target = _origin_form(target, method, headers)
        raw_path, _, query = target.partition(b"?")
        scope = (self._scope or self._make_scope()).copy()  # Far quicker than a new one.
        if root := scope["root_path"]:  # The proxy has taken it off, and ASGI wants it there.
            raw_path = root.encode() + raw_path
        path = raw_path.decode("utf-8", "replace")
        scope["http_version"] = version
        scope["method"] = method
        scope["path"] = unquote(path) if "%" in path else path
        scope["raw_path"] = raw_path
        scope["query_string"] = query
        scope["headers"] = headers
        scope["state"] = self._engine.state.copy()
        if "extensions" in scope:  # Middleware adds to it.
            scope["extensions"] = scope["extensions"].copy()
        self.exchange = Exchange(self, scope, keep_alive)
        if len(noted) == 1 and version == "1.1":
            return 0
        return self._read_noted(noted, scope)

    def _make_scope(self) -> Event:
        here, peer, settings = self.sock.getsockname(), self.peername, self.host.settings
        self._scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "scheme": "http",
            "root_path": settings.root_path or "",
            "client": peer[:2] if type(peer) is tuple else None,
            "server": here[:2] if type(here) is tuple else (here, None),
            **_OF_EACH_REQUEST,
        }
        if self.host.tls and self.transport is not None:
            facts = tls.describe(self.transport.get_extra_info("ssl_object"))
            self._scope |= {"scheme": "https", "extensions": {"tls": facts}}
        if settings.pathsend:
            self._scope.setdefault("extensions", {})["http.response.pathsend"] = {}
        return self._scope

    def _read_noted(self, noted: dict[bytes, bytes], scope: Event) -> int:
        assert self.exchange is not None
        if len(noted) == 2 and b"content-length" in noted and scope["http_version"] == "1.1":
            self._parser = None  # It may be waiting for the body.
            return int(noted[b"content-length"])
        texts = {name: value.decode("latin-1").strip() for name, value in noted.items()}
        major, minor = scope["http_version"].split(".")
        length = body_length(
            (int(major), int(minor)), texts.get(b"content-length"), texts.get(b"transfer-encoding")
        )
        if self.host.proxies.worth_looking and not noted.keys().isdisjoint(_FORWARDED):
            self._look_behind_proxy(scope)
        if length:
            self._parser = None  # It is waiting for the body.
        if b"expect" in texts and scope["http_version"] == "1.1":
            self.exchange.expects = texts[b"expect"].lower() == "100-continue"
        if (
            texts.get(b"upgrade", "").lower() == "websocket"
            and scope["method"] == "GET"
            and not length
        ):
            self.exchange = WebSocket(self, scope)
        return length

    def _look_behind_proxy(self, scope: Event) -> None:
        chain, schemes = (
            b",".join(value for name, value in scope["headers"] if name == wanted).decode("latin-1")
            for wanted in _FORWARDED
        )
        client, secure = self.host.proxies.resolve(self.peername, chain, schemes)
        if client is not None:
            scope["client"] = (client, 0)
            self.forwarded_for = client
        if secure is not None:
            scope["scheme"] = "https" if secure else "http"

    def _check_sizes(self, target: bytes, headers: list[tuple[bytes, bytes]]) -> None:
        self._long = False
        if len(target) > MAX_LINE_BYTES:
            raise Refusal(414, "the request's first line is too long")
        if len(headers) > MAX_HEADERS:
            raise Refusal(431, "there are too many headers")
        if any(len(name) + len(value) > MAX_LINE_BYTES for name, value in headers):
            raise Refusal(431, "a header is too long")

    def parse_body(self, part: Data) -> None:
        assert self.exchange is not None
        self.exchange.body_received(part)

    def fail_body(self, error: Exception) -> None:
        assert self.exchange is not None and isinstance(error, Refusal)
        self.exchange.cut_short(error.status, str(error))

    def tunnel_received(self, data: Data) -> None:
        if self.exchange is not None:
            self.exchange.body_received(data)

    # Running

    async def respond(self) -> None:
        exchange, host = self.exchange, self.host
        assert exchange is not None and self.task is not None
        exchange.task = task = self.task
        host.outbox.unstarted -= 1
        host.work.add(task)  # It may go on after its response, as background tasks do.
        try:
            await self._engine.app(exchange.scope, exchange.receive, exchange.send)
            if not exchange.done:
                exchange.app_ended(None)
        except GeneratorExit:
            raise
        except BaseException as error:  # Even SystemExit, which would end the worker's loop.
            exchange.app_ended(error)
        finally:
            host.work.discard(task)
            exchange.task = None

    def connection_lost(self, error: Exception | None) -> None:
        MovableConnection.connection_lost(self, error)
        self._parser = None  # It refers back to us, and would wait for the garbage collector.
        if self.exchange is not None:
            self.exchange.client_left()

    # Draining

    @property
    def activity(self) -> Activity:
        return (self.exchange and self.exchange.activity) or super().activity

    def describe(self) -> str:
        if self.exchange is None or self.task is None:
            return f"a connection from {self.peername}"
        return self.exchange.describe()

    def close_websocket(self, code: int) -> None:
        if self.exchange is not None:
            self.exchange.say_goodbye(code)

    def end_stream(self) -> None:
        if self.exchange is not None:
            self.exchange.ending = True
            self.cancel_handler()


def _origin_form(target: bytes, method: str, headers: list[tuple[bytes, bytes]]) -> bytes:
    if target == b"*" and method == "OPTIONS":
        return target
    scheme, _, rest = target.partition(b"://")
    try:
        url = httptools.parse_url(target)
    except httptools.HttpParserInvalidURLError:
        raise Refusal(400, _MALFORMED) from None
    if method == "CONNECT" or scheme.lower() not in (b"http", b"https"):
        raise Refusal(400, "the request's target is not a path")
    # RFC 9112 has the target's host overrule the Host header.
    authority = rest.partition(b"/")[0].partition(b"?")[0].rpartition(b"@")[2]
    headers[:] = [(b"host", authority), *(header for header in headers if header[0] != b"host")]
    return (url.path or b"/") + (b"?" + url.query if url.query else b"")
