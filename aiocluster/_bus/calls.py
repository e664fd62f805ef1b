"""Requests and state calls that are waiting for their answers."""

import asyncio
from collections.abc import Callable
from typing import Any

from .. import _errors

# What may be raised in a caller, by name.
_ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (
        TypeError,
        OverflowError,
        _errors.NoHandlerError,
        _errors.RemoteError,
        _errors.StateFullError,
        _errors.StateUnavailableError,
        _errors.WorkerGoneError,
    )
}


def error_named(name: str, arguments: list[Any]) -> Exception:
    return _ERRORS[name](*arguments)


class Call:
    __slots__ = ("future", "on_progress", "timer", "to")

    def __init__(self, to: int, future: asyncio.Future[Any]) -> None:
        self.to = to
        self.future = future
        self.on_progress: Callable[[Any], None] | None = None
        self.timer: asyncio.TimerHandle | None = None

    def succeed(self, result: object) -> None:
        if not self.future.done():
            self.future.set_result(result)

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)
            self.future.exception()  # Its caller may have failed for the same reason already.

    def fail_after(self, timeout: float | None, make_error: Callable[[], Exception]) -> None:
        if self.timer is not None:
            self.timer.cancel()
        if timeout is not None:
            self.timer = self.future.get_loop().call_later(timeout, self._time_out, make_error)

    def _time_out(self, make_error: Callable[[], Exception]) -> None:
        self.fail(make_error())
