"""The `round-robin` and `sticky` policies: which worker gets each connection, and when."""

import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from zlib import crc32

MAX_HELD = 1024  # Waiting or unacknowledged. Past it, the kernel's queue holds the rest.
MAX_BATCH = 64
REST = 0.1  # For a worker that had no descriptors for a batch.
SILENT_AFTER = 1.0

C = TypeVar("C")


def sticky_index(address: str, count: int, usable: Container[int]) -> int | None:
    """Its own index, out of `count`. If that is not usable, a second choice that is as steady."""
    key = crc32(address.encode())
    for attempt in range(32):
        if (index := _jump(key + (attempt << 32), count)) in usable:
            return index
    return next((index for index in range(count) if index in usable), None)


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
    waiting: deque[C] = field(default_factory=deque)  # Its own clients, under `sticky`.
    unanswered: int = 0  # Batches.
    batch: int = MAX_BATCH
    dealt_at: float = 0.0
    rests_until: float = 0.0


class Dealing(Generic[C]):
    """With `address_of`, it is sticky. A connection is held until a worker has acknowledged it."""

    def __init__(self, address_of: Callable[[C], str] | None) -> None:
        self.held = 0
        self._address_of = address_of
        self._hands: dict[int, _Hand[C]] = {}
        self._free: dict[
            int, _Hand[C]
        ] = {}  # With no batch unanswered, in the order of their turns.
        self._waiting: deque[C] = deque()
        self._by_index: dict[int, _Hand[C]] = {}  # Those that are not resting.
        self._resting: deque[_Hand[C]] = deque()
        self._with_clients: dict[int, _Hand[C]] = {}
        self._count = 0
        self._next_relief = 0.0

    @property
    def room(self) -> int:
        return max(MAX_HELD - self.held, 0)

    @property
    def wake_at(self) -> float:
        """When to call `deal` again, if nothing else has happened."""
        times = [self._resting[0].rests_until] if self._resting else []
        if not self.room and self._with_clients:
            times.append(self._next_relief)
        return min(times, default=math.inf)

    def seat(self, indexes: dict[int, int]) -> None:
        """The workers that are serving now: each id's index."""
        for hand in self._hands.values():
            self._take_back(hand)
        self._hands = {id: self._hands.get(id) or _Hand(id, i) for id, i in indexes.items()}
        for id, hand in self._hands.items():
            hand.index = indexes[id]
        self._resting = deque(hand for hand in self._resting if hand.id in indexes)
        awake = [hand for hand in self._hands.values() if hand not in self._resting]
        self._by_index = {hand.index: hand for hand in awake}
        self._free = {hand.id: hand for hand in awake if not hand.unanswered}
        self._count = max(indexes.values(), default=-1) + 1

    def add(self, connection: C) -> None:
        self.held += 1
        self._waiting.append(connection)

    def answered(self, id: int, batch: list[C], now: float, *, taken: bool) -> None:
        """A worker that died without answering has refused."""
        if taken:
            self.held -= len(batch)
        else:
            self._waiting.extendleft(reversed(batch))
        if (hand := self._hands.get(id)) is None:
            return
        hand.unanswered -= 1
        hand.batch = min(hand.batch * 2, MAX_BATCH) if taken else max(len(batch) // 4, 1)
        if hand in self._resting:
            return
        if not taken and len(batch) == 1:
            hand.rests_until = now + REST
            self._resting.append(hand)
            self._by_index.pop(hand.index, None)
            self._take_back(hand)
        elif not hand.unanswered:
            self._free[id] = hand

    def deal(self, now: float) -> list[tuple[int, list[C]]]:
        """The batches to send now, each with its worker's id."""
        while self._resting and self._resting[0].rests_until <= now:
            hand = self._resting.popleft()
            self._by_index[hand.index] = hand
            if not hand.unanswered:
                self._free[hand.id] = hand
        batches = self._deal_by_address(now) if self._address_of else self._deal_in_turn()
        for id in batches:
            hand = self._free.pop(id)
            hand.unanswered += 1
            hand.dealt_at = now
        return list(batches.items())

    def deal_all(self, now: float) -> Iterator[tuple[int, list[C]]]:
        """At a stop, when there will be no later chance."""
        while True:
            self._free = {hand.id: hand for hand in self._by_index.values()}
            if not (batches := self.deal(now)):
                return
            yield from batches

    def _deal_in_turn(self) -> dict[int, list[C]]:
        batches: dict[int, list[C]] = {}
        waiting = self._waiting
        hands: Iterable[_Hand[C]] = self._free.values()
        while waiting and hands:
            for hand in hands:
                batches.setdefault(hand.id, []).append(waiting.popleft())
                if not waiting:
                    return batches
            hands = [hand for hand in hands if len(batches[hand.id]) < hand.batch]
        return batches

    def _deal_by_address(self, now: float) -> dict[int, list[C]]:
        self._sort(self._by_index)
        self._next_relief = now + SILENT_AFTER / 2
        if not self.room:  # One blocked worker's clients must not keep everyone else's out.
            awake = {
                index: hand
                for index, hand in self._by_index.items()
                if not hand.unanswered or now - hand.dealt_at < SILENT_AFTER
            }
            for hand in list(self._with_clients.values()) if awake else ():
                if hand.index not in awake:
                    self._take_back(hand)
            self._sort(awake)
        batches = {}
        for id in self._with_clients.keys() & self._free.keys():
            hand = self._hands[id]
            batches[id] = [
                hand.waiting.popleft() for _ in range(min(hand.batch, len(hand.waiting)))
            ]
            if not hand.waiting:
                del self._with_clients[id]
        return batches

    def _sort(self, hands: dict[int, _Hand[C]]) -> None:
        assert self._address_of is not None
        while self._waiting and hands:
            connection = self._waiting.popleft()
            index = sticky_index(self._address_of(connection), self._count, hands)
            assert index is not None
            hand = hands[index]
            hand.waiting.append(connection)
            self._with_clients[hand.id] = hand

    def _take_back(self, hand: _Hand[C]) -> None:
        self._waiting.extendleft(reversed(hand.waiting))
        hand.waiting.clear()
        self._with_clients.pop(hand.id, None)
