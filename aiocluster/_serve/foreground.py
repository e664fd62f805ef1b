"""The blocking form: run a cluster until it stops, and end as a command would."""

import asyncio
import shlex
import sys
from collections.abc import Awaitable, Callable

import uvloop

from .._errors import ClusterError
from .._log import log
from .._os.descriptors import occupy_standard_descriptors, raise_descriptor_limit
from .._os.titles import set_title
from .._primary.cluster import Cluster
from .._primary.foreground import Foreground

PrimaryFunction = Callable[[Cluster], Awaitable[object]]


def run_in_foreground(cluster: Cluster, primary: PrimaryFunction | None) -> None:
    occupy_standard_descriptors()
    raise_descriptor_limit()
    set_title(cluster._settings.name, f"primary: {shlex.join(sys.orig_argv[1:])}")
    uvloop.run(_run(cluster, primary))
    if not cluster._primary.stopped_cleanly:
        raise SystemExit(1)


async def _run(cluster: Cluster, primary: PrimaryFunction | None) -> None:
    # This forks the template, which must be before `primary` opens anything.
    async with Foreground(cluster).running():
        if primary is None:
            await cluster._run_to_end()
            return
        task = asyncio.create_task(_run_primary(cluster, primary))
        try:
            await cluster._run_to_end()
        finally:
            await asyncio.sleep(0)  # It may be waiting for this very stop.
            task.cancel()
            await asyncio.wait([task])


async def _run_primary(cluster: Cluster, primary: PrimaryFunction) -> None:
    try:
        await primary(cluster)
    except Exception as error:
        if not (isinstance(error, ClusterError) and cluster._primary.supervisor.stopping):
            log.exception("The primary= function raised.")
            cluster._primary.stopped_cleanly = False
            await cluster.stop()
