"""Forking, watching and ending processes."""

import contextlib
import fcntl
import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Set
from io import FileIO
from typing import NoReturn

from .descriptors import private
from .syscalls import pidfd_open

# Signals that are the primary's to act on. A service manager sends them to every process.
PRIMARY_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


def fork(child: Callable[[], object]) -> int:
    """Run `child` in a new process, which never returns into the caller's code.

    It starts with PRIMARY_SIGNALS blocked, until it calls `leave_signals_to_primary`.
    """
    flush_output()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PRIMARY_SIGNALS)
    try:
        with warnings.catch_warnings():
            # From 3.12, fork warns about threads. Those are weighed in _template.safety.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            try:
                child()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def leave_signals_to_primary() -> None:
    signal.set_wakeup_fd(-1)  # On 3.11 it still leads into the parent's loop.
    for number in PRIMARY_SIGNALS:
        # Not SIG_IGN, which the app's subprocesses would inherit.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PRIMARY_SIGNALS)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # None, broken or closed.
            stream.flush()


def exit_now(code: int) -> NoReturn:
    """End a forked process without unwinding the stack that it inherited."""
    with contextlib.suppress(Exception):
        logging.shutdown()
    flush_output()
    os._exit(code)


def watch(pid: int) -> FileIO:
    """A pidfd: it becomes readable when the process has ended, whoever holds its channels."""
    return private(FileIO(pidfd_open(pid)))


def cpu_if_runnable(pid: int) -> float | None:
    """Its CPU time, if its main thread is on a core or waiting for one."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
        if stat.read(128).rpartition(b")")[2].startswith(b" R"):
            return cpu_seconds(pid)
    return None


def cpu_seconds(pid: int) -> float:
    try:
        return time.clock_gettime(~pid << 3 | 2)  # The clock that clock_getcpuclockid(3) gives.
    except OSError:  # It has just ended.
        return 0.0


def reap_orphans(spare: Set[int]) -> None:
    """As PID 1. Children in our own session are the program's, which may yet wait for them."""
    with contextlib.suppress(ChildProcessError):
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            for pid in set(map(int, filter(str.isdecimal, os.listdir("/proc")))) - spare:
                with contextlib.suppress(OSError):
                    if os.getsid(pid) != os.getsid(0):
                        os.waitpid(pid, os.WNOHANG)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def describe_exit(status: int | None) -> str:
    """`status` is an exit code, a negated signal, or None if no parent was left to tell."""
    if status is None:
        return "died"
    if status >= 0:
        return f"exited with code {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def tie_to(lifeline: int) -> FileIO:
    """Have the kernel kill our process group when the last writer of this pipe dies.

    It needs no code of ours to run, so it works on a process that is stuck.
    """
    # The signal's target belongs to the open file, so each process opens its own.
    end = FileIO(os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK))
    fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    if end.read(1) == b"":  # They are gone already.
        kill_group(os.getpgrp())
    return private(end)


def hold(lifeline: int) -> FileIO:
    """Become a writer of the pipe: those tied to it now live at least as long as we do."""
    return private(FileIO(os.open(f"/proc/self/fd/{lifeline}", os.O_WRONLY), "w"))
