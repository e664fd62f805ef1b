"""What crosses the bus: one line of JSON each, `[op, peer, id, type, data]`.

On the way to the hub, the peer is the destination. On the way from it, it is the sender.
An id other than 0 means that the sender waits for an answer.

A tab stands before bulky data, so that the hub can pass it on or store it unparsed. To JSON it is
white space, and orjson writes no other.
"""

import marshal
import math
import re
from typing import Any, Final

import orjson

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
BULKY_BYTES = 2048

# Peers. Worker ids start at 1.
PRIMARY: Final = 0
ANY: Final = -1
EVERY_WORKER: Final = -101  # These two are not for users, so no slip of theirs gives one.
HUB: Final = -102
ELSEWHERE: Final = 2**31 - 1  # The sender of what other clusters broadcast.

# Ops that reach a handler.
MESSAGE: Final = 0
BROADCAST: Final = 1
JOB: Final = 2  # A message to ANY, once the hub has chosen.
# Ops about one request or call.
REPLY: Final = 3
FAIL: Final = 4  # The type names the error. The data is its arguments.
PROGRESS: Final = 5
CANCEL: Final = 6  # It also gives up a lock.
LEASE: Final = 7  # Until when a lock is certain to be held, on the monotonic clock.
# Flow control: see credit.py.
MARK: Final = 8
CREDIT: Final = 9
# Ops between an end and the hub.
CALL: Final = 10  # On the shared state. The type is the key; the data, a name and arguments.
MEMBER: Final = 11  # The peer's state is now the type.
HANDLES: Final = 12  # The data is the handler's concurrency.
TAKEN: Final = 13  # A message that the hub did not count has taken one of those slots.
DONE: Final = 14  # A slot is free. For a job, the data is its sender.

Envelope = list[Any]

_dumps, _loads, _NEWLINE = orjson.dumps, orjson.loads, orjson.OPT_APPEND_NEWLINE
_class_of = type
_UNCHANGED = frozenset({str, int, bool, type(None)})
# How marshal writes NaN and infinity: a tag, with or without its flag, and then a double.
_NOT_FINITE = [re.compile(tag + rb".{6}[\xf0-\xff][\x7f\xff]", re.S) for tag in (b"g", b"\xe7")]


def encode(op: int, peer: int, id: int, type: str, data: object) -> bytes:
    """For what comes from users: it refuses what would not arrive as it was sent."""
    if type.__class__ is not str:
        require_type(type)
    envelope = [op, peer, id, type, data]
    try:
        line = _dumps(envelope, None, _NEWLINE)
    except TypeError as error:
        why = "it is nested too deeply, or in itself" if "Recursion" in str(error) else error
        raise TypeError(f"The data for {type!r} is not JSON: {why}.") from None
    if len(line) > BULKY_BYTES:
        return _encode_bulky(envelope, line)
    kind = data.__class__
    items: Any = data.values() if kind is dict else data if kind is list else (data,)  # type: ignore[attr-defined]
    if not (_UNCHANGED.issuperset(map(_class_of, items)) or _is_intact(envelope, line)):
        require_json(data, f"The data for {type!r}")
    return line


def _encode_bulky(envelope: Envelope, line: bytes) -> bytes:
    *front, data = op, peer, _, type, _ = envelope
    if len(line) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"The data for {type!r} is {len(line):,} bytes, over the limit of "
            f"{MAX_MESSAGE_BYTES:,}. Send it in parts, or send the path of a file."
        )
    if not (_is_bulk_intact(data, line) or _is_intact(envelope, line)):
        require_json(data, f"The data for {type!r}")
    # A call's value is the last of its arguments.
    at = len(_dumps([*front, data[:-1]])) - 1 if op == CALL else len(_dumps(front))
    if peer == PRIMARY or len(line) - at < BULKY_BYTES // 2:
        return line
    return b"\t".join((line[:at], memoryview(line)[at:]))


def _is_bulk_intact(data: Any, line: bytes) -> bool:
    """As `_is_intact`, in ways that take longer to begin, and less for each value."""
    try:
        packed = marshal.dumps(data, 4)
    except ValueError:
        return False
    return line.find(b"null") < 0 or not any(pattern.search(packed) for pattern in _NOT_FINITE)


def _is_intact(envelope: Envelope, line: bytes) -> bool:
    """orjson turns NaN, dates and more into something else. These tests are quicker than a walk."""
    if line.find(b"null") >= 0:  # What NaN becomes. On bytes, `in` is several times slower.
        return bool(_loads(line) == envelope)
    try:
        marshal.dumps(envelope[4], 2)  # It takes only built-in types.
    except ValueError:
        return False
    return True


def pack(envelope: Envelope) -> bytes:
    """For our own envelopes, and those that their sender has checked."""
    return _dumps(envelope, None, _NEWLINE)


def require_type(type: object) -> None:
    if not isinstance(type, str):
        raise TypeError(f'A message\'s type is a string, as in bus.on("resize"), not {type!r}.')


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


def not_json(key: str) -> TypeError:
    return TypeError(f"Another program has put what is not JSON in {key!r}.")


def name_of(peer: int) -> str:
    names = {PRIMARY: "the primary", HUB: "the primary", ANY: "any worker"}
    return "the workers" if peer == EVERY_WORKER else names.get(peer, f"worker {peer}")


class Decoder:
    def __init__(self, *, parses_bulk: bool = True) -> None:
        self._parses_bulk = parses_bulk
        self._partial: list[bytes] = []

    def feed(self, data: bytes) -> list[Envelope]:
        end = data.rfind(b"\n")
        if end < 0:
            self._partial.append(data)
            return []
        lines = b"".join([*self._partial, data[:end]])
        self._partial = [data[end + 1 :]]
        if not self._parses_bulk and lines.find(b"\t") >= 0:
            return list(map(_decode_front, lines.split(b"\n")))
        envelopes: list[Envelope] = _loads(b"[%b]" % lines.replace(b"\n", b","))  # In one call.
        return envelopes


def _decode_front(line: bytes) -> Envelope:
    if (tab := line.find(b"\t")) < 0:
        envelope: Envelope = _loads(line)
    elif line.startswith(b"[%d," % CALL):
        envelope = _loads(line[:tab] + b"0]]")
        envelope[4][-1] = orjson.Fragment(line[tab + 1 : -2])
    else:
        envelope = _loads(line[:tab] + b"0]")
        envelope[4] = orjson.Fragment(line[tab + 1 : -1])
    return envelope
