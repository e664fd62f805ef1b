"""`aiocluster.current_worker()`."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from .._channel.frames import Frame
from .._errors import NotInClusterError


@dataclass
class CurrentWorker:
    """The worker that this code is running in."""

    id: int
    index: int
    generation: int
    _tell_primary: Callable[[Frame], None] = field(repr=False)
    pid: int = field(default_factory=os.getpid)
    draining: asyncio.Event = field(default_factory=asyncio.Event, repr=False)


current: CurrentWorker | None = None


def current_worker() -> CurrentWorker:
    if current is None:
        raise NotInClusterError(
            "current_worker() works only in a running worker: in a handler, a factory or a "
            "lifespan. Code at import time runs before there is one."
        )
    return current
