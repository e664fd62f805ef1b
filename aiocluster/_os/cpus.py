"""How many cores this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from .cgroups import cgroups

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
