"""Writing an ordinary Response in one step, with the bytes that aiohttp would send."""

from http.cookies import SimpleCookie
from time import time

from aiohttp import hdrs, web
from aiohttp.http import SERVER_SOFTWARE
from aiohttp.http_writer import _serialize_headers
from multidict import CIMultiDict

from ..framing import date_line

# Classes that are known to add nothing to how a Response is written.
CLASSES = frozenset(
    cls
    for cls in vars(web).values()
    if cls is web.Response or (isinstance(cls, type) and issubclass(cls, web.HTTPException))
)
_MAX_JOINED_BYTES = 64 * 1024  # A larger body is not worth copying to save a buffer.

_CONTENT_TYPE = hdrs.CONTENT_TYPE
_OURS_TO_SET = (
    hdrs.CONTENT_LENGTH,
    hdrs.TRANSFER_ENCODING,
    hdrs.CONNECTION,
    hdrs.DATE,
    hdrs.SERVER,
)

_MAX_CACHED_HEADS = 256

# Heads whose only header is Content-Type, as most are. They are kept until their Date changes.
_heads: dict[object, bytes] = {}
_common_headers = b""
_second = 0.0


def serialize(response: web.Response, keep_alive: bool) -> bytes | None:
    """Head and body for an HTTP/1.1 request other than HEAD; None if it is not that simple."""
    body = response._body
    if (
        type(body) is not bytes
        or (length := len(body)) > _MAX_JOINED_BYTES
        or response._compression
        or response._chunked
        or response._eof_sent
    ):
        return None
    if not 0.0 <= time() - _second < 1.0:
        _begin_second()
    headers = response._headers
    key = len(headers) == 1 and (response._status, response._reason, headers.get(_CONTENT_TYPE))
    if (head := _heads.get(key)) is None:
        if (head := _head(response)) is None:
            return None
        if key and len(_heads) < _MAX_CACHED_HEADS:
            _heads[key] = head
    if response._cookies:
        head += _cookie_lines(response._cookies)
    if not keep_alive:
        head += b"Connection: close\r\n"
    message = b"%bContent-Length: %d\r\n\r\n%b" % (head, length, body)
    response._body_length = len(message)
    return message


def _head(response: web.Response) -> bytes | None:
    status, headers = response._status, response._headers
    if not 200 <= status < 1000 or status in (204, 304) or _CONTENT_TYPE not in headers:
        return None
    for name in _OURS_TO_SET:
        if name in headers:
            return None
    # This is also what refuses a line break in a header.
    return (
        _serialize_headers(f"HTTP/1.1 {status} {response._reason}", headers)[:-2] + _common_headers
    )


def _cookie_lines(cookies: SimpleCookie) -> bytes:
    headers = CIMultiDict((hdrs.SET_COOKIE, cookie.OutputString()) for cookie in cookies.values())
    return _serialize_headers("", headers)[2:-2]


def _begin_second() -> None:
    global _common_headers, _second
    _second = time() // 1
    _common_headers = date_line() + f"Server: {SERVER_SOFTWARE}\r\n".encode()
    _heads.clear()
