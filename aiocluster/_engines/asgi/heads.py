"""From an app's status and headers to the bytes of a response's head."""

import re
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {n: b"HTTP/1.1 %d %b\r\n" % (n, _PHRASES.get(n, b"")) for n in range(200, 600)}
_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROLS = bytes([*range(9), *range(10, 32), 127])
_NOTED = (b"content-length", b"transfer-encoding", b"connection", b"date", b"set-cookie")
_MAX_REMEMBERED = 1000
_MAX_REMEMBERED_BYTES = 1024

# Its lines; its Content-Length; whether it has a Date; whether it asks to close the connection.
Head = tuple[bytes, int | None, bool, bool]

# An app's responses differ in little but their length, so most heads have been made before.
known: dict[tuple[Any, ...], Head] = {}
# Names that were found valid: each as it begins a line, and in lower case if it is one to note.
_names: dict[bytes, tuple[bytes, bytes | None]] = {}


def make(key: tuple[Any, ...], *, remember: bool) -> Head:
    """`key` is the status, followed by the headers."""
    try:
        status_line = _STATUS_LINES[key[0]]
    except (KeyError, TypeError):
        raise RuntimeError(f"A response's status is from 200 to 599, not {key[0]!r}.") from None
    lines, noted = serialize(key[1:])
    head = (
        status_line + lines,
        int(noted[b"content-length"]) if b"content-length" in noted else None,
        b"date" in noted,
        b"connection" in noted and b"close" in noted[b"connection"].lower(),
    )
    if remember and len(lines) <= _MAX_REMEMBERED_BYTES and b"set-cookie" not in noted:
        if len(known) >= _MAX_REMEMBERED:
            known.clear()
        known[key] = head
    return head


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
    if len(_names) < _MAX_REMEMBERED:
        _names[name] = known
    return known
