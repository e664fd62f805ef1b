"""Credit for one sender's broadcasts, which go at the pace of the slowest worker."""

import asyncio
from collections.abc import Callable, Iterable

from .. import credit


class Fanout:
    def __init__(self, grant: Callable[[int], None], give_up_on: Callable[[int], None]) -> None:
        self._grant = grant
        self._give_up_on = give_up_on
        self._credits: dict[int, int] = {}
        self._marked = self._granted = 0
        self._timer: asyncio.TimerHandle | None = None

    def mark(self, total: int, workers: Iterable[int]) -> None:
        for worker in workers:
            self._credits.setdefault(worker, self._marked)  # It owes nothing from before it came.
        self._marked = total
        self._update()

    def credit(self, worker: int, total: int) -> None:
        if total > self._credits.get(worker, total):
            self._credits[worker] = total
            self._update()

    def forget(self, worker: int) -> None:
        self._credits.pop(worker, None)
        self._update()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _update(self) -> None:
        if (least := min(self._credits.values(), default=self._marked)) > self._granted:
            self._granted = least
            self.close()
            self._grant(least)
        if self._marked - self._granted >= credit.WINDOW and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(credit.FULL_TIMEOUT, self.move_on)

    def move_on(self) -> None:
        if self._timer is None:  # No one is holding them up.
            return
        self.close()
        for worker in [w for w, total in self._credits.items() if total <= self._granted]:
            self._give_up_on(worker)
