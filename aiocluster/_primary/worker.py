"""The primary's hold on one worker."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from io import FileIO
from typing import TYPE_CHECKING, Literal

from .._channel import control, frames
from .._channel.courier import Courier
from .._channel.questions import Questions
from .._channel.scoreboard import BEGUN, ENDED, HEARTBEAT, LAG, SERVING, Slot
from .._core import events
from .._core.hangs import BEAT_EVERY
from .._core.merging import Family
from .._errors import Failure
from .._events import WorkerDraining, WorkerExited, WorkerReady, WorkerStarted
from .._log import log
from .._os import processes
from .._os.descriptors import private
from .._os.stacks import Stacks
from . import metrics
from .handle import Worker, WorkerState

if TYPE_CHECKING:
    from .primary import Primary
    from .template import Template

# Its template tells how a worker ended. If that is paused or stuck, we go on without knowing.
STATUS_PATIENCE = 1.0


class WorkerProcess:
    def __init__(self, primary: Primary, template: Template, id: int, index: int) -> None:
        self.id = id
        self.index = index
        self.generation = template.generation
        self.pid = 0  # Until it says hello. Users do not see it before that.
        self.state: WorkerState = "starting"
        self.handle = Worker(self)
        self.primary = primary
        self._template = template
        self._loop = asyncio.get_running_loop()
        self.born = self._loop.time()
        self._pidfd: FileIO | None = None
        self._failure: Failure | None = None
        self.reason: str | None = None  # Why we asked it to end.
        self.has_served = self._killed = self.dead = self.hung = False
        self.stacks = Stacks()
        self.metrics: list[Family] = []  # As it last reported them.
        self._scraping: asyncio.Task[None] | None = None
        self._wants_removal = False
        self.quiet = asyncio.Event()  # It will begin no more requests on idle connections.
        with contextlib.ExitStack() as on_error:
            ends = [on_error.enter_context(private(end)) for end in control.pair()]
            ends += [on_error.enter_context(private(end)) for end in socket.socketpair()]
            self._slot = primary.scoreboard.claim()
            on_error.pop_all()
        self.channel = control.Channel(ends[0], self._on_frame, self._on_channel_end)
        self.questions = Questions(self.channel)
        self.courier = Courier(self.channel)
        primary.switchboard.attach(id, ends[2])
        template.fork(frames.Fork(id, index, self._slot), [ends[1], ends[3]])

    def counters(self) -> Slot:
        return self.primary.scoreboard[self._slot]

    def in_flight(self) -> int:
        counters = self.counters()
        ended = counters[ENDED]  # First, or a request between the two reads would count as -1.
        return counters[BEGUN] - ended

    def lag(self) -> float:
        if not (beat := self.counters()[HEARTBEAT]):
            return 0.0
        overdue = (time.monotonic_ns() - beat) / 1e9 - BEAT_EVERY
        return round(max(self.counters()[LAG] / 1e9, overdue), 4)

    async def _tell_cluster_metrics(self) -> None:
        text = None
        try:
            text = await metrics.scrape(self.primary)
        finally:
            self.channel.send(frames.Tell("cluster", text))

    def ask_for_removal(self) -> asyncio.Future[Failure | None]:
        return self.primary.ask(lambda ticket: events.Remove(ticket, self.id))

    def _remove_at_its_own_request(self) -> None:
        def log_refusal(answer: asyncio.Future[Failure | None]) -> None:
            if failure := answer.result():
                log.warning("Worker %d asked to stop, and goes on. %s", self.id, failure)

        self._wants_removal = self.state == "starting"
        if not self._wants_removal:
            self.ask_for_removal().add_done_callback(log_refusal)

    # What the supervisor decides

    def serve(self, listeners: list[socket.socket]) -> None:
        self._become("serving")
        self.has_served = True
        if self.primary.is_scraped:  # Or it would count no request until the next scrape.
            self.channel.send(frames.Ask("metrics"))
        self.channel.send(frames.Serve(), listeners)
        log.debug("Worker %d (pid %d) is ready.", self.id, self.pid)
        self.primary.publish(WorkerReady(self.handle))
        if self._wants_removal:
            self._remove_at_its_own_request()

    def reindex(self, index: int) -> None:
        self.index = index
        self.channel.send(frames.Reindex(index))

    def drain(self, reason: str, timeout: float, *, stopping: bool) -> None:
        if self.state != "draining":
            self.reason = reason
            self._become("draining")  # First, so that no job is dealt to it after it has heard.
            if self.pid:
                self.primary.publish(WorkerDraining(self.handle, reason))
        self.channel.send(frames.Drain(timeout, stopping))

    def _become(self, state: Literal["serving", "draining"]) -> None:
        self.state = state
        self.counters()[SERVING] = self.pid if state == "serving" else 0
        self.primary.switchboard.hub.set_state(self.id, state)

    def kill(self, reason: str) -> None:
        if self.has_served:
            log.warning("Killing worker %d (pid %d): %s.", self.id, self.pid, reason)
        self.reason, self._killed = reason, True
        self._become("draining")
        if self.pid:
            self.sigkill()
        else:  # Its template has not got to it, and may never. Without us, it would leave at once.
            self._loop.call_soon(self.on_exit, None)

    def sigkill(self) -> None:
        if not self.dead:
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
                    self.stacks.connect(pid, fds[1])
                self.primary.publish(WorkerStarted(self.handle))
            case frames.Ready(speaks_http):
                self.primary.speaks_http = speaks_http
                self.primary.report(events.Ready(self.id))
            case frames.Failed(summary, traceback):
                self._failure = Failure(summary, traceback)
            case frames.Ask("cluster"):
                self._scraping = asyncio.create_task(self._tell_cluster_metrics())
            case frames.Tell(topic, report):
                if topic == "metrics":
                    self.metrics = report
                self.questions.on_answer(topic, report)
            case frames.ReplaceMe(reason) if not (reason == "SIGTERM" and self.primary.leaving):
                self.primary.recycle(self, reason)
            case frames.RemoveMe():
                self._remove_at_its_own_request()
            case frames.Notice(text, level):
                self._template.notice(text, level)
            case frames.AskOnce():
                self._template.once.ask(self)
            case frames.OnceDone():
                self._template.once.finish()
            case frames.Draining():
                self.quiet.set()
            case frames.Move():
                self.primary.distribution.move(self, frame, fds)
            case frames.Taken(taken):
                self.courier.on_answer(taken)

    def _on_channel_end(self) -> None:
        if self._pidfd is None:
            self._on_death()

    def _on_death(self) -> None:
        if self.state == "exited":
            return
        self._stop_watching()
        if self.pid and self._template.alive:
            self._loop.call_later(STATUS_PATIENCE, self.on_exit, None)
        else:
            self._loop.call_soon(self.on_exit, None)

    def _stop_watching(self) -> None:
        self.dead = True
        self.counters()[SERVING] = 0
        self.primary.distribution.on_change()
        if self._pidfd is not None and not self._pidfd.closed:
            self._loop.remove_reader(self._pidfd.fileno())
            self._pidfd.close()

    def on_exit(self, status: int | None) -> None:
        if self.state == "exited":
            return
        self.channel.read()
        self.channel.close()
        self._stop_watching()
        if self.pid and status is None:  # Or else its template has done this.
            processes.kill_group(self.pid)
        self.primary.switchboard.hub.detach(self.id)
        self.primary.scoreboard.release(self._slot)
        self.state = "exited"
        self.quiet.set()
        self.courier.on_death()
        self.questions.close()
        self.primary.retired_metrics.add(self.metrics, None)
        self.metrics = []
        last_words = f"\n{text}" if (text := self.stacks.close()) else ""
        ending = processes.describe_exit(status)
        asked = self.reason is not None
        clean = asked and not self._killed and not status
        if self.has_served and not self._killed:
            level = logging.DEBUG if clean else logging.WARNING
            log.log(level, "Worker %d (pid %d) %s.%s", self.id, self.pid, ending, last_words)
        if self.pid:
            code, number = (None, -status) if status and status < 0 else (status, None)
            reason = "hung" if self.hung else self.reason or ending
            self.primary.publish(WorkerExited(self.handle, code, number, reason, asked))
        when = "" if self.has_served else " before it was ready"
        failure = self._failure or Failure(f"Worker {self.id} {ending}{when}.", last_words[1:])
        self.primary.forget(self, failure, clean=clean)
        self._template.once.leave(self)
