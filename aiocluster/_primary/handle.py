"""`Worker`: what users hold of one worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from .._bus.bus import DEFAULT_TIMEOUT
from .._core import events
from .._errors import ClusterError, WorkerGoneError

if TYPE_CHECKING:
    from .worker import WorkerProcess

WorkerState = Literal["starting", "serving", "draining", "exited"]


class Worker:
    """One worker process. Its id is never reused; its replacement inherits its index."""

    def __init__(self, process: WorkerProcess) -> None:
        self.id = process.id
        self.generation = process.generation
        self._process = process

    def __repr__(self) -> str:
        return f"<Worker {self.id} index={self.index} pid={self.pid} {self.state}>"

    @property
    def index(self) -> int:
        return self._process.index

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def state(self) -> WorkerState:
        return self._process.state

    async def send(self, type: str, data: object = None) -> None:
        """Send this worker a message on the bus."""
        await self._process.primary.bus.send(type, data, to=self.id)

    async def request(
        self,
        type: str,
        data: object = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        on_progress: Callable[[Any], object] | None = None,
    ) -> Any:
        """Send this worker a message, and return what its handler does."""
        bus = self._process.primary.bus
        return await bus.request(type, data, to=self.id, timeout=timeout, on_progress=on_progress)

    async def restart(self) -> None:
        """Replace it with a new worker on the same code. It drains once that one is ready."""
        self._require_alive()
        ids = frozenset({self.id})
        await self._process.primary.change(lambda ticket: events.Replace(ticket, ids, "restart"))

    async def stop(self) -> None:
        """Drain it, and have one worker fewer. The worker with the highest index takes its own."""
        self._require_alive()
        if failure := await self._process.ask_for_removal():
            raise ClusterError(failure.summary)
        await self._process.primary.until_drains_have_begun()

    def kill(self) -> None:
        """Send SIGKILL. That counts as a crash, so the worker is replaced."""
        self._require_alive()
        self._process.sigkill()

    def _require_alive(self) -> None:
        if self.state == "exited":
            raise WorkerGoneError(f"Worker {self.id} has already exited.")
