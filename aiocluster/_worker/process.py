"""A worker as a process: from just after the fork to its exit."""

import asyncio
import atexit
import contextlib
import os
import signal
import threading
import weakref
from io import FileIO
from typing import Any, NoReturn

from .._bus.worker import end
from .._channel import control, frames
from .._channel.scoreboard import HEARTBEAT
from .._engines.wire import Loop
from .._log import log
from .._os import inheritance, processes, stacks
from .._os.descriptors import private
from . import offloading, reports
from .runtime import App, Birth, Runtime

_lifeline: FileIO | None = None


def begin(birth: Birth, lifeline: int) -> None:
    """Before any of the app's code runs here."""
    global _lifeline
    os.setpgid(0, 0)
    processes.leave_signals_to_primary()
    _lifeline = processes.tie_to(lifeline)
    os.close(lifeline)
    private(birth.control)
    private(birth.bus)
    # From us and not the template, so that the primary can watch us even if the template dies.
    with (
        processes.watch(os.getpid()) as pidfd,
        stacks.enable() as line,
        contextlib.suppress(ConnectionError),
    ):
        control.send(birth.control, frames.Hello(os.getpid()), [pidfd, line])
    birth.show(birth.index)
    disown_finalizers()
    inheritance.reseed()
    pid = os.getpid()
    os.register_at_fork(after_in_child=lambda: _leave_worker_behind(pid))


def run(birth: Birth, app: App) -> NoReturn:
    async def live() -> int:
        code = await Runtime(birth).run(app)
        await _end_leftovers(birth.settings.kill_timeout / 4)
        return code

    _regain_terminal()
    loop = Loop()
    asyncio.set_event_loop(loop)
    main = loop.create_task(live())
    while not main.done():
        try:
            loop.run_until_complete(main)
        except (SystemExit, KeyboardInterrupt):
            # asyncio lets these out of any task. The requests in flight should not pay for it.
            log.exception("A task tried to exit the worker, which goes on.")
    birth.scoreboard[birth.slot][HEARTBEAT] = 0  # Slow exit hooks are no blocked loop.
    _exit(main.result())


def _regain_terminal() -> None:
    """For breakpoint(). A script that is run again gets no standard input while it loads."""
    with contextlib.suppress(OSError):
        if os.isatty(2) and os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            terminal = os.open("/proc/self/fd/2", os.O_RDONLY | os.O_NOCTTY)
            os.dup2(terminal, 0)
            os.close(terminal)


async def _end_leftovers(timeout: float) -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=timeout)
    await asyncio.get_running_loop().shutdown_asyncgens()


def _exit(code: int) -> NoReturn:
    """The interpreter's own order. It cannot do this itself, since we never return to it."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    run_finalizers()
    if os.getppid() != os.getsid(0):  # The template, which would end our group, has died.
        processes.flush_output()
        processes.kill_group(os.getpid())
    processes.exit_now(code)


def disown_finalizers() -> None:
    """Those made before a fork, such as a TemporaryDirectory's, are for their maker to run."""
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False


def run_finalizers() -> None:
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]


def _leave_worker_behind(worker: int) -> None:
    """In a child that the app forks, such as a process pool's."""
    if os.getppid() == worker:
        end.disconnect()
        offloading.run = reports.scrape = None
        signal.set_wakeup_fd(-1)
        for number in processes.PRIMARY_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
