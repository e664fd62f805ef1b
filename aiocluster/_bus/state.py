"""`State`: values that every process of a cluster shares."""

from datetime import timedelta
from functools import cached_property
from typing import Any

import orjson

from .codec import not_json
from .end import End
from .lock import Lock, SyncLock
from .sync import blocking, require_seconds

Ttl = float | timedelta | None


class State:
    """Keys are strings and values are JSON. Each call is atomic. A `ttl` is in seconds."""

    def __init__(self, end: End) -> None:
        self._end = end

    @cached_property
    def sync(self) -> "SyncState":
        """The same calls for threads. They block."""
        return SyncState(self)

    async def get(self, key: str, default: Any = None) -> Any:
        found = await self._end.call("get", *_arguments(key))
        return default if found is None else _value_in(found, key)

    async def set(self, key: str, value: object, *, ttl: Ttl = None) -> None:
        """Replace the value, and its expiry too."""
        await self._end.call("set", *_arguments(key, ttl, value))

    async def delete(self, key: str) -> bool:
        """Returns whether there was such a key."""
        return bool(await self._end.call("delete", *_arguments(key)))

    async def setdefault(self, key: str, default: object, *, ttl: Ttl = None) -> Any:
        """Set the key if it is missing. Returns the value that it then has."""
        return _value_in(await self._end.call("setdefault", *_arguments(key, ttl, default)), key)

    async def compare_and_set(
        self, key: str, expected: object, value: object, *, ttl: Ttl = None
    ) -> bool:
        """Set the key if it holds `expected`, and return whether it did. Missing counts as None."""
        return bool(await self._end.call("compare_and_set", *_arguments(key, ttl, expected, value)))

    async def incr(self, key: str, by: int = 1, *, ttl: Ttl = None) -> int:
        """Add to a counter, and return its new value. The `ttl` starts when the key is made."""
        if type(by) is not int:
            raise TypeError(f"incr adds a whole number to {key!r}, not {by!r}.")
        total: int = await self._end.call("incr", *_arguments(key, ttl, by))
        return total

    def lock(self, key: str, *, timeout: float | None = None) -> Lock:
        """An async context manager. It is fair, and is freed if its holder dies."""
        return Lock(self._end, f"user:{_arguments(key)[0]}", require_seconds("timeout", timeout))


class SyncState:
    def __init__(self, state: State) -> None:
        self._state = state
        self.get = blocking(state._end, state.get)
        self.set = blocking(state._end, state.set)
        self.delete = blocking(state._end, state.delete)
        self.setdefault = blocking(state._end, state.setdefault)
        self.compare_and_set = blocking(state._end, state.compare_and_set)
        self.incr = blocking(state._end, state.incr)

    def lock(self, key: str, *, timeout: float | None = None) -> SyncLock:
        return SyncLock(self._state._end, self._state.lock(key, timeout=timeout))


def _value_in(found: list[Any] | str, key: str) -> Any:
    """A back end wraps a value in a list, or leaves to us a text that it cannot vouch for."""
    try:
        return orjson.loads(found) if isinstance(found, str) else found[0]
    except orjson.JSONDecodeError:
        raise not_json(key) from None


def _arguments(key: str, ttl: Ttl = None, *values: object) -> tuple[Any, ...]:
    if not isinstance(key, str):
        raise TypeError(f"A key is a string, not {key!r}.")
    return key, ttl if ttl is None else require_seconds("ttl", ttl, zero=False), *values
