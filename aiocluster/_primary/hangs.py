"""Explaining blocked workers, and ending those that are hung."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from .._channel.scoreboard import ENDED, HEARTBEAT
from .._core.hangs import HangWatch, Verdict
from .._events import Event, Notice
from .._log import log
from .._os.stacks import is_being_debugged

if TYPE_CHECKING:
    from .worker import WorkerProcess

ANSWER_WITHIN = 1.0
_NO_STACK = "It gave no stack, so it is paused, or is waiting inside the kernel."


class Hangs:
    def __init__(
        self,
        timeout: float | None,
        workers: Mapping[int, WorkerProcess],
        publish: Callable[[Event], None],
    ) -> None:
        self._timeout = timeout
        self._workers = workers
        self._publish = publish
        self._watch = HangWatch(timeout)
        self._tasks: set[asyncio.Task[None]] = set()

    def look(self, now: float) -> None:
        alive = (worker for worker in self._workers.values() if not worker.dead)
        # A worker has no heartbeat until it is ready, or once its loop has ended.
        beats = {worker.id: _progress(worker) for worker in alive if worker.counters()[HEARTBEAT]}
        for id, verdict in self._watch.look(beats, now):
            task = asyncio.create_task(self._explain(self._workers[id], beats[id], verdict))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _explain(self, worker: WorkerProcess, progress: int, verdict: Verdict) -> None:
        stacks = worker.stacks
        answer = await stacks.ask(all_threads=verdict is Verdict.HUNG)
        stack = answer or await stacks.interrupt(all_threads=False)
        if worker.dead or is_being_debugged(worker.pid, stack):
            return
        who = f"Worker {worker.id} (pid {worker.pid})"
        if verdict is Verdict.BLOCKED:
            text = f"{who} has been blocked for about a second."
            log.warning("%s\n%s", text, stack or _NO_STACK)
            self._publish(Notice(text))
        elif _progress(worker) == progress:
            worker.hung = True
            stack = answer or await stacks.interrupt(all_threads=True) or stack
            text = f"{who} has been blocked for {self._timeout:g} s, so it is killed"
            log.error("%s (hang_timeout).\n%s", text, stack or _NO_STACK)
            worker.sigkill()


def _progress(worker: WorkerProcess) -> int:
    """One turn of a loop can be long, and still answer request after request."""
    counters = worker.counters()
    return counters[HEARTBEAT] + counters[ENDED]


async def stacks_of(worker: WorkerProcess) -> str:
    title = f"Worker {worker.id} (index {worker.index}, pid {worker.pid}, {worker.state})"
    if text := await worker.questions.ask("stacks", ANSWER_WITHIN):
        return f"{title}\n\n{text}"
    stacks = worker.stacks
    text = await stacks.ask(all_threads=True) or await stacks.interrupt(all_threads=False)
    return f"{title}\n\nIts loop is blocked, so it cannot list its tasks.\n{text or _NO_STACK}\n"
