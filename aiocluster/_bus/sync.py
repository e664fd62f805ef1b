"""Making the async calls from a thread."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from .end import End

P = ParamSpec("P")
T = TypeVar("T")


def blocking(end: End, method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        loop = loop_of(end)
        # Not run_coroutine_threadsafe(), whose second future adds a tenth to the call.
        finished: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
        work = method(*arguments, **keywords)
        loop.call_soon_threadsafe(lambda: loop.create_task(work).add_done_callback(finished.put))
        if (task := finished.get()).cancelled():
            raise CancelledError  # Not asyncio's, which a thread's `except Exception` would miss.
        return task.result()

    return call


def loop_of(end: End) -> asyncio.AbstractEventLoop:
    end.require_link()
    assert end.loop is not None
    if asyncio._get_running_loop() is end.loop:
        raise RuntimeError(
            "A .sync call would block the event loop that must answer it. "
            "It is for threads: here, await the call without .sync."
        )
    return end.loop


def require_seconds(name: str, value: object, *, zero: bool = True) -> float | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} is a number of seconds or None, not {value!r}.")
    if not 0 <= seconds < 1e10 or not (seconds or zero):
        raise ValueError(f"{name} is a positive number of seconds or None, not {value!r}.")
    return seconds
