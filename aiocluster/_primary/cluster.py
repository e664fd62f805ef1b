"""`Cluster`: what `serve()` returns."""

import asyncio
import contextlib
import signal
import warnings
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, Self, TypeVar, overload

from .._bus.bus import Bus
from .._bus.router import Router
from .._channel.scoreboard import BEGUN, CONNECTIONS, ENDED
from .._core import events
from .._core.supervisor import STOPPED
from .._errors import ClusterError, Failure, StartError
from .._events import Event
from .._log import configure_logging, count, log
from .._os import cpus
from .._os.listeners import spell
from .._settings import Settings
from . import signals
from .origin import Origin
from .primary import Primary
from .subscription import Subscription
from .worker import Worker

E = TypeVar("E", bound=Event)


class Cluster:
    """A primary and its workers. Enter it with `async with`, or await `serve_forever()`."""

    def __init__(self, settings: Settings, origin: Origin) -> None:
        self._settings = settings
        self._origin = origin
        self._router = Router()
        self._subscriptions: dict[Subscription[Any], tuple[type[Event], ...]] = {}
        self._started: Primary | None = None
        self._start: asyncio.Task[Failure | None] | None = None
        self._used = self._interrupted = False

    def __del__(self) -> None:
        if not self._used:
            warnings.warn(
                "This cluster was never started. Inside a running event loop, use "
                "`async with aiocluster.serve(...)` or await its serve_forever().",
                RuntimeWarning,
                stacklevel=2,
            )

    async def __aenter__(self) -> Self:
        try:
            await self.ready()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def bus(self) -> Bus:
        """The primary's end of the message bus."""
        return self._router

    @property
    def addresses(self) -> list[str]:
        """Where it listens, as `bind` spells it, with port 0 resolved."""
        return [spell(address) for address in self._primary.listeners.bound]

    @property
    def port(self) -> int:
        """The first TCP port."""
        return int(self.url.rpartition(":")[2])

    @property
    def url(self) -> str:
        """A URL that reaches the first TCP address from this machine."""
        for address in self._primary.listeners.bound:
            if address.kind == "tcp":
                host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.name, address.name)
                return f"http://{spell(address._replace(name=host))}"
        raise ClusterError("This cluster has no TCP address. See cluster.addresses.")

    @property
    def workers(self) -> Mapping[int, Worker]:
        """Those that are starting or serving now, by id."""
        found = self._started.workers.values() if self._started else ()
        active = (w for w in found if w.pid and w.state in ("starting", "serving"))
        return MappingProxyType({worker.id: worker for worker in active})

    @overload
    def events(self) -> contextlib.AbstractContextManager[Subscription[Event]]: ...
    @overload
    def events(self, *kinds: type[E]) -> contextlib.AbstractContextManager[Subscription[E]]: ...
    @contextlib.contextmanager
    def events(self, *kinds: type[Event]) -> Iterator[Subscription[Any]]:
        """Listen for events of these kinds, or of all. Iteration ends when the cluster has."""
        subscription: Subscription[Event] = Subscription()
        self._subscriptions[subscription] = kinds or (Event,)
        if self._started and self._started.finished.is_set():
            subscription._close()
        try:
            yield subscription
        finally:
            del self._subscriptions[subscription]
            subscription._close()

    async def ready(self) -> None:
        """Start, if that has not begun, and wait until every worker takes connections."""
        if failure := await asyncio.shield(self._begin()):
            raise StartError(failure.summary, failure.traceback)

    async def serve_forever(self) -> None:
        """Start if need be, handle signals, log to standard error, and return once stopped."""
        with self._in_foreground():
            await self._run_to_end()

    async def stop(self) -> None:
        """Finish the work in flight and end every process. If cancelled, it kills them."""
        if self._started is None:
            return
        self._ask_to_stop("Stopping")
        try:
            await self._started.finished.wait()
        except asyncio.CancelledError:
            self._started.report(events.Abort())
            await self._started.finished.wait()
            raise

    async def status(self) -> dict[str, Any]:
        """A snapshot of the cluster and each of its workers, as JSON values."""
        primary = self._primary
        template = primary.templates.get(primary.supervisor.generation or 0)
        return {
            "addresses": self.addresses,
            "generation": primary.supervisor.generation,
            "template_pid": template.process.pid if template and template.alive else None,
            "preloaded": template is not None and template.preload is not False,
            "not_preloaded_because": template and template.hazard,
            "workers": [_status_of(w, primary) for w in primary.workers.values() if w.pid],
        }

    @property
    def _primary(self) -> Primary:
        if self._started is None:
            raise ClusterError("The cluster has not started. Enter it with `async with` first.")
        return self._started

    def _begin(self) -> asyncio.Task[Failure | None]:
        if self._start is None:
            self._used = True
            workers = self._settings.workers or cpus.default_workers()
            self._started = Primary(
                self._settings, workers, self._origin, self._router, self._publish
            )
            if workers > (cores := cpus.usable_cores()):
                log.warning("%d workers will share %s.", workers, count(cores, "usable core"))
            self._start = asyncio.create_task(self._see_start(self._started.ask(events.Load)))
            self._end = asyncio.create_task(self._see_end())
        elif self._primary.finished.is_set():
            raise ClusterError("A cluster that has stopped cannot start again. Call serve() anew.")
        return self._start

    async def _see_start(self, answer: asyncio.Future[Failure | None]) -> Failure | None:
        if failure := await answer:
            self._primary.report(events.Stop())
            await self._primary.finished.wait()
        else:
            places = [a if a.startswith("unix:") else f"http://{a}" for a in self.addresses]
            workers = count(self._primary.supervisor.wanted, "worker")
            log.info("Serving on %s with %s.", ", ".join(places) or "the bus", workers)
        return failure

    async def _see_end(self) -> None:
        await self._primary.finished.wait()
        for subscription in self._subscriptions:
            subscription._close()

    async def _run_to_end(self) -> None:
        try:
            failure = await asyncio.shield(self._begin())
            await self._primary.finished.wait()
        finally:
            await self.stop()
        if failure not in (None, STOPPED):
            assert failure is not None
            raise StartError(failure.summary, failure.traceback)

    def _in_foreground(self) -> contextlib.AbstractContextManager[None]:
        configure_logging(self._settings.log_level, "primary")
        return signals.handling(
            {
                signal.SIGTERM: lambda: self._ask_to_stop("Stopping on SIGTERM"),
                signal.SIGQUIT: lambda: self._ask_to_stop("Stopping on SIGQUIT"),
                signal.SIGINT: self._on_interrupt,
                signal.SIGHUP: lambda: log.warning("SIGHUP is ignored."),
            }
        )

    def _on_interrupt(self) -> None:
        if self._interrupted:
            self._primary.stopped_cleanly = False
            self._primary.report(events.Abort())
        self._interrupted = True
        self._ask_to_stop("Stopping (Ctrl-C again to kill)")

    def _ask_to_stop(self, announcement: str) -> None:
        primary = self._primary
        if not primary.supervisor.stopping:
            busy = sum(_status_of(w, primary)["in_flight"] for w in primary.workers.values())
            waiting = (
                f": waiting up to {self._settings.stop_timeout:g} s for {count(busy, 'request')}"
            )
            log.info("%s%s.", announcement, waiting if busy else "")
            primary.report(events.Stop())

    def _publish(self, event: Event) -> None:
        for subscription, kinds in self._subscriptions.items():
            if isinstance(event, kinds):
                subscription._put(event)


def _status_of(worker: Worker, primary: Primary) -> dict[str, Any]:
    slot = primary.scoreboard[worker._slot]
    ended = slot[ENDED]  # First, so that a request between the two reads cannot count as -1.
    return {
        "id": worker.id,
        "index": worker.index,
        "pid": worker.pid,
        "generation": worker.generation,
        "state": worker.state,
        "uptime": round(asyncio.get_running_loop().time() - worker._born, 3),
        "connections": slot[CONNECTIONS],
        "in_flight": slot[BEGUN] - ended,
        "requests": ended,
    }
