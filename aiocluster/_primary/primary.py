"""Joins the supervisor to real processes: events go in, and its actions are carried out."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import assert_never

from .._bus.bus import Bus
from .._channel.scoreboard import Scoreboard
from .._core import actions, events
from .._core.merging import Totals
from .._core.supervisor import Supervisor
from .._errors import ClusterError, Failure, ReloadError, SettingsError, StartError
from .._events import Event, Notice, ReloadFailed, ReloadFinished, ReloadStarted
from .._log import log
from .._os import systemd
from .._os.listeners import Listeners
from .._settings import Settings
from .._settings.values import Address, address
from .distribution import Distribution
from .hangs import Hangs
from .journal import Journal
from .origin import Origin
from .switchboard import Switchboard
from .template import Template
from .worker import WorkerProcess

# How long a caller waits for old workers to go quiet. One that takes longer is blocked.
QUIET_PATIENCE = 1.0
LOOK_EVERY = 0.2  # At the scoreboard.


class Primary:
    def __init__(
        self,
        settings: Settings,
        workers: int,
        origin: Origin,
        bus: Bus,
        publish: Callable[[Event], None],
    ) -> None:
        self.listeners = Listeners(_addresses(settings), settings.socket_mode)
        if settings.policy == "sticky" and any(a.kind == "unix" for a in self.listeners.bound):
            self.listeners.close()
            self.listeners.remove_files()
            raise SettingsError(
                "The sticky policy goes by the client's address, and clients of a Unix socket "
                "have none. Listen on TCP, or choose another policy."
            )
        self.scoreboard = Scoreboard()
        self.supervisor = Supervisor(settings, workers)
        self.bus = bus
        self.admin_address: str | None = None
        self.journal = Journal()
        self.retired_metrics = Totals()
        self.is_scraped = False
        self.speaks_http = True  # Until a worker says otherwise.
        self.leaving = False  # It is stopping, or soon will.
        self.on_leaving: Callable[[], None] = lambda: None
        self._publish = publish
        self.workers: dict[int, WorkerProcess] = {}
        self.templates: dict[int, Template] = {}
        self.finished = asyncio.Event()
        self.stopped_cleanly = True
        self.settings = settings
        self._origin = origin
        self._loop = asyncio.get_running_loop()
        self.born = self._loop.time()
        self._events: deque[events.Event] = deque()
        self._reporting = False
        self._timer: asyncio.TimerHandle | None = None
        self._tickets = count(1)
        self._answers: dict[int, asyncio.Future[Failure | None]] = {}
        self.distribution = Distribution(
            settings.policy, self.listeners.sockets, lambda: self.serving
        )
        self.switchboard = Switchboard(
            settings, bus._end, lambda id: self.workers[id].in_flight(), self._on_missed
        )
        self._hangs = Hangs(settings.hang_timeout, self.workers, self.publish)
        self._look()

    @property
    def serving(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers.values() if worker.state == "serving"]

    @property
    def serving_template(self) -> Template | None:
        return self.templates.get(self.supervisor.generation or 0)

    @property
    def scheme(self) -> str:
        plain, secure = ("http", "https") if self.speaks_http else ("tcp", "tls")
        return secure if self.settings.certfile else plain

    @property
    def why_not_ready(self) -> str | None:
        if self.leaving:
            return "stopping"
        if self.supervisor.generation is None:
            return "starting"
        return None if self.serving else "no worker is serving"

    def leave(self) -> None:
        if not self.leaving:
            self.leaving = True
            self.on_leaving()

    def publish(self, event: Event) -> None:
        self.journal.note(event)
        self._publish(event)

    def _look(self) -> None:
        self._next_look = self._loop.call_later(LOOK_EVERY, self._look)
        self._hangs.look(self._loop.time())
        self.distribution.even_out(self._loop.time())

    async def change(self, request: Callable[[int], events.Event]) -> None:
        if failure := await self.ask(request):
            raise StartError(failure.summary, failure.traceback)
        await self.until_drains_have_begun()

    async def until_drains_have_begun(self) -> None:
        """After this, a new request does not reach a worker that was replaced."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(QUIET_PATIENCE):
                for worker in list(self.workers.values()):
                    if worker.state == "draining" and worker.has_served:
                        await worker.quiet.wait()

    def notify(self, text: str, level: int = logging.WARNING) -> None:
        log.log(level, text)
        self.publish(Notice(text))

    def ask(self, request: Callable[[int], events.Event]) -> asyncio.Future[Failure | None]:
        """The request goes on to its end even if the future is cancelled."""
        ticket = next(self._tickets)
        answer = self._answers[ticket] = self._loop.create_future()
        self.report(request(ticket))
        return answer

    def report(self, event: events.Event) -> None:
        self._events.append(event)
        if self._reporting:
            return  # An action caused it. The supervisor hears of it when all have been done.
        self._reporting = True
        try:
            while self._events:
                event = self._events.popleft()
                if isinstance(event, events.Stop | events.Abort):
                    self.leave()
                    self.distribution.stop()
                for action in self.supervisor.handle(event, self._loop.time()):
                    self._perform(action)
                self._tidy_up(event)
        finally:
            self._reporting = False

    def recycle(self, worker: WorkerProcess, reason: str) -> None:
        if worker.state == "serving":
            log.info("Replacing worker %d (pid %d): %s.", worker.id, worker.pid, reason)
        self.report(events.Recycle(worker.id, reason))

    def forget(self, worker: WorkerProcess, failure: Failure, *, clean: bool) -> None:
        del self.workers[worker.id]
        if worker.has_served:
            self.stopped_cleanly &= clean or not self.supervisor.stopping
        elif worker.reason is None and worker.generation == self.supervisor.generation:
            log.error("Worker %d did not start. %s", worker.id, failure)
        self.report(events.Exited(worker.id, failure))

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.StartTemplate(generation):
                self.templates[generation] = Template(
                    generation,
                    self._origin,
                    self.settings,
                    self.scoreboard,
                    self.report,
                    self._on_reaped,
                    self.notify,
                )
            case actions.EndTemplate(generation, kill):
                self.templates[generation].end(kill=kill)
            case actions.Fork(id, index, generation):
                try:
                    self.workers[id] = WorkerProcess(self, self.templates[generation], id, index)
                except OSError as error:
                    log.error("Cannot start worker %d: %s.", id, error)
                    self.report(events.Exited(id, Failure(f"Cannot start a worker: {error}.")))
            # A worker may be missing here: its exit is then still on its way to the supervisor.
            case actions.Serve(id):
                if worker := self.workers.get(id):
                    worker.serve(self.listeners.sockets)
            case actions.Drain(id, reason, timeout, stopping):
                if worker := self.workers.get(id):
                    worker.drain(reason, timeout, stopping=stopping)
            case actions.Kill(id, reason):
                if worker := self.workers.get(id):
                    worker.kill(reason)
            case actions.Reindex(id, index):
                if worker := self.workers.get(id):
                    worker.reindex(index)
            case actions.RolloutBegan(generation) | actions.RolloutEnded(generation):
                if generation > 1:  # The first is the start.
                    self._announce_reload(action)
            case actions.Answer(ticket, failure):
                if (answer := self._answers.pop(ticket, None)) and not answer.done():
                    answer.set_result(failure)
            case actions.Explain(text):
                self.notify(text, logging.INFO)
            case actions.Finish():
                self.listeners.remove_files()
                self._next_look.cancel()
                self._hangs.close()
                self.distribution.finish()
                self.scoreboard.close()
                self.finished.set()
            case _:
                assert_never(action)

    def _announce_reload(self, step: actions.RolloutBegan | actions.RolloutEnded) -> None:
        if isinstance(step, actions.RolloutBegan):
            log.info("Reloading: generation %d is starting.", step.generation)
            self.publish(ReloadStarted(step.generation))
        elif step.failure is None:
            log.info("Reloaded: generation %d is serving.", step.generation)
            self.publish(ReloadFinished(step.generation))
        else:
            error = self.reload_error(step.failure)
            log.error("%s", error)
            self.publish(ReloadFailed(step.generation, error))

    def reload_error(self, failure: Failure) -> ReloadError:
        serving = None if self.supervisor.stopping else self.supervisor.generation
        summary = failure.summary
        if serving and (template := self.serving_template) and template.preload is False:
            summary += " The app is not preloaded, so each new worker loads what is on disk."
        error = ReloadError(summary, failure.traceback, serving)
        if self.supervisor.stopping:
            error.exit_code = ClusterError.exit_code  # The app is not to blame.
        return error

    def _tidy_up(self, event: events.Event) -> None:
        self.distribution.on_change()
        if self.supervisor.stopping:
            self.listeners.close()  # New clients are refused, and do not wait in vain.
            self.switchboard.hub.jobs.stop()
        if isinstance(event, events.Exited | events.TemplateExited):
            in_use = {worker.generation for worker in self.workers.values()}
            for generation, template in list(self.templates.items()):
                if generation not in in_use and not self.supervisor.knows(generation):
                    del self.templates[generation]
                    template.release()
        if self._timer is not None:
            self._timer.cancel()
        if (when := self.supervisor.wake_at) != math.inf:
            # uvloop rounds to a millisecond, and a tick that came early would only ask again.
            self._timer = self._loop.call_at(when + 0.001, self.report, events.Tick())

    def _on_reaped(self, id: int, status: int) -> None:
        if worker := self.workers.get(id):
            worker.on_exit(status)

    def _on_missed(self, id: int) -> None:
        worker = self.workers[id]
        self.notify(f"Worker {id} has missed messages on the bus, so its caches may be stale.")
        self.recycle(worker, "missed messages")


def _addresses(settings: Settings) -> list[Address]:
    """Sockets that systemd passes in take the place of ours, unless `bind` picks among them."""
    wanted = settings.addresses
    if not wanted or any(each.kind == "fd" for each in wanted):
        return wanted
    admin = settings.admin and address(str(settings.admin))
    return [passed for passed in systemd.take_sockets() if passed != admin] or wanted
