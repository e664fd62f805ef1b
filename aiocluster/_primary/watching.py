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
            watch_filter=lambda _, path: _matters(Path(path), roots),
            step=QUIET_MS,
            stop_event=stop,
            ignore_permission_denied=True,
        ):
            log.info("%r has changed.", os.path.basename(min(path for _, path in changes)))
            reload()
    except (OSError, RuntimeError) as error:
        log.error("Cannot watch for changes: %s. Give `watch` a smaller directory.", error)


def _matters(path: Path, roots: list[Path]) -> bool:
    return path in roots or any(_is_code(path, root) for root in roots)


def _is_code(path: Path, root: Path) -> bool:
    if path.suffix != ".py" or not path.is_relative_to(root):
        return False
    inside = path.relative_to(root)
    return not (
        any(part.startswith(".") or part in _NOT_CODE for part in inside.parts)
        or any((root / folder / "pyvenv.cfg").exists() for folder in inside.parents[:-1])
    )
