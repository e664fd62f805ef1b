"""A primary and one worker in a single process, behind `aiocluster.testing.local()`."""

import asyncio
import threading
from collections.abc import Sequence

from .._bus.bus import Bus
from .._bus.calls import Call
from .._bus.codec import PRIMARY, Envelope
from .._bus.end import End
from .._bus.hub import Hub
from .._bus.hub.memory import MemoryBackend
from .._bus.worker import end
from .._errors import ClusterError
from . import current, offloading, reports

_WORKER = 1


class OneProcess:
    """Test clients bring threads and loops of their own, so any of them may call in."""

    def __init__(self) -> None:
        self._primary = End("local() has not been entered.")
        self.primary = Bus(self._primary)

    def require_free(self) -> None:
        if end.link is not None:
            raise ClusterError("local() cannot be used inside a worker, or inside itself.")

    def open(self, loop: asyncio.AbstractEventLoop) -> None:
        self._backend = MemoryBackend()
        hub = _AnyThreadHub(self._backend)
        for id, each in ((PRIMARY, self._primary), (_WORKER, end)):
            each.call_class = _AnyThreadCall
            hub.connect(id, each, loop)
            each.thread = None
        hub.set_state(_WORKER, "serving")
        for type in end.inbox.handlers:
            end.announce(type)
        current.current = me = current.CurrentWorker(_WORKER, 0, 1, lambda _: me.draining.set())
        reports.scrape = _scrape
        offloading.run = lambda job: asyncio.to_thread(offloading.perform, job)

    async def close(self) -> None:
        current.current = offloading.run = reports.scrape = None
        self._backend.close()
        work = [*end.inbox.work, *self._primary.inbox.work]
        for each in (end, self._primary):
            each.inbox.end_listeners()
            each.disconnect()
            each.inbox.reset()
            each.inbox.work.clear()
            each.call_class = Call
        for task in work:
            if not task.get_loop().is_closed():
                task.get_loop().call_soon_threadsafe(task.cancel)
        here = asyncio.get_running_loop()
        await asyncio.gather(*(t for t in work if t.get_loop() is here), return_exceptions=True)


async def _scrape() -> str:
    from prometheus_client import generate_latest

    return generate_latest().decode()


class _AnyThreadHub(Hub):
    _turn = threading.RLock()

    def receive(self, sender: int, envelopes: Sequence[Envelope]) -> None:
        with self._turn:
            super().receive(sender, envelopes)


class _AnyThreadCall(Call):
    def succeed(self, result: object) -> None:
        self.future.get_loop().call_soon_threadsafe(super().succeed, result)

    def fail(self, error: Exception) -> None:
        self.future.get_loop().call_soon_threadsafe(super().fail, error)
