"""`aiocluster.current_worker()`."""

import asyncio
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .._channel.frames import Frame, RemoveMe, ReplaceMe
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

    def restart(self) -> "Asked":
        """Ask to be replaced. This worker drains once its replacement is ready."""
        self._tell_primary(ReplaceMe("restart"))
        return Asked()

    def stop(self) -> "Asked":
        """Ask to drain, and for the cluster to have one worker fewer."""
        self._tell_primary(RemoveMe())
        return Asked()


class Asked:
    """Awaiting it is allowed, and ends at once: a handler cannot wait for its own drain."""

    def __await__(self) -> Iterator[None]:
        return iter(())


current: CurrentWorker | None = None


def current_worker() -> CurrentWorker:
    if current is None:
        raise NotInClusterError(
            "current_worker() works only in a running worker: in a handler, a factory or a "
            "lifespan. Code at import time runs before there is one. "
            "In unit tests, use aiocluster.testing.local()."
        )
    return current
