"""How long to wait before trying again."""

from dataclasses import dataclass

FIRST_DELAY = 0.1
MAX_CRASH_DELAY = 1.0  # Short, so that a poisonous request cannot keep the service down.
MAX_START_DELAY = 30.0
STABLE_AFTER = 5.0  # A worker that served this long did not die of starting.


@dataclass
class Backoff:
    until: float = 0.0
    _crashes: int = 0
    _failed_starts: int = 0

    def crashed(self, served_for: float, now: float) -> float:
        """A serving worker died. The first of a streak is replaced at once."""
        self._crashes = 1 if served_for >= STABLE_AFTER else self._crashes + 1
        return self._wait(self._crashes - 1, MAX_CRASH_DELAY, now)

    def failed_to_start(self, now: float) -> float:
        self._failed_starts += 1
        return self._wait(self._failed_starts, MAX_START_DELAY, now)

    def started(self) -> None:
        self._failed_starts = 0
        self.until = 0.0

    def _wait(self, streak: int, limit: float, now: float) -> float:
        delay = min(FIRST_DELAY * 2.0 ** min(streak - 1, 20), limit) if streak else 0.0
        self.until = now + delay
        return delay
