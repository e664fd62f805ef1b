"""The primary's hold on one generation's template."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from io import FileIO

from .._channel import control, frames
from .._channel.scoreboard import Scoreboard
from .._core import events
from .._errors import Failure
from .._log import log
from .._os import processes
from .._os.descriptors import private
from .._settings import DECLARED, Settings
from .once import Once
from .origin import Origin


class Template:
    def __init__(
        self,
        generation: int,
        origin: Origin,
        settings: Settings,
        scoreboard: Scoreboard,
        report: Callable[[events.Event], None],
        on_reaped: Callable[[int, int], None],
        notify: Callable[[str, int], None],
    ) -> None:
        self.generation = generation
        self.alive = False
        self.hazard = origin.hazard
        self.notices: list[str] = []
        self.once = Once()
        self._notify = notify
        self._origin = origin
        self._settings = settings
        self._scoreboard = scoreboard
        self._report = report
        self._on_reaped = on_reaped
        self._loop = asyncio.get_running_loop()
        self._lifeline: FileIO | None = None
        self._failure: Failure | None = None
        self._loaded = self._ending = self._launch_again = False
        self._launch()

    @property
    def preload(self) -> bool | None:
        return False if self.hazard else self._settings.preload

    def fork(self, order: frames.Fork, ends: list[socket.socket]) -> None:
        def close_ends() -> None:
            for end in ends:
                end.close()

        self._channel.send(order, ends, then=close_ends)

    def notice(self, text: str, level: int) -> None:
        if text not in self.notices:
            self.notices.append(text)
            self._notify(text, level)

    def end(self, *, kill: bool) -> None:
        self._ending = True
        if self.alive and kill:
            os.kill(self.process.pid, signal.SIGKILL)
        elif self.alive:
            self._channel.close()

    def release(self) -> None:
        """Once it and all of its workers have ended. The kernel kills any that have not."""
        if self._lifeline is not None:
            self._lifeline.close()

    def _launch(self) -> None:
        if self.hazard:
            log.info(
                "Each worker loads the app for itself, because loading it leaves %s, which forked "
                "workers cannot share. Move that into a lifespan to save memory and time.",
                self.hazard,
            )
        try:
            self._start_process()
        except OSError as error:
            failure = Failure(f"Cannot start a process to load the app: {error}.")
            self._loop.call_soon(self._report, events.TemplateExited(self.generation, failure))

    def _start_process(self) -> None:
        with contextlib.ExitStack() as on_error:
            reader, writer = os.pipe()
            lifeline = on_error.enter_context(private(FileIO(reader)))
            self._lifeline = on_error.enter_context(private(FileIO(writer, "w")))
            os.fchmod(reader, 0o666)  # Each process opens it anew, perhaps after giving up root.
            ours, theirs = control.pair()
            on_error.enter_context(private(ours))
            with theirs:
                self.process = self._origin.launch(theirs)
            self._pidfd = processes.watch(self.process.pid)
            on_error.pop_all()
        self.alive = True
        self._loop.add_reader(self._pidfd.fileno(), self._on_exit)
        self._channel = control.Channel(ours, self._on_frame)
        settings = {name: getattr(self._settings, name) for name in DECLARED}
        order = frames.Load(self.generation, self.preload, settings)
        self._channel.send(order, [lifeline, self._scoreboard.file], then=lifeline.close)

    def _on_frame(self, frame: frames.Frame, _: list[int] | None) -> None:
        match frame:
            case frames.Loaded():
                self._loaded = True
                self._report(events.Loaded(self.generation))
            case frames.Unsafe(reason):
                self.hazard, self._launch_again = reason, True
            case frames.Failed(summary, traceback):
                self._failure = Failure(summary, traceback)
            case frames.Notice(text, level):
                self.notice(text, level)
            case frames.Reaped(worker, status):
                self._on_reaped(worker, status)

    def _on_exit(self) -> None:
        self._loop.remove_reader(self._pidfd.fileno())
        self._pidfd.close()
        self._channel.read()
        self._channel.close()
        self.alive = False
        processes.kill_group(self.process.pid)  # What loading the app may have started.
        ending = processes.describe_exit(status := self.process.reap())
        if status == frames.INCOMPATIBLE:
            self._failure = Failure(
                "The new release has another version of Python or aiocluster, "
                "which needs a full restart."
            )
        if self._launch_again and not self._ending:
            self._launch_again = False
            self.release()
            self._launch()
            return
        if self._loaded and not self._ending:
            log.warning("The template (pid %d) %s. Its workers serve on.", self.process.pid, ending)
        failure = self._failure or Failure(f"The process that loads the app {ending}.")
        self._report(events.TemplateExited(self.generation, failure))
