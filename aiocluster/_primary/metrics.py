"""The cluster's metrics: what the primary sees, and what the workers report."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .._channel.scoreboard import CONNECTIONS
from .._core.merging import Family, counter, gauge

if TYPE_CHECKING:
    from .primary import Primary

ANSWER_WITHIN = 0.5  # After that, a worker's last report stands.


async def scrape(primary: Primary) -> str:
    primary.is_scraped = True
    ready = [worker for worker in primary.workers.values() if worker.has_served]
    await asyncio.gather(*(worker.questions.ask("metrics", ANSWER_WITHIN) for worker in ready))
    totals = primary.retired_metrics.copy()
    for worker in primary.workers.values():
        totals.add(worker.metrics, worker.index if worker.state == "serving" else None)
    return _render([*_seen_from(primary), *totals.families()])


def _seen_from(primary: Primary) -> Iterator[Family]:
    journal, hub, workers = primary.journal, primary.switchboard.hub, primary.workers.values()
    states = Counter({"starting": 0, "serving": 0, "draining": 0})
    states.update(worker.state for worker in workers)
    connections = dict.fromkeys(range(primary.supervisor.wanted), 0)
    in_flight = connections.copy()
    for worker in workers:  # One that is draining counts under the index that it had.
        index = worker.index
        connections[index] = connections.get(index, 0) + worker.counters()[CONNECTIONS]
        in_flight[index] = in_flight.get(index, 0) + worker.in_flight()
    lags = {worker.index: worker.lag() for worker in primary.serving}
    yield gauge("workers", "Workers, by state.", states, "state")
    yield gauge("generation", "The generation that is serving.", primary.supervisor.generation or 0)
    yield gauge("connections", "Open connections.", connections, "worker")
    yield gauge("requests_in_flight", "Requests that have begun.", in_flight, "worker")
    yield gauge("loop_lag_seconds", "How late the event loop is.", lags, "worker")
    yield counter("restarts", "Workers that were replaced.", journal.restarts, "reason")
    yield counter("reloads", "Reloads.", journal.reloads, "outcome")
    yield counter("connections_moved", "Between workers.", primary.distribution.moved)
    yield counter("bus_frames", "Messages, replies and state calls on the bus.", hub.received)
    yield gauge("bus_backlog_bytes", "What workers have yet to read of the bus.", hub.backlog)


def _render(families: list[Family]) -> str:
    from prometheus_client import Metric, generate_latest

    metrics = []
    for name, type, help, samples in families:
        metrics.append(metric := Metric(name, help, type))
        for sample in samples:
            metric.add_sample(*sample)
    registry: Any = SimpleNamespace(collect=lambda: metrics)
    return generate_latest(registry).decode()
