"""Getting the Python stack out of a process that is stuck or dying.

faulthandler writes from a signal handler in C, so it needs neither the loop nor the GIL.
"""

import asyncio
import contextlib
import faulthandler
import os
import re
import signal
from io import FileIO

from .descriptors import private

# Reading the frames of a thread that is running can crash, so that is for when it is worth it.
_MAIN_THREAD, _ALL_THREADS = signal.SIGRTMAX - 2, signal.SIGRTMAX - 1
_PATIENCE = 1.0
_OUR_START = re.compile(r'  File ".*/aiocluster/_worker/process\.py".*\n(  .*\n)*')
_DEBUGGER = re.compile(r'File ".*/(bdb\.py"|_pydevd_bundle/|pydevd\.py")')

_writer: FileIO | None = None


def enable() -> FileIO:
    """In a worker. Returns the pipe on which its stacks will come."""
    global _writer
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _writer = private(FileIO(writer, "w"))
    faulthandler.enable(_writer)
    faulthandler.register(_MAIN_THREAD, _writer, all_threads=False)
    faulthandler.register(_ALL_THREADS, _writer, all_threads=True)
    return FileIO(reader)


class Stacks:
    """In the primary."""

    def __init__(self, pid: int, pipe: int) -> None:
        self._pid = pid
        self._pipe = private(FileIO(pipe))
        self._turn = asyncio.Lock()
        self._unread = ""

    async def dump(self, *, all_threads: bool) -> str:
        """Empty if it cannot answer even a signal, as when it is paused."""
        async with self._turn:
            if self._pipe.closed:
                return ""
            self._read()
            if "Fatal Python error" not in self._unread:
                self._unread = ""
                with contextlib.suppress(OSError):
                    os.kill(self._pid, _ALL_THREADS if all_threads else _MAIN_THREAD)
            for _ in range(round(_PATIENCE / 0.02)):
                await asyncio.sleep(0.02)
                if not self._read() and (self._unread or self._pipe.closed):
                    break
            return _tidy(self._unread)

    def close(self) -> str:
        """Once it has ended. Returns what a fatal signal left."""
        self._read()
        self._pipe.close()
        return _tidy("".join(self._unread.partition("Fatal Python error")[1:]))

    def _read(self) -> bool:
        data = b"" if self._pipe.closed else self._pipe.read() or b""
        self._unread += data.decode(errors="replace")
        return bool(data)


def is_being_debugged(pid: int, stack: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        if b"\nTracerPid:\t0\n" not in status.read():
            return True
    return bool(_DEBUGGER.search(stack))


def _tidy(text: str) -> str:
    return _OUR_START.sub("", text.partition("\nExtension modules:")[0]).strip()
