"""How many cores this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

# Without a quota, a container sees every core of a host that it shares with many others.
MAX_IN_CONTAINER = 8


def usable_cores(root: Path = Path("/")) -> int:
    """The lesser of the CPU affinity and the cgroup quota, which the affinity ignores."""
    return min(len(os.sched_getaffinity(0)), *_quotas(root), 1 << 30)


def default_workers(root: Path = Path("/")) -> int:
    if _in_container(root) and not any(_quotas(root)):
        return min(usable_cores(root), MAX_IN_CONTAINER)
    return usable_cores(root)


def _in_container(root: Path) -> bool:
    marked = any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv"))
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ or "container" in os.environ


def _quotas(root: Path) -> Iterator[int]:
    for group in cgroups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                quota, period = " ".join((group / name).read_text() for name in files).split()
                if int(quota) > 0:
                    yield math.ceil(int(quota) / int(period))


def cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The directories of our cgroup and of all above it, since each can set a limit."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            # A container may have its own group mounted at the top, under the host's path for it.
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))
