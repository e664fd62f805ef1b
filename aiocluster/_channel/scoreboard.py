"""Shared memory with one slot per worker. The worker writes it; anyone reads it, with no lock."""

import mmap
from collections.abc import Iterator
from io import FileIO
from typing import Final

from .._os.descriptors import private
from .._os.syscalls import memfd_create
from .._settings import MAX_WORKERS

# A slot is aligned 64-bit words in whole cache lines, so workers do not slow each other.
HEARTBEAT: Final = 0  # time.monotonic_ns() when its loop last showed a sign of life.
CONNECTIONS: Final = 1
BEGUN: Final = 2  # Requests, in total. Less ENDED, those in flight.
ENDED: Final = 3
DRAINING: Final = 4  # 1 once it has closed its listeners.
SERVING: Final = 5  # Its pid while it is serving, or else 0. The primary writes this one.
ASIDE_UNTIL: Final = 6  # Until then it is out of descriptors, so no peer should wait for it.
BUSY: Final = 7  # Its keep-alive connections that have lately been used.
LAG: Final = 8  # How late its last heartbeat was, in nanoseconds.
_WORDS = 16

# Serving, starting and draining workers together. Untouched pages cost nothing.
_SLOTS = 8 * MAX_WORKERS  # The first is no worker's. It holds the highest number in use.
_BYTES = _SLOTS * _WORDS * 8

Slot = memoryview


def new_slot() -> Slot:
    """One that is shared with no other process."""
    return memoryview(bytearray(_WORDS * 8)).cast("q")


class Scoreboard:
    def __init__(self, fd: int | None = None) -> None:
        self.file = private(FileIO(memfd_create("aiocluster") if fd is None else fd, "r+"))
        self.file.truncate(_BYTES)
        self._memory = mmap.mmap(self.file.fileno(), _BYTES)
        self._words = memoryview(self._memory).cast("q")
        self._taken: set[int] = set()

    def __getitem__(self, number: int) -> Slot:
        return self._words[number * _WORDS : (number + 1) * _WORDS]

    def rows(self, *words: int) -> Iterator[tuple[int, ...]]:
        """These words of each slot that may be in use."""
        table = self._words[_WORDS : (self._words[0] + 1) * _WORDS]
        return zip(*[table[word::_WORDS].tolist() for word in words], strict=True)

    def claim(self) -> int:
        number = next((n for n in range(1, _SLOTS) if n not in self._taken), None)
        if number is None:
            raise OSError("the scoreboard is full")
        self._taken.add(number)
        self[number][:] = new_slot()
        self._words[0] = max(self._taken)
        return number

    def release(self, number: int) -> None:
        self._taken.remove(number)
        self._words[0] = max(self._taken, default=0)

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        self.file.close()
