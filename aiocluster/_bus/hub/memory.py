"""Shared state in the primary's own memory."""

import asyncio
import math
from collections import OrderedDict
from time import monotonic
from typing import Any

from orjson import Fragment, dumps

from ..._errors import StateFullError
from ..._os.memory import within_cap
from .backend import MAX_COUNT, MIN_COUNT, Caller, holds, not_a_counter, overflow

DEFAULT_LIMIT = 512 * 1024 * 1024
KEY_OVERHEAD = 240  # About what Python spends on an entry, beyond its text.
_SWEEP_STEP = 2000  # Keys removed in one turn of the loop.


class MemoryBackend:
    busy = False

    def __init__(self, limit: int | None = None) -> None:
        self.size = 0
        self._limit = limit or within_cap(DEFAULT_LIMIT)
        self._entries: dict[str, tuple[bytes, float]] = {}  # The JSON, and when it expires.
        self._expiring: dict[int, set[str]] = {}  # By the second in which they do.
        self._swept = int(monotonic())  # No earlier second has any.
        self._sweeper: asyncio.TimerHandle | None = None
        self._locks: dict[str, OrderedDict[Caller, None]] = {}  # The first in each holds it.

    def call(self, caller: Caller, name: str, arguments: list[Any]) -> None:
        try:
            result = getattr(self, name)(*arguments)
        except (TypeError, OverflowError, StateFullError) as error:
            caller.refuse(error)
        else:
            caller.answer(result)

    def lock(self, caller: Caller, key: str) -> None:
        queue = self._locks.setdefault(key, OrderedDict())
        queue[caller] = None
        if len(queue) == 1:
            caller.answer(None)
        else:
            caller.must_wait()

    def unlock(self, caller: Caller, key: str) -> None:
        queue = self._locks[key]
        held = next(iter(queue)) == caller
        del queue[caller]
        if not queue:
            del self._locks[key]
        elif held:
            next(iter(queue)).answer(None)

    # The calls

    def get(self, key: str, _: None) -> list[Fragment] | None:
        entry = self._find(key)
        return [Fragment(entry[0])] if entry else None

    def set(self, key: str, ttl: float | None, value: object) -> None:
        # A copy, since orjson's result keeps the whole buffer that it was written in.
        self._store(key, bytes(memoryview(dumps(value))), _expiry(ttl))

    def delete(self, key: str, _: None) -> bool:
        if found := self._find(key) is not None:
            self._remove(key)
        return found

    def setdefault(self, key: str, ttl: float | None, value: object) -> list[object]:
        if entry := self._find(key):
            return [Fragment(entry[0])]
        self.set(key, ttl, value)
        return [value]

    def compare_and_set(self, key: str, ttl: float | None, expected: object, value: object) -> bool:
        entry = self._find(key)
        if matches := holds(entry[0] if entry else None, expected):
            self.set(key, ttl, value)
        return matches

    def incr(self, key: str, ttl: float | None, by: int) -> int:
        text, expiry = self._find(key) or (b"0", _expiry(ttl))
        try:
            total = int(text) + by
        except ValueError:
            raise not_a_counter(key) from None
        if not MIN_COUNT <= total <= MAX_COUNT:
            raise overflow(key)
        self._store(key, b"%d" % total, expiry)
        return total

    # The entries

    def _find(self, key: str) -> tuple[bytes, float] | None:
        entry = self._entries.get(key)
        if entry is not None and entry[1] <= monotonic():
            self._remove(key)
            return None
        return entry

    def _store(self, key: str, text: bytes, expiry: float) -> None:
        old = self._entries.get(key)
        growth = len(text) - len(old[0]) if old else len(text) + len(key) + KEY_OVERHEAD
        if self.size + growth > self._limit:
            if self._remove_expired():
                self._store(key, text, expiry)
                return
            raise StateFullError(
                f"Cannot write {key!r}: the shared state is at its limit of {self._limit:,} bytes. "
                "Delete keys, give them a ttl, or raise state_limit."
            )
        self._entries[key] = text, expiry
        self.size += growth
        if old is None or old[1] != expiry:
            self._reschedule(key, old[1] if old else math.inf, expiry)

    def _remove(self, key: str) -> None:
        text, expiry = self._entries.pop(key)
        self.size -= len(text) + len(key) + KEY_OVERHEAD
        self._reschedule(key, expiry, math.inf)

    def _reschedule(self, key: str, old: float, new: float) -> None:
        if old < math.inf:
            (keys := self._expiring[int(old)]).discard(key)
            if not keys:
                del self._expiring[int(old)]
        if new < math.inf:
            if not self._expiring:
                self._swept = int(monotonic())
            self._expiring.setdefault(int(new), set()).add(key)
            self._sweeper = self._sweeper or asyncio.get_running_loop().call_later(1, self._sweep)

    def _sweep(self) -> None:
        delay = 0 if self._remove_expired() else 1
        loop = asyncio.get_running_loop()
        self._sweeper = loop.call_later(delay, self._sweep) if self._expiring else None

    def _remove_expired(self) -> bool:
        """A step's worth of those whose second has passed. Returns whether there were any."""
        while self._swept < int(monotonic()):
            if keys := self._expiring.get(self._swept):
                for key in [keys.pop() for _ in range(min(len(keys) - 1, _SWEEP_STEP))] or [*keys]:
                    self._remove(key)
                return True
            self._swept += 1
        return False

    def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()


def _expiry(ttl: float | None) -> float:
    return math.inf if ttl is None else monotonic() + ttl
