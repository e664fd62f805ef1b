"""Running `once` jobs and singletons."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable

from .._bus.lock import Lock
from .._bus.worker import end
from .._core.backoff import FIRST_DELAY, MAX_START_DELAY, STABLE_AFTER
from .._errors import LockLostError, StateUnavailableError, WorkerGoneError
from .._log import log
from . import hooks

RETRY_AFTER = 0.5


async def run_once_jobs() -> None:
    async with Lock(end, "once", None):  # With Redis, clusters take turns.
        for job in hooks.once_jobs:
            # A plain one goes to a thread: Django's migrations refuse to run on an event loop.
            result = job() if inspect.iscoroutinefunction(job) else await asyncio.to_thread(job)
            if inspect.isawaitable(result):
                await result


async def run_singleton(name: str, function: Callable[[], Awaitable[object]]) -> None:
    """Every serving worker waits for its lock, which is freed only once the task has ended."""
    while True:
        try:
            async with Lock(end, f"singleton:{name}", None):
                await _keep_running(name, function)
                await asyncio.Future()  # It has finished, and must not start in a neighbour.
        except LockLostError:
            log.warning("The singleton %s was cancelled, because its lease was lost.", name)
        except StateUnavailableError:
            await asyncio.sleep(RETRY_AFTER)
        except WorkerGoneError:
            return


async def _keep_running(name: str, function: Callable[[], Awaitable[object]]) -> None:
    loop, task, delay = asyncio.get_running_loop(), asyncio.current_task(), FIRST_DELAY
    assert task is not None
    while True:
        began, failed = loop.time(), False
        try:
            await function()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            failed = True
            if not (task.cancelling() and isinstance(error, asyncio.CancelledError)):
                log.exception("The singleton %s raised.", name)
        if task.cancelling():  # Even if it swallowed that.
            raise asyncio.CancelledError
        if not failed:
            return
        if loop.time() - began >= STABLE_AFTER:
            delay = FIRST_DELAY
        await asyncio.sleep(delay)
        delay = min(delay * 2, MAX_START_DELAY)
