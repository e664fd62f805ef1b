"""A worker asks to be replaced when it reaches a limit. It serves on until that is done."""

import os
import random
from collections.abc import Callable
from functools import partial

from .._channel import frames
from .._engines.base import Host
from .._os.memory import own_memory

JITTER = 0.1  # Limits are lowered by up to this much, so that workers reach them apart.
MEMORY_INTERVAL = 1.0

Tell = Callable[[frames.Frame], None]


def watch_limits(host: Host, tell: Tell) -> None:
    settings = host.settings
    share = 1 - JITTER * random.SystemRandom().random()  # The app may have seeded `random`.
    if settings.max_requests:
        host.request_limit = max(round(settings.max_requests * share), 1)
        host.on_request_limit = partial(tell, frames.ReplaceMe("max_requests"))
    if settings.max_age:
        host.loop.call_later(settings.max_age * share, tell, frames.ReplaceMe("max_age"))
    if settings.max_memory and own_memory(os.getpid()) < settings.max_memory:
        _check_memory(host, tell, settings.max_memory)
    elif settings.max_memory:  # Its replacement would be no smaller.
        tell(
            frames.Notice("max_memory is below a fresh worker's size, so it is ignored. Raise it.")
        )


def _check_memory(host: Host, tell: Tell, limit: int) -> None:
    if own_memory(os.getpid()) > limit:
        tell(frames.ReplaceMe("max_memory"))
    else:
        host.loop.call_later(MEMORY_INTERVAL, _check_memory, host, tell, limit)
