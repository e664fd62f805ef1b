"""The `balanced` policy: when to move busy connections, and how many from whom to whom."""

import math
from collections.abc import Mapping

TOLERANCE = 0.05  # Of the mean, between the busiest worker and the least busy.
# How long a gap must last. Workers count twice a second, each at its own time, so a brief one may
# be only that. And clients that ask now and then open small gaps by chance, which close again.
BRIEFLY, BEYOND_CHANCE = 0.55, 20.0
UNSETTLED_FOR = 10.0  # After the workers have changed, no gap is put down to chance.
SETTLE = 1.1  # For moves to be made, and then counted.


class Evener:
    def __init__(self) -> None:
        self._gap: tuple[int, int, float] | None = None  # Between whom, and since when.
        self._workers: set[int] = set()
        self._next_look = self._settled_at = 0.0

    def plan(self, loads: Mapping[int, int], now: float) -> dict[int, int]:
        """How many each worker should gain, or if negative lose. Empty: leave things be."""
        if loads.keys() != self._workers:
            self._workers, self._settled_at, self._gap = set(loads), now + UNSETTLED_FOR, None
        if now < self._next_look or not loads:
            return {}
        busiest_first = sorted(loads, key=loads.__getitem__, reverse=True)
        mean = sum(loads.values()) / len(loads)
        tolerance = max(1, TOLERANCE * mean)
        if self._gap is None or loads[self._gap[0]] - loads[self._gap[1]] <= tolerance:
            self._gap = busiest_first[0], busiest_first[-1], now
        high, low, since = self._gap
        if (gap := loads[high] - loads[low]) <= tolerance:
            self._gap = None
            return {}
        is_real = now < self._settled_at or gap > 5 * math.sqrt(mean)
        if now - since < (BRIEFLY if is_real else BEYOND_CHANCE):
            return {}
        self._gap, self._next_look = None, now + SETTLE
        level, spare = divmod(sum(loads.values()), len(loads))  # The busiest keep the spare.
        changes = {id: level + (rank < spare) - loads[id] for rank, id in enumerate(busiest_first)}
        return {id: change for id, change in changes.items() if change}
