"""The control groups that limit this process."""

from collections.abc import Iterator
from pathlib import Path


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
