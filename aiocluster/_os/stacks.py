"""Getting the Python stack out of a worker that is stuck or dying.

A thread that does nothing else answers whenever it can get the GIL. Otherwise faulthandler does,
from a signal handler in C. That is the second choice: a signal cuts some C calls short, and reading
the frames of another running thread can crash.
"""

import _thread
import asyncio
import contextlib
import faulthandler
import os
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from .descriptors import private

_MAIN_THREAD, _ALL_THREADS = signal.SIGRTMAX - 2, signal.SIGRTMAX - 1
_STEP, _STEPS = 0.02, 20
_MAX_TEXT = 200_000
_FATAL = "Fatal Python error"
_OUR_START = "/aiocluster/_worker/process.py"
_FROM_OUR_START = re.compile(rf'  File ".*{_OUR_START}", line \d+ in .*\n(  .*\n)*')
_DEBUGGER = re.compile(r'File ".*/(bdb\.py"|_pydevd_bundle/|pydevd\.py")')


def enable() -> socket.socket:
    """In a worker. Returns the primary's end of the line on which its stacks are asked for."""
    ours, theirs = socket.socketpair()
    private(ours).setblocking(True)
    faulthandler.enable(ours)
    faulthandler.register(_MAIN_THREAD, ours, all_threads=False)
    faulthandler.register(_ALL_THREADS, ours, all_threads=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The thread's own.
    _thread.start_new_thread(_answer, (ours, threading.get_ident()))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return theirs


def other_threads(*left_out: int) -> dict[int, tuple[str, str]]:
    """The name and the stack of each."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return {
        ident: (names.get(ident, str(ident)), _format(frame))
        for ident, frame in sys._current_frames().items()
        if ident not in left_out and frame.f_code is not _answer.__code__
    }


def _answer(primary: socket.socket, main: int) -> None:
    with contextlib.suppress(OSError):
        while question := primary.recv(64):
            threads = other_threads(threading.get_ident())
            wanted = threads.values() if question.endswith(b"a") else [threads[main]]
            text = "\n".join(f"Thread {name}:\n{stack}" for name, stack in wanted)
            primary.sendall(text[:_MAX_TEXT].encode(errors="replace"))


def _format(frame: FrameType) -> str:
    stack = traceback.extract_stack(frame)
    ours = [number for number, step in enumerate(stack) if step.filename.endswith(_OUR_START)]
    return "".join(traceback.format_list(stack[max(ours, default=0) :]))


class Stacks:
    """In the primary. An empty text means that no answer came."""

    def __init__(self) -> None:
        self._line: socket.socket | None = None  # It stays so if we had no descriptor for it.
        self._turn = asyncio.Lock()
        self._unread = ""

    def connect(self, pid: int, fd: int) -> None:
        self._pid, self._line = pid, private(socket.socket(fileno=fd))
        self._line.setblocking(False)
        # faulthandler's many small writes soon fill it, and a dying worker would wait for us.
        asyncio.get_running_loop().add_reader(fd, self._read)

    async def ask(self, *, all_threads: bool) -> str:
        return await self._get(lambda line: line.send(b"a" if all_threads else b"m"))

    async def interrupt(self, *, all_threads: bool) -> str:
        number = _ALL_THREADS if all_threads else _MAIN_THREAD
        return await self._get(lambda _: os.kill(self._pid, number))

    def close(self) -> str:
        """Once it has ended. Returns what a fatal signal left."""
        self._read()
        self._hang_up()
        return _tidy("".join(self._unread.partition(_FATAL)[1:]))

    async def _get(self, prompt: Callable[[socket.socket], object]) -> str:
        async with self._turn:
            self._read()
            if self._line is None or _FATAL in self._unread:
                return ""
            self._unread = ""
            with contextlib.suppress(OSError):
                prompt(self._line)
            for _ in range(_STEPS):
                before = self._unread
                await asyncio.sleep(_STEP)
                self._read()
                if before and before == self._unread:
                    break
            return _tidy(self._unread)

    def _read(self) -> None:
        while self._line is not None:
            try:
                data = self._line.recv(65536)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._unread = (self._unread + data.decode(errors="replace"))[-_MAX_TEXT:]
            if not data:
                self._hang_up()

    def _hang_up(self) -> None:
        if self._line is not None:
            asyncio.get_running_loop().remove_reader(self._line.fileno())
            self._line.close()
            self._line = None


def is_being_debugged(pid: int, stack: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        if b"\nTracerPid:\t0\n" not in status.read():
            return True
    return bool(_DEBUGGER.search(stack))


def _tidy(text: str) -> str:
    return _FROM_OUR_START.sub("", text.partition("\nExtension modules:")[0]).strip()
