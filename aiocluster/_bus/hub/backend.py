"""What holds the shared state, as the hub sees it."""

from typing import Any, NamedTuple, Protocol

import orjson

from ..codec import FAIL, HUB, LEASE, PROGRESS, REPLY, pack
from ..link import Link

MIN_COUNT, MAX_COUNT = -(2**63), 2**63 - 1  # As in Redis.


class Caller(NamedTuple):
    link: Link
    id: int

    def answer(self, result: object) -> None:
        self.link.write(pack([REPLY, HUB, self.id, "", result]))

    def refuse(self, error: Exception) -> None:
        self.link.put([FAIL, HUB, self.id, type(error).__name__, [str(error)]])

    def must_wait(self) -> None:
        self.link.put([PROGRESS, HUB, self.id, "", None])

    def lease(self, until: float) -> None:
        self.link.put([LEASE, HUB, self.id, "", until])


class Backend(Protocol):
    @property
    def busy(self) -> bool:
        """Whether further calls should wait."""

    def call(self, caller: Caller, name: str, arguments: list[Any]) -> None:
        """One of `State`'s methods, with its key, its ttl and then its values."""

    def lock(self, caller: Caller, key: str) -> None:
        """Answer once the caller holds it."""

    def unlock(self, caller: Caller, key: str) -> None:
        """Whether it holds it or is waiting."""


def holds(stored: bytes | None, expected: object) -> bool:
    """Equal as JSON: the order of keys does not matter, and 1, 1.0 and true all differ."""
    both = (orjson.loads(stored or b"null"), expected)
    return len({orjson.dumps(value, option=orjson.OPT_SORT_KEYS) for value in both}) == 1


def not_a_counter(key: str) -> TypeError:
    return TypeError(f"incr needs a whole number, and {key!r} holds something else.")


def overflow(key: str) -> OverflowError:
    return OverflowError(f"incr would take {key!r} beyond 64 bits.")
