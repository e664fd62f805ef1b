"""Back-pressure from end to end, so that no one ever has to stop reading a channel.

Now and then a sender marks how many bytes it has sent to a destination, in total. The destination
credits it with those whose handlers have started. Only messages and progress reports count, so
replies, cancellations and state calls always get through.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from .._errors import BusFullError, WorkerGoneError
from .codec import EVERY_WORKER, MARK, name_of, pack

WINDOW = 4 * 1024 * 1024
MARK_EVERY = 256 * 1024
OVERHEAD = 64  # For each message, so that tiny ones are bounded in number too.
FULL_TIMEOUT = 5.0


class Window:
    """The sender's side, for one destination."""

    def __init__(self, to: int, write: Callable[[bytes], None]) -> None:
        # A message that fits in `room` takes its cost off, and is written with no more ado.
        self.room = self._granted = MARK_EVERY
        self._to = to
        self._write = write
        self._sent = self._marked = self._credit = self._waiting = 0
        self._full_since = 0.0
        self._gone = False
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()

    async def write(self, line: bytes) -> None:
        self._sent += self._granted - self.room
        self.room = self._granted = 0  # So that no one overtakes those who wait.
        self._waiting += 1
        try:
            async with self._turn:
                await self._wait_for_credit()
                self._sent = self._marked = self._sent + len(line) + OVERHEAD
                self._full_since = time.monotonic()
                self._write(line)
                self._write(pack([MARK, self._to, 0, "", self._marked]))
        finally:
            self._waiting -= 1
            if not self._waiting and self._marked - self._credit < WINDOW:
                self.room = self._granted = MARK_EVERY
        await asyncio.sleep(0)  # A loop of sends would never let anything else run.

    def credit(self, total: int) -> None:
        if total > self._credit:
            self._credit = total
            self._full_since = time.monotonic()
            self._changed.set()

    def close(self) -> None:
        self._gone = True
        self._changed.set()

    async def _wait_for_credit(self) -> None:
        # The hub gives up on a worker that holds up broadcasts, and must get to do so first.
        patience = FULL_TIMEOUT * (3 if self._to == EVERY_WORKER else 1)
        while self._marked - self._credit >= WINDOW and not self._gone:
            self._changed.clear()
            try:
                # Never no time at all: the credit may be here, and not yet read.
                async with asyncio.timeout(
                    max(self._full_since + patience - time.monotonic(), 0.01)
                ):
                    await self._changed.wait()
            except TimeoutError:
                raise BusFullError(
                    f"No message has been taken by {name_of(self._to)} for {patience:g} s. "
                    "An event loop is blocked, or the handlers cannot keep up."
                ) from None
        if self._gone:
            raise gone(self._to)


class Ledger:
    """The receiver's side, for all of its senders."""

    def __init__(self, grant: Callable[[int, int], None]) -> None:
        self._grant = grant
        self._marked: dict[int, int] = {}
        self._held: Counter[int] = Counter()

    def mark(self, sender: int, total: int) -> None:
        self._marked[sender] = total
        self._grant(sender, total - self._held[sender])

    def hold(self, sender: int, type: str, data: object) -> int:
        """A message has to wait. Returns the cost to release once it no longer does."""
        self._held[sender] += (cost := len(pack([0, 0, 0, type, data])) + OVERHEAD)
        return cost

    def release(self, sender: int, cost: int) -> None:
        self._held[sender] -= cost
        if sender in self._marked:
            self._grant(sender, self._marked[sender] - self._held[sender])
        if not self._held[sender]:
            del self._held[sender]

    def forget(self, sender: int) -> None:
        self._marked.pop(sender, None)


def gone(peer: int) -> WorkerGoneError:
    if peer > 0:
        return WorkerGoneError(f"There is no worker {peer}: it has exited, or never existed.")
    return WorkerGoneError("The bus and the state are gone: the primary has ended, or cut us off.")
