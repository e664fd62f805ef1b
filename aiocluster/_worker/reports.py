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
from .._os.stacks import other_threads

scrape: Callable[[], Awaitable[str]] | None = None

_collected: dict[object, list[Family]] = {}


async def metrics() -> str:
    """The whole cluster's metrics, the app's own among them, in Prometheus's text format."""
    if scrape is None:
        raise NotInClusterError(
            "metrics() works only in a running worker. The primary has cluster.metrics(). "
            "In unit tests, use aiocluster.testing.local()."
        )
    return await scrape()


async def own_metrics(host: Host) -> list[Family]:
    theirs = []
    if prometheus := sys.modules.get("prometheus_client"):
        # In a thread, as in that library's own server: a collector may block, or query a database.
        theirs = await asyncio.to_thread(_collect, prometheus.REGISTRY)
    return [*(host.meter.families() if host.meter else ()), *theirs]


def _collect(registry: Any) -> list[Family]:
    """Not registry.collect(), which ends at the first collector that raises."""
    collectors = list(registry._collector_to_names)
    for collector in collectors:
        try:
            _collected[collector] = [
                Family(m.name, m.type, _text(m.documentation), list(map(_plain, m.samples)))
                for m in collector.collect()
            ]
        except Exception:  # With its last figures instead, no counter falls.
            log.exception("One of the app's collectors of metrics raised.")
    return [family for collector in collectors for family in _collected.get(collector, ())]


def _plain(sample: Any) -> tuple[str, dict[str, str], float]:
    labels = {_text(name): _text(value) for name, value in sample.labels.items()}
    return sample.name, labels, float(sample.value)


def _text(value: object) -> str:
    """A label can come from a client's header, which need not be UTF-8."""
    text = str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def stacks(host: Host) -> str:
    """Threads, and then tasks. Those that stand at the same place are shown once."""
    places: dict[str, list[str]] = defaultdict(list)
    places["  Running the event loop.\n"].append(f"Thread {threading.current_thread().name}")
    for name, stack in other_threads(threading.get_ident()).values():
        places[stack].append(f"Thread {name}")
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
