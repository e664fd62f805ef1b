"""What a worker tells of itself when it is asked: its stacks, and its metrics."""

import asyncio
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any

from .._core.merging import Family
from .._engines.base import Host
from .._errors import NotInClusterError
from .._log import log

scrape: Callable[[], Awaitable[str]] | None = None

_app_families: list[Family] = []


async def metrics() -> str:
    """The whole cluster's metrics, the app's own among them, in Prometheus's text format."""
    if scrape is None:
        raise NotInClusterError(
            "metrics() works only in a running worker. The primary has cluster.metrics(). "
            "In unit tests, use aiocluster.testing.local()."
        )
    return await scrape()


def own_metrics(host: Host) -> list[Family]:
    if prometheus := sys.modules.get("prometheus_client"):
        try:
            _app_families[:] = [
                Family(m.name, m.type, m.documentation, list(map(_plain, m.samples)))
                for m in prometheus.REGISTRY.collect()
            ]
        except Exception:  # With the last figures instead, no counter falls.
            log.exception("One of the app's collectors of metrics raised.")
    return [*(host.meter.families() if host.meter else ()), *_app_families]


def _plain(sample: Any) -> tuple[str, dict[str, str], float]:
    return sample.name, {str(k): str(v) for k, v in sample.labels.items()}, float(sample.value)


def stacks(host: Host) -> str:
    """Threads, and then tasks. Those that stand at the same place are shown once."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    places: dict[str, list[str]] = defaultdict(list)
    for ident, frame in sys._current_frames().items():
        idle = ident == threading.get_ident()
        place = "  Running the event loop.\n" if idle else "".join(traceback.format_stack(frame))
        places[place].append(f"Thread {names.get(ident, ident)}")
    requests = {connection.task: connection for connection in host.connections}
    texts: dict[tuple[object, ...], str] = {}
    for task in asyncio.all_tasks(host.loop):
        chain = list(_awaiting(task.get_coro()))
        key = tuple((frame.f_code, line) for frame, line in chain)
        if key not in texts:
            texts[key] = "".join(traceback.StackSummary.extract(chain).format())
        what = requests[task].describe() if task in requests else task.get_name()
        places[texts[key]].append(f"Task {what}")
    return "\n".join(
        f"{first}{f', and {len(more):,} more' if more else ''}:\n{place}"
        for place, (first, *more) in places.items()
    )


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """Task.get_stack() gives only the outermost frame of a task that is waiting."""
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame, frame.f_lineno
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
