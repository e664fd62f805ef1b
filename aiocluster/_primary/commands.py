"""What each command on the control socket does."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from .._bus.bus import DEFAULT_TIMEOUT
from .._bus.codec import EVERY_WORKER, name_of, require_type
from .._errors import ClusterError, SettingsError
from .._events import Notice, ReloadStarted, WorkerDraining, WorkerReady, WorkerStarted
from .._log import count
from .journal import describe

if TYPE_CHECKING:
    from .cluster import Cluster

Progress = Callable[[str], Awaitable[None]]

_PROGRESS = (ReloadStarted, WorkerStarted, WorkerReady, WorkerDraining, Notice)


async def run_command(cluster: Cluster, request: dict[str, Any], progress: Progress) -> object:
    if request.get("command") == "status":
        return await cluster.status()
    if request.get("command") == "stacks":
        return await cluster.stacks()
    if request.get("command") in ("send", "gather"):
        try:
            return await _talk(cluster, request)
        except (TypeError, ValueError) as error:
            raise SettingsError(str(error)) from None
    with cluster.events(*_PROGRESS) as events:
        work = asyncio.create_task(_change(cluster, request))
        work.add_done_callback(lambda _: events._close())
        try:
            async for event in events:
                await progress(describe(event))
            return await work
        finally:
            work.cancel()  # Only our wait for it. What the supervisor was asked, it finishes.
            await asyncio.gather(work, return_exceptions=True)


async def _talk(cluster: Cluster, request: dict[str, Any]) -> object:
    type, data = request.get("type"), request.get("data")
    require_type(type)
    assert isinstance(type, str)
    if request["command"] == "gather":
        results = await cluster.bus.gather(
            type, data, timeout=request.get("timeout", DEFAULT_TIMEOUT)
        )
        errors = {
            id: str(result) for id, result in results.items() if isinstance(result, BaseException)
        }
        return {
            "replies": {id: results[id] for id in results if id not in errors},
            "errors": errors,
        }
    if (to := request.get("to")) is None:
        await cluster.bus.broadcast(type, data)
    else:
        await cluster.bus.send(type, data, to=to)
    return f"Sent to {name_of(EVERY_WORKER if to is None else to)}."


async def _change(cluster: Cluster, request: dict[str, Any]) -> str:
    match request:
        case {"command": "reload"}:
            report = await cluster.reload()
            return f"Generation {report.generation} is serving, after {report.duration:.2f} s."
        case {"command": "restart"}:
            await cluster.restart()
            return "Every worker has been replaced."
        case {"command": "scale", "workers": workers}:
            await cluster.scale(workers)
            return f"Serving with {count(len(cluster._primary.serving), 'worker')}."
        case {"command": "stop"}:
            cluster._ask_to_stop("Stopping on command")
            await cluster._primary.finished.wait()
            if not cluster._primary.stopped_cleanly:
                raise ClusterError("It has stopped, but not cleanly. Its log says why.")
            return "Stopped."
    raise SettingsError(
        'The "command" is status, stacks, reload, restart, scale, stop, send or gather.'
    )
