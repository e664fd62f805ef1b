"""`Worker`: the primary's hold on one worker, and the user's."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from io import FileIO
from typing import TYPE_CHECKING, Any, Literal

from .._bus.bus import DEFAULT_TIMEOUT
from .._channel import control, frames
from .._channel.courier import Courier
from .._channel.questions import Questions
from .._channel.scoreboard import BEGUN, ENDED, HEARTBEAT, LAG, SERVING, Slot
from .._core import events
from .._core.hangs import BEAT_EVERY
from .._core.merging import Family
from .._errors import ClusterError, Failure, WorkerGoneError
from .._events import WorkerDraining, WorkerExited, WorkerReady, WorkerStarted
from .._log import log
from .._os import processes
from .._os.descriptors import private
from .._os.stacks import Stacks
from . import metrics

if TYPE_CHECKING:
    from .primary import Primary
    from .template import Template

# Its template tells how a worker ended. If that is paused or stuck, we go on without knowing.
STATUS_PATIENCE = 1.0


class Worker:
    """One worker process. Its id is never reused; its replacement inherits its index."""

    id: int
    index: int
    generation: int
    pid: int
    state: Literal["starting", "serving", "draining", "exited"]

    def __init__(self, primary: Primary, template: Template, id: int, index: int) -> None:
        self.id = id
        self.index = index
        self.generation = template.generation
        self.pid = 0  # Until it says hello. Users do not see it before that.
        self.state = "starting"
        self._primary = primary
        self._template = template
        self._loop = asyncio.get_running_loop()
        self._born = self._loop.time()
        self._pidfd: FileIO | None = None
        self._failure: Failure | None = None
        self._reason: str | None = None  # Why we asked it to end.
        self._has_served = self._killed = self._dead = self._hung = False
        self._stacks = Stacks()
        self._metrics: list[Family] = []  # As it last reported them.
        self._scraping: asyncio.Task[None] | None = None
        self._wants_removal = False
        self._quiet = asyncio.Event()  # It will begin no more requests on idle connections.
        with contextlib.ExitStack() as on_error:
            ends = [on_error.enter_context(private(end)) for end in control.pair()]
            ends += [on_error.enter_context(private(end)) for end in socket.socketpair()]
            self._slot = primary.scoreboard.claim()
            on_error.pop_all()
        self._channel = control.Channel(ends[0], self._on_frame, self._on_channel_end)
        self._questions = Questions(self._channel)
        self._courier = Courier(self._channel)
        primary.switchboard.attach(id, ends[2])
        template.fork(frames.Fork(id, index, self._slot), [ends[1], ends[3]])

    def __repr__(self) -> str:
        return f"<Worker {self.id} index={self.index} pid={self.pid} {self.state}>"

    async def send(self, type: str, data: object = None) -> None:
        """Send this worker a message on the bus."""
        await self._primary.bus.send(type, data, to=self.id)

    async def request(
        self,
        type: str,
        data: object = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        on_progress: Callable[[Any], object] | None = None,
    ) -> Any:
        """Send this worker a message, and return what its handler does."""
        bus = self._primary.bus
        return await bus.request(type, data, to=self.id, timeout=timeout, on_progress=on_progress)

    async def restart(self) -> None:
        """Replace it with a new worker on the same code. It drains once that one is ready."""
        self._require_alive()
        ids = frozenset({self.id})
        await self._primary.change(lambda ticket: events.Replace(ticket, ids, "restart"))

    async def stop(self) -> None:
        """Drain it, and have one worker fewer. The worker with the highest index takes its own."""
        self._require_alive()
        if failure := await self._ask_for_removal():
            raise ClusterError(failure.summary)
        await self._primary.until_drains_have_begun()

    def kill(self) -> None:
        """Send SIGKILL. That counts as a crash, so the worker is replaced."""
        self._require_alive()
        self._sigkill()

    def _require_alive(self) -> None:
        if self.state == "exited":
            raise WorkerGoneError(f"Worker {self.id} has already exited.")

    def _counters(self) -> Slot:
        return self._primary.scoreboard[self._slot]

    def _in_flight(self) -> int:
        counters = self._counters()
        ended = counters[ENDED]  # First, or a request between the two reads would count as -1.
        return counters[BEGUN] - ended

    def _lag(self) -> float:
        if not (beat := self._counters()[HEARTBEAT]):
            return 0.0
        overdue = (time.monotonic_ns() - beat) / 1e9 - BEAT_EVERY
        return round(max(self._counters()[LAG] / 1e9, overdue), 4)

    async def _tell_cluster_metrics(self) -> None:
        text = None
        try:
            text = await metrics.scrape(self._primary)
        finally:
            self._channel.send(frames.Tell("cluster", text))

    def _ask_for_removal(self) -> asyncio.Future[Failure | None]:
        return self._primary.ask(lambda ticket: events.Remove(ticket, self.id))

    def _remove_at_its_own_request(self) -> None:
        def log_refusal(answer: asyncio.Future[Failure | None]) -> None:
            if failure := answer.result():
                log.warning("Worker %d asked to stop, and goes on. %s", self.id, failure)

        self._wants_removal = self.state == "starting"
        if not self._wants_removal:
            self._ask_for_removal().add_done_callback(log_refusal)

    # What the supervisor decides

    def _serve(self, listeners: list[socket.socket]) -> None:
        self._become("serving")
        self._has_served = True
        self._channel.send(frames.Serve(), listeners)
        log.debug("Worker %d (pid %d) is ready.", self.id, self.pid)
        self._primary.publish(WorkerReady(self))
        if self._wants_removal:
            self._remove_at_its_own_request()

    def _reindex(self, index: int) -> None:
        self.index = index
        self._channel.send(frames.Reindex(index))

    def _drain(self, reason: str, timeout: float, *, stopping: bool) -> None:
        if self.state != "draining":
            self._reason = reason
            self._become("draining")  # First, so that no job is dealt to it after it has heard.
            if self.pid:
                self._primary.publish(WorkerDraining(self, reason))
        self._channel.send(frames.Drain(timeout, stopping))

    def _become(self, state: Literal["serving", "draining"]) -> None:
        self.state = state
        self._counters()[SERVING] = self.pid if state == "serving" else 0
        self._primary.switchboard.hub.set_state(self.id, state)

    def _kill(self, reason: str) -> None:
        if self._has_served:
            log.warning("Killing worker %d (pid %d): %s.", self.id, self.pid, reason)
        self._reason, self._killed = reason, True
        self._become("draining")
        if self.pid:
            self._sigkill()
        else:  # Its template has not got to it, and may never. Without us, it would leave at once.
            self._loop.call_soon(self._on_exit, None)

    def _sigkill(self) -> None:
        if not self._dead:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    # What the process does

    def _on_frame(self, frame: frames.Frame, fds: list[int] | None) -> None:
        match frame:
            case frames.Hello(pid):
                self.pid = pid
                if fds:
                    self._pidfd = private(FileIO(fds[0]))
                    self._loop.add_reader(fds[0], self._on_death)
                    self._stacks.connect(pid, fds[1])
                self._primary.publish(WorkerStarted(self))
            case frames.Ready():
                self._primary.report(events.Ready(self.id))
            case frames.Failed(summary, traceback):
                self._failure = Failure(summary, traceback)
            case frames.Ask("cluster"):
                self._scraping = asyncio.create_task(self._tell_cluster_metrics())
            case frames.Tell(topic, report):
                if topic == "metrics":
                    self._metrics = report
                self._questions.on_answer(topic, report)
            case frames.ReplaceMe(reason) if not (reason == "SIGTERM" and self._primary.leaving):
                self._primary.recycle(self, reason)
            case frames.RemoveMe():
                self._remove_at_its_own_request()
            case frames.Notice(text, level):
                self._template.notice(text, level)
            case frames.AskOnce():
                self._template.once.ask(self)
            case frames.OnceDone():
                self._template.once.finish()
            case frames.Draining():
                self._quiet.set()
            case frames.Move():
                self._primary.distribution.move(self, frame, fds)
            case frames.Taken(taken):
                self._courier.on_answer(taken)

    def _on_channel_end(self) -> None:
        if self._pidfd is None:
            self._on_death()

    def _on_death(self) -> None:
        if self.state == "exited":
            return
        self._stop_watching()
        if self.pid and self._template.alive:
            self._loop.call_later(STATUS_PATIENCE, self._on_exit, None)
        else:
            self._loop.call_soon(self._on_exit, None)

    def _stop_watching(self) -> None:
        self._dead = True
        self._counters()[SERVING] = 0
        self._primary.distribution.on_change()
        if self._pidfd is not None and not self._pidfd.closed:
            self._loop.remove_reader(self._pidfd.fileno())
            self._pidfd.close()

    def _on_exit(self, status: int | None) -> None:
        if self.state == "exited":
            return
        self._channel.read()
        self._channel.close()
        self._stop_watching()
        if self.pid and status is None:  # Or else its template has done this.
            processes.kill_group(self.pid)
        self._primary.switchboard.hub.detach(self.id)
        self._primary.scoreboard.release(self._slot)
        self.state = "exited"
        self._quiet.set()
        self._courier.on_death()
        self._questions.close()
        self._primary.retired_metrics.add(self._metrics, None)
        self._metrics = []
        last_words = f"\n{text}" if (text := self._stacks.close()) else ""
        ending = processes.describe_exit(status)
        asked = self._reason is not None
        clean = asked and not self._killed and not status
        if self._has_served and not self._killed:
            level = logging.DEBUG if clean else logging.WARNING
            log.log(level, "Worker %d (pid %d) %s.%s", self.id, self.pid, ending, last_words)
        if self.pid:
            code, number = (None, -status) if status and status < 0 else (status, None)
            reason = "hung" if self._hung else self._reason or ending
            self._primary.publish(WorkerExited(self, code, number, reason, asked))
        when = "" if self._has_served else " before it was ready"
        failure = self._failure or Failure(f"Worker {self.id} {ending}{when}.", last_words[1:])
        self._primary.forget(self, failure, clean=clean)
        self._template.once.leave(self)
