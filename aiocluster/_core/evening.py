"""The `balanced` policy: when to move busy connections, and how many from whom to whom."""

from collections.abc import Mapping

LOOK_EVERY = 0.2
LASTING = (
    0.55  # Workers count twice a second, each at its own time. A shorter gap may be only that.
)
SETTLE = 1.1  # For moves to be made, and then counted.
TOLERANCE = 0.05  # Of the mean, between the busiest worker and the least busy.


class Evener:
    def __init__(self) -> None:
        self._uneven_since: float | None = None
        self._next_look = 0.0

    def plan(self, loads: Mapping[int, int], now: float) -> dict[int, int]:
        """How many each worker should gain, or if negative lose. Empty: leave things be."""
        if now < self._next_look:
            return {}
        counts = loads.values()
        if not loads or max(counts) - min(counts) <= max(1, TOLERANCE * sum(counts) / len(loads)):
            self._uneven_since = None
            return {}
        if self._uneven_since is None:
            self._uneven_since = now
        if now - self._uneven_since < LASTING:
            return {}
        self._uneven_since, self._next_look = None, now + SETTLE
        level, spare = divmod(sum(counts), len(loads))
        busiest_first = sorted(loads, key=loads.__getitem__, reverse=True)  # They keep the spare.
        changes = {id: level + (rank < spare) - loads[id] for rank, id in enumerate(busiest_first)}
        return {id: change for id, change in changes.items() if change}
