"""A snapshot of the cluster, and what its size allows."""

import asyncio
import os
from typing import Any

from .._channel.scoreboard import CONNECTIONS, ENDED
from .._os import memory, processes
from .._os.listeners import spell
from .primary import Primary
from .worker import WorkerProcess


def snapshot(primary: Primary) -> dict[str, Any]:
    template = primary.serving_template
    return {
        "name": primary.settings.name,
        "pid": os.getpid(),
        "addresses": [spell(address) for address in primary.listeners.bound],
        "admin": primary.admin_address,
        "uptime": round(asyncio.get_running_loop().time() - primary.born, 3),
        "ready": primary.why_not_ready is None,
        "policy": primary.settings.policy,
        "moved": primary.distribution.moved,
        "queued": dealer.held if (dealer := primary.distribution.dealer) else 0,
        "generation": primary.supervisor.generation,
        "template_pid": template.process.pid if template and template.alive else None,
        "preloaded": template is not None and template.preload is not False,
        "not_preloaded_because": template and template.hazard,
        "workers": [_row(worker) for worker in primary.workers.values() if worker.pid],
        "events": list(primary.journal.recent),
    }


def _row(worker: WorkerProcess) -> dict[str, Any]:
    return {
        "id": worker.id,
        "index": worker.index,
        "pid": worker.pid,
        "generation": worker.generation,
        "state": worker.state,
        "uptime": round(asyncio.get_running_loop().time() - worker.born, 3),
        "connections": worker.counters()[CONNECTIONS],
        "in_flight": worker.in_flight(),
        "requests": worker.counters()[ENDED],
        "lag": worker.lag(),
        "cpu": round(processes.cpu_seconds(worker.pid), 4),
        "memory": memory.own_memory(worker.pid),
    }


def choose_surge(primary: Primary) -> int | None:
    """As it was set; or else all at once, unless memory cannot hold two generations."""
    if primary.settings.surge is not None:
        return primary.settings.surge
    pids = [worker.pid for worker in primary.serving]
    if (template := primary.serving_template) and template.alive:
        pids.append(template.process.pid)
    if sum(map(memory.fair_share, pids)) <= memory.available_memory():
        return None
    primary.notify("Memory cannot hold two generations, so workers are replaced one at a time.")
    return 1


def memory_holds(primary: Primary, workers: int) -> bool:
    smallest = min((memory.own_memory(worker.pid) for worker in primary.serving), default=0)
    return (workers - primary.supervisor.wanted) * smallest <= max(memory.available_memory(), 0)
