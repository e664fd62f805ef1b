"""How much memory a process uses, and how much more there is."""

import contextlib
import os
import resource
import sys
from pathlib import Path

from .cgroups import cgroups

# The limit, the use, and the part of that use which is cache: in v2, and in v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def own_memory(pid: int) -> int:
    """Bytes that would be freed if it ended: not the pages that it shares with its template."""
    return _rollup(pid, "Private_Dirty", "SwapPss")


def fair_share(pid: int) -> int:
    """Its own bytes, and its part of those that it shares."""
    return _rollup(pid, "Pss")


def available_memory(root: Path = Path("/")) -> int:
    amounts = [sys.maxsize]  # If nothing can be read, as when we are out of descriptors.
    with contextlib.suppress(OSError):
        amounts.append(_table(root / "proc/meminfo")["MemAvailable"] * 1024)
    for group in cgroups("memory", root):
        for limit, use, cache in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                used = int((group / use).read_text()) - _table(group / "memory.stat").get(cache, 0)
                amounts.append(int((group / limit).read_text()) - used)
    return min(amounts)


def within_cap(wanted: int, root: Path = Path("/")) -> int:
    """A bound is of no use if the process is killed first, so each gets a quarter of any cap."""
    caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    caps.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in cgroups("memory", root):
        for limit, _, _ in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                caps.append(int((group / limit).read_text()))
    return min(wanted, *(cap // 4 for cap in caps if cap > 0))


def _rollup(pid: int, *names: str) -> int:
    try:
        table = _table(Path(f"/proc/{pid}/smaps_rollup"))
    except OSError:  # It has just ended.
        return 0
    return sum(table.get(name, 0) for name in names) * 1024


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1].isdigit()}
