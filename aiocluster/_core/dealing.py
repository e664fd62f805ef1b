"""The `round-robin` and `sticky` policies: which worker gets each connection, and when."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from zlib import crc32

MAX_HELD = 1024  # Waiting or unacknowledged. Past it, the kernel's queue holds the rest.
MAX_BATCH = 64
REST = 0.1  # For a worker that had no descriptors for a batch.
# How long a worker may leave a batch unanswered before those waiting for it go to others. A
# sticky client does so only once the queue is full, where it would keep everyone else out.
PATIENCE = 0.01
STICKY_PATIENCE = 1.0

C = TypeVar("C")


def sticky_index(address: str, count: int, is_usable: Callable[[int], bool]) -> int | None:
    """Its own index, out of `count`. If that is not usable, a second choice that is as steady."""
    key = crc32(address.encode())
    for attempt in range(32):
        if is_usable(index := _jump(key + (attempt << 32), count)):
            return index
    return next(filter(is_usable, range(count)), None)


def _jump(key: int, count: int) -> int:
    """Lamping and Veach's consistent hash: one more worker takes keys, and no other key moves."""
    index = following = 0
    while following < count:
        index = following
        key = (key * 2862933555777941757 + 1) % 2**64
        following = ((index + 1) << 31) // ((key >> 33) + 1)
    return index


@dataclass(eq=False)
class _Hand(Generic[C]):
    id: int
    index: int
    waiting: deque[C] = field(default_factory=deque)  # For it to answer its last batch.
    unanswered: int = 0  # Batches.
    batch: int = MAX_BATCH
    dealt_at: float = 0.0
    rests_until: float = 0.0


class Dealing(Generic[C]):
    """With `address_of`, it is sticky. A connection is held until a worker has acknowledged it."""

    def __init__(self, address_of: Callable[[C], str] | None, most: int = MAX_HELD) -> None:
        self.held = 0
        self._most = most
        self.wake_at = math.inf  # When to call `deal` again, if nothing else has happened.
        self._address_of = address_of
        self._hands: dict[int, _Hand[C]] = {}  # By id.
        self._by_index: dict[int, _Hand[C]] = {}
        self._count = self._turn = 0
        self._unsorted: deque[C] = deque()
        self._awaited: dict[int, _Hand[C]] = {}  # Those with connections waiting.

    @property
    def room(self) -> int:
        return max(self._most - self.held, 0)

    def seat(self, indexes: dict[int, int]) -> None:
        """The workers that are serving now: each id's index."""
        for hand in list(self._awaited.values()):
            self._take_back(hand)
        self._hands = {id: self._hands.get(id) or _Hand(id, i) for id, i in indexes.items()}
        for id, hand in self._hands.items():
            hand.index = indexes[id]
        self._by_index = {hand.index: hand for hand in self._hands.values()}
        self._count = max(self._by_index, default=-1) + 1

    def add(self, connection: C) -> None:
        self.held += 1
        self._unsorted.append(connection)

    def answered(self, id: int, batch: list[C], now: float, *, taken: bool) -> None:
        """A worker that died without answering has refused."""
        if taken:
            self.held -= len(batch)
        else:
            if id in self._awaited:  # So that they stay behind those that came first.
                self._take_back(self._awaited[id])
            self._unsorted.extendleft(reversed(batch))
        if hand := self._hands.get(id):
            hand.unanswered -= 1
            hand.batch = min(hand.batch * 2, MAX_BATCH) if taken else max(len(batch) // 4, 1)
            if not taken and len(batch) == 1:
                hand.rests_until = now + REST

    def deal(self, now: float, *, at_once: bool = False) -> list[tuple[int, list[C]]]:
        """The batches to send, each with its worker's id. `at_once` waits for no answer."""
        patience = math.inf if self.room else STICKY_PATIENCE
        if self._address_of is None:
            patience = PATIENCE

        def is_usable(index: int) -> bool:
            hand = self._by_index.get(index)
            if hand is None or now < hand.rests_until:
                return False
            return at_once or not hand.unanswered or now < hand.dealt_at + patience

        for hand in [hand for hand in self._awaited.values() if not is_usable(hand.index)]:
            self._take_back(hand)
        self._sort(is_usable)
        batches = []
        for hand in list(self._awaited.values()):
            while hand.waiting and (at_once or not hand.unanswered):
                size = min(hand.batch, len(hand.waiting))
                batches.append((hand.id, [hand.waiting.popleft() for _ in range(size)]))
                hand.unanswered += 1
                hand.dealt_at = now
            if not hand.waiting:
                del self._awaited[hand.id]
        times = [hand.dealt_at + patience for hand in self._awaited.values()]
        if self._unsorted:
            times += [hand.rests_until for hand in self._hands.values() if hand.rests_until > now]
        self.wake_at = min(times, default=math.inf)
        return batches

    def _sort(self, is_usable: Callable[[int], bool]) -> None:
        while self._unsorted:
            if self._address_of is None:
                index = self._next_in_turn(is_usable)
            else:
                index = sticky_index(self._address_of(self._unsorted[0]), self._count, is_usable)
            if index is None:
                return
            hand = self._awaited[self._by_index[index].id] = self._by_index[index]
            hand.waiting.append(self._unsorted.popleft())

    def _next_in_turn(self, is_usable: Callable[[int], bool]) -> int | None:
        for _ in range(self._count):
            index = self._turn % self._count
            self._turn = index + 1
            if is_usable(index):
                return index
        return None

    def _take_back(self, hand: _Hand[C]) -> None:
        self._unsorted.extendleft(reversed(hand.waiting))
        hand.waiting.clear()
        del self._awaited[hand.id]
