"""Reloading when the code on disk changes."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import watchfiles

from .._log import log

QUIET_MS = 200  # Files that are saved together give one reload.
_NOT_CODE = {"__pycache__", "site-packages", "node_modules"}


async def watch(paths: Sequence[str], reload: Callable[[], object], stop: asyncio.Event) -> None:
    roots = [Path(path).resolve() for path in paths]
    # A file is watched through its directory, since editors save by renaming over it.
    directories = {root if root.is_dir() else root.parent for root in roots}
    try:
        async for changes in watchfiles.awatch(
            *directories,
            watch_filter=lambda change, path: _matters(change, Path(path), roots),
            step=QUIET_MS,
            stop_event=stop,
            ignore_permission_denied=True,
        ):
            log.info("%r has changed.", os.path.basename(min(path for _, path in changes)))
            reload()
    except (OSError, RuntimeError) as error:
        log.error("Cannot watch for changes: %s. Give `watch` a smaller directory.", error)


def _matters(change: watchfiles.Change, path: Path, roots: list[Path]) -> bool:
    if change != watchfiles.Change.added and path.is_dir():
        return False
    return path in roots or any(_is_code(path, root) for root in roots)


def _is_code(path: Path, root: Path) -> bool:
    if not path.is_relative_to(root):
        return False
    if path.suffix != ".py":  # A directory that is renamed into place gives no event for its files.
        return path != root and path.is_dir() and any(_is_code(f, root) for f in path.glob("*.py"))
    inside = path.relative_to(root)
    return not (
        any(part.startswith(".") or part in _NOT_CODE for part in inside.parts)
        or any((root / folder / "pyvenv.cfg").exists() for folder in inside.parents[:-1])
    )
