"""Writing an ordinary Response in one step, with the bytes that aiohttp would send."""

import time
from email.utils import formatdate

from aiohttp import hdrs, web
from aiohttp.http import SERVER_SOFTWARE
from aiohttp.http_writer import _serialize_headers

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

_common_headers = b""
_second = 0.0


def serialize(response: web.Response, keep_alive: bool) -> bytes | None:
    """Head and body for an HTTP/1.1 request other than HEAD; None if it is not that simple."""
    global _common_headers, _second
    body = response._body
    status = response._status
    headers = response._headers
    if (
        type(body) is not bytes
        or len(body) > _MAX_JOINED_BYTES
        or response._cookies
        or response._compression
        or response._chunked
        or response._eof_sent
        or status < 200
        or status == 204
        or status == 304
        or _CONTENT_TYPE not in headers
        or (len(headers) > 1 and not headers.keys().isdisjoint(_OURS_TO_SET))
    ):
        return None
    if not 0 <= time.time() - _second < 1:
        _second = time.time() // 1
        _common_headers = (
            f"Date: {formatdate(_second, usegmt=True)}\r\nServer: {SERVER_SOFTWARE}\r\n".encode()
        )
    # This is also what refuses a line break in a header.
    head = _serialize_headers(f"HTTP/1.1 {status} {response._reason}", headers)
    message = b"%bContent-Length: %d\r\n%b%b%b" % (
        head[:-2],
        len(body),
        _common_headers,
        b"\r\n" if keep_alive else b"Connection: close\r\n\r\n",
        body,
    )
    response._body_length = len(message)
    return message
