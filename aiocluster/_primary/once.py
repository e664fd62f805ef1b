"""Choosing the one worker of a generation that runs its `once` jobs. The others wait."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._channel import frames
from .._core import events

if TYPE_CHECKING:
    from .worker import WorkerProcess


class Once:
    def __init__(self) -> None:
        self._done = False
        self._waiting: list[WorkerProcess] = []  # The first of them is running the jobs.

    def ask(self, worker: WorkerProcess) -> None:
        if self._done:
            worker.channel.send(frames.RunOnce(run=False))
            return
        self._waiting.append(worker)
        worker.primary.report(events.Clock(worker.id, running=False))  # They have no deadline.
        if len(self._waiting) == 1:
            worker.channel.send(frames.RunOnce(run=True))

    def finish(self) -> None:
        self._done = True
        waiting, self._waiting = self._waiting, []
        for worker in waiting:
            if worker is not waiting[0]:
                worker.channel.send(frames.RunOnce(run=False))
            worker.primary.report(events.Clock(worker.id, running=True))

    def leave(self, worker: WorkerProcess) -> None:
        """If the runner failed, the others are dismissed. If it was scaled away, they go on."""
        if worker in self._waiting:
            was_running = worker is self._waiting[0]
            self._waiting.remove(worker)
            if was_running and self._waiting and self._waiting[0].state == "starting":
                self._waiting[0].channel.send(frames.RunOnce(run=True))
