"""A cluster that is its process's whole purpose: signals, systemd, and the duties of PID 1."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from .._core import events
from .._errors import ClusterError, ReloadError
from .._events import ReloadFailed, ReloadFinished, ReloadStarted
from .._log import configure_logging, log
from .._os import processes, systemd
from . import signals
from .journal import describe

if TYPE_CHECKING:
    from .cluster import Cluster

REAP_EVERY = 1.0


class Foreground:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._interrupted = False
        self._delay: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Begins the cluster, if that has not been done."""
        cluster, settings = self._cluster, self._cluster._settings
        configure_logging(settings.log_level, settings.log_format, "primary")
        handlers = {
            signal.SIGTERM: self._on_term,
            signal.SIGQUIT: lambda: cluster._ask_to_stop("Stopping on SIGQUIT"),
            signal.SIGINT: self._on_interrupt,
            signal.SIGHUP: self._on_hangup,
        }
        with signals.handling(handlers):
            cluster._begin()
            cluster._primary.on_leaving = lambda: systemd.notify("STOPPING=1")
            duties = (self._report_to_systemd(), self._feed_watchdog(), self._reap_orphans())
            tasks = [asyncio.create_task(duty) for duty in duties]
            try:
                yield
            finally:
                for pending in filter(None, (self._delay, *tasks)):
                    pending.cancel()
                await asyncio.wait(tasks)

    def _on_term(self) -> None:
        cluster, primary = self._cluster, self._cluster._primary
        delay = cluster._settings.stop_delay_here
        if primary.leaving:
            return
        if not delay or primary.why_not_ready:
            cluster._ask_to_stop("Stopping on SIGTERM")
            return
        log.info("SIGTERM: no longer ready, but serving for %g s more (stop_delay).", delay)
        primary.leave()
        timeout = cluster._settings.stop_timeout - delay
        loop = asyncio.get_running_loop()
        self._delay = loop.call_later(delay, cluster._ask_to_stop, "Stopping", timeout)

    def _on_interrupt(self) -> None:
        if self._interrupted:
            self._cluster._primary.stopped_cleanly = False
            self._cluster._primary.report(events.Abort())
        self._interrupted = True
        self._cluster._ask_to_stop("Stopping (Ctrl-C again to kill)")

    def _on_hangup(self) -> None:
        if self._cluster._primary.leaving:
            return
        _say_reloading()  # Even if it is refused, or merges with another: systemd waits for this.
        try:
            self._cluster._ask_to_reload()
        except ReloadError as error:
            log.error("%s", error)
            systemd.notify("READY=1", f"STATUS={error.summary}")

    async def _report_to_systemd(self) -> None:
        primary = self._cluster._primary
        with self._cluster.events(ReloadStarted, ReloadFinished, ReloadFailed) as reloads:
            with contextlib.suppress(ClusterError):
                await self._cluster.ready()
                systemd.notify("READY=1", "STATUS=Serving.")
            async for event in reloads:
                if primary.leaving:
                    return
                if isinstance(event, ReloadStarted):
                    _say_reloading()
                else:
                    systemd.notify("READY=1", f"STATUS={describe(event).splitlines()[0]}")

    async def _feed_watchdog(self) -> None:
        while interval := systemd.watchdog_interval():
            systemd.notify("WATCHDOG=1")
            await asyncio.sleep(interval)

    async def _reap_orphans(self) -> None:
        while os.getpid() == 1:
            templates = self._cluster._primary.templates.values()
            processes.reap_orphans({each.process.pid for each in templates if each.alive})
            await asyncio.sleep(REAP_EVERY)


def _say_reloading() -> None:
    systemd.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
