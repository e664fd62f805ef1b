"""serve(): joins a primary to a way of making templates."""

import asyncio
import importlib.util
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ParamSpec

from .. import _role
from .._errors import ClusterError, SettingsError, StartError, exiting_on_error
from .._os.certificates import load_context
from .._primary.cluster import Cluster
from .._settings import Settings, read_settings
from .._worker.hooks import Lifespan
from .choosing import choose_origin
from .foreground import PrimaryFunction, run_in_foreground
from .origins import Imported

P = ParamSpec("P")


@dataclass(frozen=True)
class _Arguments(Settings):
    """Never made. It lends serve() a typed keyword for each setting, with no second list."""

    app: object
    _: KW_ONLY
    kwargs: dict[str, Any] | None = None
    lifespan: Lifespan | str | None = None
    primary: PrimaryFunction | None = None


def _typed_as(_: Callable[P, object]) -> Callable[[Callable[..., Any]], Callable[P, Cluster]]:
    return lambda function: function


@_typed_as(_Arguments)
def serve(
    app: object,
    *,
    kwargs: dict[str, Any] | None = None,
    lifespan: Lifespan | str | None = None,
    primary: PrimaryFunction | None = None,
    **settings: object,
) -> Cluster | None:
    """Serve `app` from a worker process on every core.

    `app` is an aiohttp Application, an `async def handler(request)`, an ASGI app, an
    `async def connected(reader, writer)`, a factory of one of those, or a "module:name" string
    for any of them. The other keywords are the settings.

    With no event loop running, this handles signals and blocks until the cluster is stopped.
    Inside a running loop, it returns a Cluster to enter with `async with`.
    """
    if _role.on_serve is not None:
        _role.on_serve(app, lifespan, kwargs, read_settings(settings))
    if _is_imported_by_multiprocessing():
        return None
    if not _role.is_primary():
        raise StartError(
            "serve() was called while a worker was loading or running the app. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    if asyncio._get_running_loop() is not None:
        if primary is not None:
            raise SettingsError("primary= is for the blocking form. Use the `async with` block.")
        return _make_cluster(app, lifespan, kwargs, read_settings(settings), blocking=False)
    with exiting_on_error():
        return run(app, read_settings(settings), lifespan=lifespan, kwargs=kwargs, primary=primary)


def run(
    app: object,
    settings: Settings,
    *,
    lifespan: Lifespan | str | None = None,
    kwargs: dict[str, Any] | None = None,
    primary: PrimaryFunction | None = None,
    first_template: Callable[[socket.socket], int] | None = None,
) -> Cluster:
    cluster = _make_cluster(app, lifespan, kwargs, settings, blocking=True)
    if isinstance(cluster._origin, Imported):
        cluster._origin.first_template = first_template
    run_in_foreground(cluster, primary)
    return cluster


def _make_cluster(
    app: object, lifespan: Any, kwargs: dict[str, Any] | None, settings: Settings, *, blocking: bool
) -> Cluster:
    if not sys.platform.startswith("linux"):
        raise ClusterError("aiocluster runs on Linux alone. Elsewhere, use a container or WSL 2.")
    origin = choose_origin(app, lifespan, kwargs, settings, blocking=blocking)
    if settings.watch and not origin.can_reload:
        raise SettingsError('To watch, the app must be loaded again: give serve() "module:name".')
    for path in settings.watch if isinstance(settings.watch, list) else ():
        if not os.path.exists(path):
            raise SettingsError(f"Cannot watch {path!r}, which does not exist.")
    if settings.redis and not importlib.util.find_spec("redis"):
        raise SettingsError('redis= needs the extra: in the clone, pip install ".[redis]".')
    load_context(settings)  # Each template does it again, but a bad setting is told here.
    control = blocking if settings.control is None else bool(settings.control)
    return Cluster(settings, origin, control=control)


def _is_imported_by_multiprocessing() -> bool:
    """A process pool that spawns imports the main script again, guard or no guard."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(
        multiprocessing and getattr(multiprocessing.current_process(), "_inheriting", False)
    )
