"""Messages on the wire: one line of JSON each, `[peer, type, data]`.

On the way to the primary the peer is the destination. On the way from it, it is the sender.
"""

import math
from typing import Any

import orjson

MAX_MESSAGE_BYTES = 16 * 1024 * 1024

Envelope = list[Any]


def encode(peer: int, type: str, data: object) -> bytes:
    envelope = [peer, type, data]
    try:
        line = orjson.dumps(envelope, option=orjson.OPT_APPEND_NEWLINE)
    except TypeError as error:
        raise TypeError(f"The data of a {type!r} message is not JSON: {error}.") from None
    if len(line) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"A {type!r} message of {len(line):,} bytes is over the limit of "
            f"{MAX_MESSAGE_BYTES:,}. Send it in parts, or send the path of a file."
        )
    # orjson turns NaN, dates and more into something else. A round trip is the quickest test.
    if orjson.loads(line) != envelope:
        require_json(data, f"The data of a {type!r} message")
    return line


def require_json(value: object, what: str) -> None:
    """Raise TypeError if JSON would change `value`, beyond making lists of tuples."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"{what} is not JSON: the key {key!r} is not a string.")
            require_json(item, what)
    elif isinstance(value, list | tuple):
        for item in value:
            require_json(item, what)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise TypeError(f"{what} is not JSON: it holds {value}.")
    elif not (value is None or isinstance(value, str | int)):
        raise TypeError(f"{what} is not JSON: it holds a {type(value).__name__}.")


def relay(sender: int, envelope: Envelope) -> bytes:
    """The line that passes a received message on. Its sender has checked it."""
    return orjson.dumps([sender, envelope[1], envelope[2]], option=orjson.OPT_APPEND_NEWLINE)


class Decoder:
    def __init__(self) -> None:
        self._partial: list[bytes] = []

    def feed(self, data: bytes) -> list[Envelope]:
        end = data.rfind(b"\n")
        if end < 0:
            self._partial.append(data)
            return []
        lines = b"".join([b"[", *self._partial, data[:end].replace(b"\n", b","), b"]"])
        self._partial = [data[end + 1 :]]
        envelopes: list[Envelope] = orjson.loads(lines)  # All of them in one call.
        return envelopes
