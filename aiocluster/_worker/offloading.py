"""`aiocluster.offload`: CPU-heavy work in helper processes.

Helpers are forked from the worker, so they run its generation of code whatever is on disk by then.
A ProcessPoolExecutor could not cancel a running job, and one helper's death would fail them all.
"""

import asyncio
import contextlib
import inspect
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ParamSpec, TypeVar

from .._bus.worker import end
from .._errors import NotInClusterError, RemoteError, WorkerGoneError
from .._os import inheritance, processes
from .._os.descriptors import private

P = ParamSpec("P")
T = TypeVar("T")

_LENGTH_BYTES = 8

# Takes a pickled call, and returns its pickled outcome.
run: Callable[[bytes], Awaitable[bytes]] | None = None


async def offload(function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Call a plain function in a helper process, while this worker goes on serving."""
    if run is None:
        raise NotInClusterError(
            "offload() works only in a running worker. "
            "In unit tests, use aiocluster.testing.local()."
        )
    if inspect.iscoroutinefunction(function):
        raise TypeError(f"offload() takes a plain function, and {function!r} is async.")
    try:
        job = pickle.dumps(partial(function, *arguments, **keywords))
    except Exception as error:
        raise TypeError(
            f"offload() takes a top-level function, and arguments that can be pickled: {error}"
        ) from None
    result, failure, details = pickle.loads(await end.inbox.add_work(run(job)))
    if details is None:
        return result  # type: ignore[no-any-return]
    remote = RemoteError("It raised in a helper process.", details)
    if failure is None:
        raise remote
    raise failure from remote


def perform(job: bytes) -> bytes:
    try:
        return pickle.dumps((pickle.loads(job)(), None, None))
    except BaseException as error:
        details = traceback.format_exc()
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            with contextlib.suppress(Exception):  # Many exceptions do not survive pickling.
                pickle.loads(outcome := pickle.dumps((None, error, details)))
                return outcome
        return pickle.dumps((None, None, details))


class Pool:
    def __init__(self, size: int) -> None:
        self._slots = asyncio.Semaphore(size)
        self._idle: list[_Helper] = []

    async def run(self, job: bytes) -> bytes:
        async with self._slots:
            while self._idle and self._idle[-1].has_ended():
                await self._idle.pop().end()
            helper = self._idle.pop() if self._idle else _Helper()
            try:
                outcome = await helper.run(job)
            except (EOFError, OSError):
                ending = processes.describe_exit(await helper.end())
                raise WorkerGoneError(f"The helper process {ending} during offload().") from None
            except asyncio.CancelledError:
                await helper.end()  # The only way to stop a computation.
                raise
            self._idle.append(helper)
            return outcome


class _Helper:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._sock = private(ours)
        with theirs:
            self._pid = processes.fork(partial(_help, theirs))
        self._pidfd = processes.watch(self._pid)
        self._loop = asyncio.get_running_loop()
        ours.setblocking(False)

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    async def run(self, job: bytes) -> bytes:
        await self._loop.sock_sendall(self._sock, len(job).to_bytes(_LENGTH_BYTES))
        await self._loop.sock_sendall(self._sock, job)
        return await self._read(int.from_bytes(await self._read(_LENGTH_BYTES)))

    async def end(self) -> int:
        os.kill(self._pid, signal.SIGKILL)
        ended = asyncio.Event()
        self._loop.add_reader(self._pidfd.fileno(), ended.set)
        try:
            await ended.wait()
        finally:
            self._loop.remove_reader(self._pidfd.fileno())
            self._pidfd.close()
            self._sock.close()
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    async def _read(self, size: int) -> bytes:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := await self._loop.sock_recv_into(self._sock, rest)):
                raise EOFError
            rest = rest[count:]
        return bytes(data)


def _help(sock: socket.socket) -> None:
    global run
    run = None
    processes.leave_signals_to_primary()
    asyncio._set_running_loop(None)
    inheritance.cut_off_parent(connections=True, spare=sock.fileno())
    inheritance.reopen(inheritance.files_being_read())
    inheritance.reseed()
    sock.setblocking(True)
    with sock.makefile("rwb") as file:
        while length := file.read(_LENGTH_BYTES):
            outcome = perform(file.read(int.from_bytes(length)))
            processes.flush_output()
            file.write(len(outcome).to_bytes(_LENGTH_BYTES))
            file.write(outcome)
            file.flush()
