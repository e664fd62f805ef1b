"""Where an HTTP/1.1 message ends.

A parser validates the bytes, but does not tell how many of them belonged to which request.
Knowing that is what makes a connection certain that it is idle.
"""

import re
from email.utils import formatdate
from http import HTTPStatus
from time import time
from typing import Final

Data = bytes | bytearray

HEAD_END: Final = b"\r\n\r\n"
CHUNKED: Final = -1  # In place of a body's length.
MAX_CHUNK_LINE = 4096
MAX_TRAILER_BYTES = 16 * 1024

_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})(?:;[^\r\n]*)?\r\n")


_date = (0.0, b"")


def date_line() -> bytes:
    global _date
    if not 0.0 <= time() - _date[0] < 1.0:
        second = time() // 1
        _date = second, f"Date: {formatdate(second, usegmt=True)}\r\n".encode()
    return _date[1]


class Refusal(Exception):
    """A request that cannot be served. Its text is ours, never the client's."""

    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.status = status

    def response(self) -> bytes:
        title = f"{self.status} {HTTPStatus(self.status).phrase}"
        body = f"{title}: {self}\n"
        return (
            f"HTTP/1.1 {title}\r\n"
            "Content-Type: text/plain; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\n"
            f"{date_line().decode()}"
            f"Connection: close\r\n\r\n{body}"
        ).encode()


def body_length(version: tuple[int, int], length: str | None, coding: str | None) -> int:
    """From Content-Length and Transfer-Encoding. Refuses what a proxy could read differently."""
    if version != (1, 1) and version != (1, 0):
        raise Refusal(400, "only HTTP/1.0 and HTTP/1.1 are spoken here")
    if coding is None:
        return int(length or 0)
    if length is not None or version == (1, 0) or coding.lower() != "chunked":
        raise Refusal(400, "Transfer-Encoding must be just chunked, in HTTP/1.1, with no length")
    return CHUNKED


class ChunkedBody:
    """Finds the end of a chunked body. Strict, since an unread body meets no other check."""

    def __init__(self) -> None:
        self.done = False
        self.spans: list[tuple[int, int]] = []  # Where the last scan found the content itself.
        self._skip = 0  # Bytes of chunk data still to come.
        self._line = b""
        self._after_data = False
        self._trailer_bytes: int | None = None  # None until the last chunk.

    def scan(self, data: Data, at: int) -> int:
        """Returns the offset past the last byte of `data` that belongs to the body."""
        self.spans.clear()
        while at < len(data) and not self.done:
            if self._skip:
                taken = min(self._skip, len(data) - at)
                self._skip -= taken
                self.spans.append((at, at + taken))
                at += taken
                continue
            end = data.find(b"\n", at) + 1 or len(data)
            self._line += data[at:end]
            at = end
            if len(self._line) > MAX_CHUNK_LINE:
                raise Refusal(400, "a line of the chunked body is too long")
            if self._line.endswith(b"\n"):
                line, self._line = self._line, b""
                self._read_line(line)
        return at

    def _read_line(self, line: bytes) -> None:
        if self._trailer_bytes is not None:
            self._trailer_bytes += len(line)
            if self._trailer_bytes > MAX_TRAILER_BYTES:
                raise Refusal(431, "the trailers are too long")
            valid = line.find(b"\r") == len(line) - 2 >= 0
            self.done = line == b"\r\n"
        elif self._after_data:
            valid = line == b"\r\n"
            self._after_data = False
        elif valid := bool(match := _CHUNK_SIZE.fullmatch(line)):
            assert match is not None
            self._skip = int(match[1], 16)
            self._after_data = self._skip > 0
            self._trailer_bytes = None if self._skip else 0
        if not valid:
            raise Refusal(400, "the chunked body is malformed")
