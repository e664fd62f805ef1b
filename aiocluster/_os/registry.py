"""Where this user's clusters leave word of themselves, so that commands can find them."""

import contextlib
import errno
import json
import os
import socket
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    pid: int
    name: str | None
    directory: str  # As it was typed, so that it still matches after a link is switched.
    control: str

    def __str__(self) -> str:
        name = f"{self.name}, " if self.name else ""
        return f"{name}pid {self.pid}, in {self.directory}"


def folder() -> Path:
    # Not XDG_RUNTIME_DIR, which a service lacks and a logout deletes.
    return Path(os.environ.get("TMPDIR") or "/tmp", f"aiocluster-{os.geteuid()}").absolute()


def reserve() -> Path:
    """A path for a new cluster's files, less their suffix."""
    folder().mkdir(mode=0o700, exist_ok=True)
    _require_ours(folder())
    list(running())  # Clears away what killed primaries have left.
    return folder() / f"{os.getpid()}-{os.urandom(3).hex()}"


def publish(entry: Entry, stem: Path) -> Path:
    """Only once its socket listens, or it would be taken for stale."""
    draft, path = stem.with_suffix(".new"), stem.with_suffix(".json")
    draft.write_text(json.dumps(vars(entry)))
    draft.chmod(0o1600)  # The sticky bit keeps systemd's cleaner of /tmp away.
    return draft.replace(path)


def running() -> Iterator[Entry]:
    if not folder().exists():
        return
    _require_ours(folder())
    found = {}
    for path in folder().glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):  # Just removed, or not ours.
            found[path] = Entry(**json.loads(path.read_text())), path.stat().st_mtime_ns
    # A given control path may have passed from a killed primary to its successor.
    seen = set()
    for path, (entry, _) in sorted(found.items(), key=lambda item: -item[1][1]):
        if entry.control not in seen and _answers(entry.control):
            seen.add(entry.control)
            yield entry
        else:
            with contextlib.suppress(OSError):
                path.unlink()
                path.with_suffix(".sock").unlink()


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT)


def _require_ours(path: Path) -> None:
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise PermissionError(f"{path} is not a directory that is private to this user")
