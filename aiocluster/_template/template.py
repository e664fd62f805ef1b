"""The template's work. It has no event loop and no threads, so it is always safe to fork."""

import contextlib
import gc
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from io import FileIO
from typing import Any, NoReturn

from .. import _role
from .._channel import control, frames
from .._channel.scoreboard import DRAINING, Scoreboard, Slot
from .._errors import Failure, SettingsError
from .._log import configure_logging
from .._os import inheritance, processes
from .._os.certificates import load_context
from .._os.descriptors import private, raise_descriptor_limit
from .._os.titles import set_title
from .._os.tuning import collect_less_often, keep_freed_buffers
from .._settings import DECLARED, Settings
from .._worker import hooks, kinds
from .._worker import process as worker
from .._worker.runtime import App, Birth
from . import safety
from .loading import Script, Source, import_object

# When the primary dies, a worker that has not begun to drain by then is stuck, and holds the port.
STUCK_AFTER = 2.0

_RUN_AGAIN = (
    "The script was run again to load the app. "
    "Put what only its first run should do under `if aiocluster.is_primary():`."
)


@dataclass
class Child:
    id: int
    pid: int
    pidfd: FileIO
    slot: Slot


class Template:
    def __init__(self, channel: socket.socket, source: Source) -> None:
        self._channel = private(channel)
        self._source = source
        self._children: dict[int, Child] = {}  # By pidfd.
        self._poll = select.poll()
        match control.receive(channel):
            case frames.Load() as order, [lifeline, scoreboard]:
                self._order = order
                self._settings = Settings(**order.settings)
                self._scoreboard = Scoreboard(scoreboard)
                # Until the app has loaded, nothing here would notice the primary's death.
                self._lifeline = processes.tie_to(lifeline)
                os.close(lifeline)
            case _:
                processes.exit_now(1)

    def run(self, *, judge: bool) -> NoReturn:
        """With `judge`, it checks that the app is safe to preload, unless a setting decides."""
        raise_descriptor_limit()
        collect_less_often()
        settings = self._settings
        configure_logging(settings.log_level, settings.log_format, "template")
        set_title(settings.name, f"template, generation {self._order.generation}")
        try:  # Here, so that every worker has the same certificate and resumes the same sessions.
            self._tls = load_context(self._settings)
        except SettingsError as error:
            self._fail(self._channel, Failure(str(error)))
        if self._order.preload is False:
            self._serve(None)
        judge &= self._order.preload is None
        self._load(self._channel, self._serve_if_safe if judge else self._serve)

    def _load(self, channel: socket.socket, then: Callable[[App], NoReturn]) -> NoReturn:
        """Load the app in this process, or tell the primary why that failed."""
        loading = True

        def loaded(target: Any, lifespan: Any, kwargs: Any, settings: Settings | None) -> NoReturn:
            nonlocal loading
            _role.on_serve = None
            try:
                app = self._resolve(target, lifespan, kwargs)
            except BaseException as error:  # Not through the script, which might catch it.
                self._fail(channel, Failure.of(error, "while loading"))
            if settings is not None and (changed := _differences(settings, self._settings)):
                _tell(channel, frames.Notice(f"A change of {changed} needs a full restart."))
            loading = False
            then(app)

        try:
            self._source.load(loaded)
        except BaseException as error:
            if not loading:
                raise
            failure = Failure.of(error, "while loading")
            if isinstance(self._source, Script):
                failure = Failure(f"{failure.summary} {_RUN_AGAIN}", failure.traceback)
            self._fail(channel, failure)

    def _resolve(self, target: Any, lifespan: Any, kwargs: dict[str, Any] | None) -> App:
        if isinstance(target, str):
            target = import_object(target)
            if self._settings.addresses:  # Only workers for the bus alone may have None.
                kinds.kind_of(target, self._settings.interface, kwargs)
        if target is not None:
            kinds.import_engine(kinds.kind_of(target, self._settings.interface, kwargs))
        if isinstance(lifespan, str):
            lifespan = import_object(lifespan)
        if lifespan is not None:
            hooks.require_lifespan(lifespan)
        return App(target, kwargs, lifespan)

    def _fail(self, channel: socket.socket, failure: Failure) -> NoReturn:
        _tell(channel, frames.Failed(failure.summary, failure.traceback))
        processes.exit_now(3)

    def _serve_if_safe(self, app: App) -> NoReturn:
        if hazard := safety.find_hazard():
            _tell(self._channel, frames.Unsafe(hazard))
            self._exit()
        self._serve(app)

    def _serve(self, app: App | None) -> NoReturn:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the app ignores it, we could not reap.
        processes.leave_signals_to_primary()
        self._held = processes.hold(self._lifeline.fileno())
        self._read_files = inheritance.files_being_read()
        keep_freed_buffers()
        gc.freeze()  # Or collections in the workers would copy every page that they share.
        _tell(self._channel, frames.Loaded())
        self._poll.register(self._channel, select.POLLIN)
        while True:
            if self._channel.fileno() in self._wait(math.inf):
                match control.receive(self._channel):
                    case frames.Fork() as order, fds:
                        self._fork(order, fds, app)
                    case _:
                        break
        self._poll.unregister(self._channel)
        self._see_out_orphans()
        self._exit()

    def _fork(self, order: frames.Fork, fds: list[int] | None, app: App | None) -> None:
        if fds is None:
            return  # The primary finds the worker's channel closed.
        slot = self._scoreboard[order.slot]
        ends = control_end, bus_end = [socket.socket(fileno=fd) for fd in fds]
        generation = self._order.generation
        birth = Birth(
            order.worker,
            order.index,
            generation,
            self._settings,
            control_end,
            bus_end,
            self._scoreboard,
            order.slot,
            self._tls,
        )
        try:
            lifeline = os.dup(self._lifeline.fileno())
            try:
                pid = processes.fork(partial(self._become_worker, birth, lifeline, app))
            finally:
                os.close(lifeline)
            pidfd = processes.watch(pid)
        except OSError as error:
            _tell(birth.control, frames.Failed(f"Cannot fork a worker: {error.strerror}.", ""))
        else:
            self._children[pidfd.fileno()] = Child(order.worker, pid, pidfd, slot)
            self._poll.register(pidfd, select.POLLIN)
        finally:
            for end in ends:
                end.close()

    def _become_worker(self, birth: Birth, lifeline: int, app: App | None) -> NoReturn:
        for child in self._children.values():
            child.pidfd.close()
        worker.begin(birth, lifeline)
        inheritance.reopen(self._read_files)
        if app is None:
            self._load(birth.control, partial(worker.run, birth))
        worker.run(birth, app)

    def _wait(self, timeout: float) -> list[int]:
        """Reap the workers that end within `timeout`. Returns whatever became readable."""
        ready = [fd for fd, _ in self._poll.poll(None if timeout == math.inf else timeout * 1000)]
        for fd in self._children.keys() & ready:
            child = self._children.pop(fd)
            self._poll.unregister(fd)
            child.pidfd.close()
            processes.kill_group(child.pid)  # Before reaping, while the number cannot be reused.
            status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
            _tell(self._channel, frames.Reaped(child.id, status))
        return ready

    def _see_out_orphans(self) -> None:
        """The primary has gone. Its workers drain by themselves; kill those that cannot."""
        began = time.monotonic()
        deadline = self._settings.stop_timeout + self._settings.kill_timeout
        while self._children:
            waited = time.monotonic() - began
            for child in self._children.values():
                if waited >= (deadline if child.slot[DRAINING] else STUCK_AFTER):
                    os.kill(child.pid, signal.SIGKILL)
            self._wait(0.1)

    def _exit(self) -> NoReturn:
        """The app's atexit hooks are its workers' to run. Its temporary files are ours."""
        worker.run_finalizers()
        processes.exit_now(0)


def _differences(new: Settings, old: Settings) -> str:
    return ", ".join(name for name in DECLARED if getattr(new, name) != getattr(old, name))


def _tell(channel: socket.socket, frame: frames.Frame) -> None:
    with contextlib.suppress(ConnectionError):
        control.send(channel, frame)
