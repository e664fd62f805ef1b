"""A worker's life on its loop: start the app, serve when told to, drain when told to."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import ssl
from dataclasses import dataclass
from typing import Any

from .._bus.link import SocketLink
from .._bus.worker import end
from .._channel import frames
from .._channel.control import Channel
from .._channel.questions import Questions
from .._channel.scoreboard import DRAINING, Scoreboard
from .._engines.base import Activity, Engine, Host
from .._errors import Failure, WorkerGoneError
from .._log import configure_logging, log
from .._os.accepting import Acceptor
from .._os.descriptors import private_source
from .._os.titles import set_title
from .._settings import Settings
from . import current, hooks, jobs, kinds, moving, offloading, reports
from .accepting import start_accepting, stop_accepting
from .draining import Drain
from .recycling import watch_limits

# A TERM that was sent to the whole service reaches the primary too. This lets it get there first.
TERM_PATIENCE = 0.5


@dataclass(frozen=True)
class Birth:
    """What a template gives a worker."""

    id: int
    index: int
    generation: int
    settings: Settings
    control: socket.socket
    bus: socket.socket
    scoreboard: Scoreboard
    slot: int
    tls: ssl.SSLContext | None

    def show(self, index: int) -> None:
        """In the log, and in `ps`."""
        settings = self.settings
        configure_logging(settings.log_level, settings.log_format, f"worker {self.id}")
        role = f"worker {self.id}, index {index}, generation {self.generation}"
        set_title(settings.name, role)


@dataclass(frozen=True)
class App:
    target: Any
    kwargs: dict[str, Any] | None
    lifespan: hooks.Lifespan | None


class Runtime:
    def __init__(self, birth: Birth) -> None:
        self._birth = birth
        self._settings = birth.settings
        self._host = Host(birth.settings, birth.scoreboard[birth.slot], birth.tls)
        self._host.work = end.inbox.work
        self._loop = self._host.loop
        self._channel = Channel(birth.control, self._on_frame, self._on_primary_gone)
        self._me = current.current = current.CurrentWorker(
            birth.id, birth.index, birth.generation, self._channel.send
        )
        self._mover = moving.Mover(self._channel, self._host)
        self._questions = Questions(self._channel)
        self._reporting: asyncio.Task[None] | None = None
        reports.scrape = self._scrape
        self._starting = asyncio.current_task()
        self._engine: Engine | None = None
        self._acceptor: Acceptor | None = None
        self._drain: Drain | None = None
        self._may_run_once: asyncio.Future[bool] = self._loop.create_future()
        self._singletons: list[asyncio.Task[None]] = []
        self._link = SocketLink(birth.bus, end.receive, end.lose_hub)
        end.connect(birth.id, self._link, self._loop)
        end.shares_broadcasts = bool(self._settings.redis)
        offloading.run = offloading.Pool(self._settings.offload_workers).run
        private_source(self._host, lambda host: [each.sock for each in host.connections])

    async def run(self, app: App) -> int:
        """Returns the exit code."""
        self._loop.add_signal_handler(signal.SIGTERM, self._on_term)
        code = 0
        try:
            async with contextlib.AsyncExitStack() as stack:
                # Caught inside, so that what did start is cleaned up as after any other end.
                if await self._start(app, stack):
                    await self._me.draining.wait()
                    await self._finish_work()
                elif self._drain is None:
                    code = 3
        except Exception:
            log.exception("The app raised while cleaning up.")
            code = 1
        await self._catch_up()
        if self._reporting is not None:
            self._reporting.cancel()  # It could overtake the last report with older figures.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._tell_metrics(), self._settings.kill_timeout / 4)
        return code

    async def _scrape(self) -> str:
        """From any thread's loop."""
        asked = asyncio.run_coroutine_threadsafe(self._questions.ask("cluster"), self._loop)
        if (text := await asyncio.wrap_future(asked)) is None:
            raise WorkerGoneError("The primary has gone, or could not gather the metrics.")
        return str(text)

    async def _tell_metrics(self) -> None:
        if families := await reports.own_metrics(self._host):
            sent = asyncio.Event()
            self._channel.send(frames.Tell("metrics", families), then=sent.set)
            await sent.wait()

    async def _start(self, app: App, stack: contextlib.AsyncExitStack) -> bool:
        try:
            self._link.read()  # The list of the other workers is there already.
            interface = self._settings.interface
            target = await kinds.build(app.target, interface, app.kwargs)
            self._birth.show(self._me.index)
            end.inbox.open()
            await self._run_once_jobs()
            for lifespan in dict.fromkeys(filter(None, [*hooks.lifespans, app.lifespan])):
                await stack.enter_async_context(hooks.as_context(lifespan))
            if target is not None:
                self._engine = kinds.engine_for(kinds.kind_of(target, interface))(
                    target, self._host
                )
                await stack.enter_async_context(self._engine.running())
        except BaseException as error:
            if self._drain is None:
                self._channel.send(frames.Failed(**vars(Failure.of(error, "while starting"))))
            elif self._starting is not None:
                self._starting.uncancel()
            return False
        finally:
            self._starting = None
        # From here on, handlers see the context variables that the start-up set.
        self._birth.show(self._me.index)  # The app may have set up its logging since.
        self._host.begin_serving()
        end.inbox.context = self._host.context
        self._link.listen()
        self._link.flush()  # The hub must know our handlers before it deals any job.
        self._channel.send(frames.Ready(self._engine is None or self._engine.speaks_http))
        return True

    async def _run_once_jobs(self) -> None:
        if hooks.once_jobs:
            self._channel.send(frames.AskOnce())
            if await self._may_run_once:
                await jobs.run_once_jobs()
                self._channel.send(frames.OnceDone())

    def _start_singletons(self) -> None:
        for name, function in hooks.singletons.items():
            run = jobs.run_singleton(name, function)
            self._singletons.append(self._loop.create_task(run, context=self._host.context.copy()))
            if not self._settings.redis:
                text = f"The singleton {name} is single in this cluster only, without redis=."
                self._channel.send(frames.Notice(text, logging.INFO))

    async def _finish_work(self) -> None:
        assert self._drain is not None
        if self._engine is not None:
            end.inbox.add_work(self._announce_drain(self._engine))
        await self._drain.run()
        await self._catch_up()  # Jobs may have been on their way to us.
        if not self._drain.is_overdue:
            await self._drain.run()

    async def _catch_up(self) -> None:
        """Until the hub has all that we sent, and we have all that it had sent by then."""
        with contextlib.suppress(WorkerGoneError, TimeoutError):
            async with asyncio.timeout(self._settings.kill_timeout / 4):
                await end.call("ping")

    async def _announce_drain(self, engine: Engine) -> None:
        try:
            await engine.announce_drain()
        except Exception:
            log.exception("The app raised on being told of the drain.")

    def _on_frame(self, frame: frames.Frame, fds: list[int] | None) -> None:
        match frame:
            case frames.Serve() if fds is None:
                log.error("No descriptors are left for the listening sockets.")
                os._exit(1)
            case frames.Serve():
                if fds and self._engine is not None:
                    birth, policy = self._birth, self._settings.policy
                    self._acceptor = start_accepting(
                        fds, self._engine, policy, birth.scoreboard, birth.slot
                    )
                watch_limits(self._host, self._channel.send)
                self._start_singletons()
            case frames.RunOnce(run) if not self._may_run_once.done():
                self._may_run_once.set_result(run)
            case frames.Reindex(index):
                self._me.index = index
                self._birth.show(index)
            case frames.Ask("stacks"):
                self._channel.send(frames.Tell("stacks", reports.stacks(self._host)))
            case frames.Ask("metrics"):
                self._host.start_metering()
                self._reporting = self._loop.create_task(self._tell_metrics())
            case frames.Tell(topic, report):
                self._questions.on_answer(topic, report)
            case frames.Deal() | frames.Move() if self._engine and self._acceptor:
                if fds is None:
                    self._acceptor.complain_of_no_room()
                moving.take(frame, fds, self._channel, self._engine, self._host)
            case frames.Moved(taken):
                self._mover.on_answer(taken)
            case frames.Seating(indexes) if self._drain is None:
                self._mover.send_home(self._me.index, indexes)
            case frames.Shed(count) if self._drain is None:
                self._mover.shed(count)
            case frames.Drain(timeout, stopping):
                self._begin_drain(timeout, stopping=stopping)

    def _on_primary_gone(self) -> None:
        log.warning("The primary has gone. Finishing the work in flight.")
        self._begin_drain(self._settings.stop_timeout, stopping=True)
        self._mover.abandon()
        self._questions.close()

    def _on_term(self) -> None:
        self._loop.call_later(TERM_PATIENCE, self._channel.send, frames.ReplaceMe("SIGTERM"))

    def _begin_drain(self, timeout: float, *, stopping: bool) -> None:
        if self._drain is None:
            self._drain = Drain(self._host)
            end.inbox.draining = True
            for singleton in self._singletons:
                end.inbox.add_work(singleton).cancel()
            if self._acceptor is not None:
                stop_accepting(self._acceptor, self._host, stopping=stopping)
            self._host.slot[DRAINING] = 1
            self._me.draining.set()
            if self._starting is not None:
                self._starting.cancel()
        self._drain.limit(timeout, stopping=stopping)
        if self._host.closing:
            self._host.mover = None
            self._mover.take_back()
        else:
            self._host.mover = self._mover.offer
            for connection in self._host.doing(Activity.IDLE):
                connection.move_if_idle()
        self._channel.send(frames.Draining())
