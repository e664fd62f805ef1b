"""From an app's status and headers to the bytes of a response's head."""

import re
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

_STATUS_LINES = {
    status: b"HTTP/1.1 %d %b\r\n"
    % (status, HTTPStatus(status).phrase.encode() if status in set(HTTPStatus) else b"")
    for status in range(200, 600)
}
_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROLS = bytes([*range(9), *range(10, 32), 127])
_NOTED = (b"content-length", b"transfer-encoding", b"connection", b"date")
_MAX_NAMES = 1000

# Names that were found valid: each as it begins a line, and in lower case if it is one to note.
_names: dict[bytes, tuple[bytes, bytes | None]] = {}


def status_line(status: int) -> bytes:
    try:
        return _STATUS_LINES[status]
    except (KeyError, TypeError):
        raise RuntimeError(f"A response's status is from 200 to 599, not {status!r}.") from None


def serialize(headers: Iterable[Any]) -> tuple[bytes, dict[bytes, bytes]]:
    """The lines, and the values of those that bear on the framing."""
    parts: list[bytes] = []
    noted: dict[bytes, bytes] = {}
    for name, value in headers:
        start, kind = _names.get(name) or _learn(name)
        if kind is not None:
            if kind == b"content-length" and (kind in noted or not value.isdigit()):
                raise RuntimeError("A response has one Content-Length, which is a whole number.")
            noted[kind] = value
            if kind in (b"transfer-encoding", b"connection"):  # The server has the last word.
                continue
        parts += (start, value, b"\r\n")
    lines = b"".join(parts)
    if (len(lines) - len(lines.translate(None, _CONTROLS))) * 3 != len(parts) * 2:
        raise RuntimeError("A response header has a line break or another control character.")
    return lines, noted


def _learn(name: bytes) -> tuple[bytes, bytes | None]:
    if not isinstance(name, bytes) or not _TOKEN.fullmatch(name):
        raise RuntimeError(f"{name!r} cannot be the name of a response header.")
    known = name + b": ", name.lower() if name.lower() in _NOTED else None
    if len(_names) < _MAX_NAMES:
        _names[name] = known
    return known
