"""Shared memory with one slot per worker. The worker writes it; anyone reads it, with no lock."""

import mmap
from io import FileIO
from typing import Final

from .._os.descriptors import private
from .._os.syscalls import memfd_create
from .._settings import MAX_WORKERS

# A slot is eight aligned 64-bit words: one cache line, so workers do not slow each other.
HEARTBEAT: Final = 0  # time.monotonic_ns() when its loop last showed a sign of life.
CONNECTIONS: Final = 1
BEGUN: Final = 2  # Requests, in total. Less ENDED, those in flight.
ENDED: Final = 3
DRAINING: Final = 4  # 1 once it has closed its listeners.
_WORDS = 8

# Serving, starting and draining workers together. Untouched pages cost nothing.
_SLOTS = 8 * MAX_WORKERS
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

    def claim(self) -> int:
        number = next((n for n in range(_SLOTS) if n not in self._taken), None)
        if number is None:
            raise OSError("the scoreboard is full")
        self._taken.add(number)
        self[number][:] = new_slot()
        return number

    def release(self, number: int) -> None:
        self._taken.remove(number)

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        self.file.close()
