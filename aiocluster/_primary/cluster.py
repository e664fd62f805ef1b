"""`Cluster`: what `serve()` returns."""

import asyncio
import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, Self, TypeVar, overload

from .._bus.bus import Bus
from .._bus.end import End
from .._bus.state import State
from .._core import events
from .._core.supervisor import STOPPED
from .._errors import ClusterError, Failure, ReloadError, SettingsError, StartError
from .._events import Event, ReloadFinished
from .._log import count, log
from .._os import cpus
from .._os.listeners import Listeners, spell
from .._settings import Settings, parse_worker_count, values
from .._subscription import Subscription
from . import metrics, status
from .admin import Admin
from .commands import run_command
from .control import open_control
from .foreground import Foreground
from .handle import Worker
from .hangs import stacks_of
from .origin import Origin
from .primary import Primary
from .service import Service

E = TypeVar("E", bound=Event)


@dataclass(frozen=True)
class ReloadReport:
    generation: int
    workers: int
    duration: float
    notices: tuple[str, ...]  # Such as settings that have changed, and need a full restart.


class Cluster:
    """A primary and its workers. Enter it with `async with`, or await `serve_forever()`."""

    def __init__(self, settings: Settings, origin: Origin, *, control: bool) -> None:
        self._settings = settings
        self._origin = origin
        self._has_control = control
        end = End("The cluster is not running, so its bus and its state cannot be used.")
        self.bus = Bus(end)  # The primary's end. Handlers can be added before the start.
        self.state = State(end)
        self._subscriptions: dict[Subscription[Any], tuple[type[Event], ...]] = {}
        self._started: Primary | None = None
        self._used = False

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
                return f"{self._primary.scheme}://{spell(address._replace(name=host))}"
        raise ClusterError("This cluster has no TCP address. See cluster.addresses.")

    @property
    def workers(self) -> Mapping[int, Worker]:
        """Those that are starting or serving now, by id."""
        found = self._started.workers.values() if self._started else ()
        active = (w for w in found if w.pid and w.state in ("starting", "serving"))
        return MappingProxyType({worker.id: worker.handle for worker in active})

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
        self._begin()
        if failure := await asyncio.shield(self._start):
            raise StartError(failure.summary, failure.traceback)

    async def serve_forever(self) -> None:
        """Start if need be, handle signals, log to standard error, and return once stopped."""
        async with Foreground(self).running():
            await self._run_to_end()

    async def reload(self) -> ReloadReport:
        """Put new code in new workers, all or nothing. It goes on even if this is cancelled."""
        primary, began = self._primary, time.monotonic()
        if failure := await self._ask_to_reload():
            raise primary.reload_error(failure)
        generation, template = primary.supervisor.generation or 0, primary.serving_template
        await primary.until_drains_have_begun()
        notices = tuple(template.notices if template else ())
        return ReloadReport(generation, len(primary.serving), time.monotonic() - began, notices)

    async def restart(self) -> None:
        """Replace every worker with a new one, on the code that is serving."""
        primary = self._primary
        ids, surge = frozenset(primary.workers), status.choose_surge(primary)
        await primary.change(lambda ticket: events.Replace(ticket, ids, "restart", surge))

    async def scale(self, workers: int) -> None:
        """Have this many workers. Those that go finish their work and pass their clients on."""
        primary, workers = self._primary, parse_worker_count(workers)
        if not status.memory_holds(primary, workers):
            raise SettingsError(f"There is not enough free memory for {workers} workers.")
        log.info("Scaling to %s.", count(workers, "worker"))
        _warn_if_crowded(workers)
        await primary.change(lambda ticket: events.Scale(ticket, workers))

    async def stop(self) -> None:
        """Finish the work in flight and end every process. If cancelled, it kills them."""
        if self._started is None:
            return
        self._ask_to_stop("Stopping")
        try:
            await asyncio.shield(self._end)
        except asyncio.CancelledError:
            self._started.report(events.Abort())
            await self._started.finished.wait()
            raise

    async def status(self) -> dict[str, Any]:
        """A snapshot of the cluster and each of its workers, as JSON values."""
        return status.snapshot(self._primary)

    async def metrics(self) -> str:
        """The cluster's metrics, the app's own among them, in Prometheus's text format."""
        return await metrics.scrape(self._primary)

    async def stacks(self) -> str:
        """Every worker's threads and tasks. One that is blocked gives its threads alone."""
        workers = [worker for worker in self._primary.workers.values() if worker.pid]
        return "\n".join(await asyncio.gather(*map(stacks_of, workers)))

    @property
    def _primary(self) -> Primary:
        if self._started is None:
            raise ClusterError("The cluster has not started. Enter it with `async with` first.")
        return self._started

    def _begin(self) -> None:
        if self._started is not None:
            if self._started.finished.is_set():
                raise ClusterError("A cluster that has stopped cannot start again.")
            return
        self._used = True
        settings, origin = self._settings, self._origin
        workers = settings.workers or cpus.default_workers()
        primary = Primary(settings, workers, origin, self.bus, self._publish)
        services: list[Service] = []
        try:
            services += self._open_services(primary)
        except ClusterError:
            self._started, self._end = primary, asyncio.create_task(self._see_end(services, None))
            primary.report(events.Stop())
            raise
        self._started = primary
        if primary.admin_address:
            log.info("Probes and metrics are on %s.", primary.admin_address)
        _warn_if_crowded(workers)
        self._end = asyncio.create_task(self._see_end(services, self._watch()))
        self._start = asyncio.create_task(self._see_start(primary.ask(events.Load)))

    def _open_services(self, primary: Primary) -> Iterator[Service]:
        settings = self._settings
        if settings.admin:
            listeners = Listeners([values.address(str(settings.admin))], settings.socket_mode)
            primary.admin_address = spell(listeners.bound[0])
            yield Admin(listeners, primary)
        if self._has_control:
            path = settings.control if isinstance(settings.control, str) else None
            execute = partial(run_command, self)
            if control := open_control(path, settings.name, self._origin.directory, execute):
                yield control

    def _watch(self) -> asyncio.Task[None] | None:
        if not (paths := self._settings.watch):
            return None
        from .watching import watch

        paths = self._origin.code if isinstance(paths, bool) else paths
        return asyncio.create_task(watch(paths, self._ask_to_reload, self._primary.finished))

    async def _see_start(self, answer: asyncio.Future[Failure | None]) -> Failure | None:
        primary = self._primary
        with self.events(ReloadFinished) as reloads:
            unreachable = await primary.switchboard.connected()
            failure = Failure(str(unreachable)) if unreachable else await answer
            if (
                failure
                and self._settings.watch
                and not (unreachable or primary.supervisor.stopping)
            ):
                log.error("%s\nWaiting for the code to change.", failure)
                failure = None if await anext(reloads, None) else STOPPED
        if failure:
            primary.report(events.Stop())
            await asyncio.shield(self._end)
        else:
            scheme = primary.scheme
            places = [a if a.startswith("unix:") else f"{scheme}://{a}" for a in self.addresses]
            workers = count(primary.supervisor.wanted, "worker")
            log.info("Serving on %s with %s.", ", ".join(places) or "the bus", workers)
        return failure

    async def _see_end(self, services: list[Service], watcher: asyncio.Task[None] | None) -> None:
        try:
            await self._primary.finished.wait()
        finally:
            for subscription in self._subscriptions:
                subscription._close()
            for service in reversed(services):
                await service.close()
            await self._primary.switchboard.close()
        if watcher is not None:
            await watcher

    async def _run_to_end(self) -> None:
        try:
            self._begin()
            failure = await asyncio.shield(self._start)
            await self._primary.finished.wait()
        finally:
            await self.stop()
        if failure is not None and failure != STOPPED:
            raise StartError(failure.summary, failure.traceback)

    def _ask_to_reload(self) -> asyncio.Future[Failure | None]:
        primary = self._primary
        if not self._origin.can_reload:
            raise ReloadError(
                "The app was given as an object, so there is no new code to load. "
                'Pass serve() an import string, "module:name".',
                serving=primary.supervisor.generation,
            )
        surge = status.choose_surge(primary)
        return primary.ask(lambda ticket: events.Load(ticket, surge))

    def _ask_to_stop(self, announcement: str, timeout: float | None = None) -> None:
        primary = self._primary
        timeout = self._settings.stop_timeout if timeout is None else timeout
        if not primary.supervisor.stopping:
            if busy := sum(worker.in_flight() for worker in primary.workers.values()):
                announcement += f": waiting up to {timeout:g} s for {count(busy, 'request')}"
            log.info("%s.", announcement)
            primary.report(events.Stop(timeout))

    def _publish(self, event: Event) -> None:
        for subscription, kinds in self._subscriptions.items():
            if isinstance(event, kinds):
                subscription._put(event)


def _warn_if_crowded(workers: int) -> None:
    if workers > (cores := cpus.usable_cores()):
        log.warning("%d workers will share %s.", workers, count(cores, "usable core"))
