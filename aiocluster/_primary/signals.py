"""The primary's signal handlers, for as long as a cluster runs in the foreground."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Handlers = Mapping[signal.Signals, Callable[[], None]]

# A process has one handler for each signal, and may run several clusters.
_listening: list[Handlers] = []
_previous: dict[signal.Signals, Any] = {}


@contextlib.contextmanager
def handling(handlers: Handlers) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python delivers signals to the main thread alone.
        return
    loop = asyncio.get_running_loop()
    for number in handlers.keys() - _previous.keys():
        _previous[number] = signal.getsignal(number)
        loop.add_signal_handler(number, _dispatch, number)
    _listening.append(handlers)
    try:
        yield
    finally:
        _listening.remove(handlers)
        while _previous and not _listening:
            number, previous = _previous.popitem()
            loop.remove_signal_handler(number)
            signal.signal(number, previous or signal.SIG_DFL)


def _dispatch(number: signal.Signals) -> None:
    for handlers in _listening:
        handlers[number]()
