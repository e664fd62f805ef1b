"""Run a Python asyncio server on every core."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

# Loaded on first use, so that each process pays only for the parts that it runs.
_HOMES = {
    "._bus.bus": ("Bus",),
    "._bus.codec": ("ANY", "PRIMARY"),
    "._bus.inbox": ("Message",),
    "._bus.state": ("State",),
    "._bus.worker": ("bus", "state"),
    "._errors": (
        "BusFullError",
        "ClusterError",
        "ListenError",
        "LockLostError",
        "NoHandlerError",
        "NotInClusterError",
        "ReloadError",
        "RemoteError",
        "SettingsError",
        "StartError",
        "StateFullError",
        "StateUnavailableError",
        "SubscriptionOverflowError",
        "WorkerGoneError",
    ),
    "._events": (
        "Event",
        "Notice",
        "ReloadFailed",
        "ReloadFinished",
        "ReloadStarted",
        "WorkerDraining",
        "WorkerExited",
        "WorkerReady",
        "WorkerStarted",
    ),
    "._primary.cluster": ("Cluster", "ReloadReport"),
    "._primary.handle": ("Worker",),
    "._role": ("is_primary",),
    "._serve": ("serve",),
    "._worker.current": ("CurrentWorker", "current_worker"),
    "._worker.hooks": ("lifespan", "once", "singleton"),
    "._worker.offloading": ("offload",),
    "._worker.reports": ("metrics",),
}

if _TYPE_CHECKING:
    from . import testing as testing
    from ._bus.bus import Bus as Bus
    from ._bus.codec import ANY as ANY
    from ._bus.codec import PRIMARY as PRIMARY
    from ._bus.inbox import Message as Message
    from ._bus.state import State as State
    from ._bus.worker import bus as bus
    from ._bus.worker import state as state
    from ._errors import BusFullError as BusFullError
    from ._errors import ClusterError as ClusterError
    from ._errors import ListenError as ListenError
    from ._errors import LockLostError as LockLostError
    from ._errors import NoHandlerError as NoHandlerError
    from ._errors import NotInClusterError as NotInClusterError
    from ._errors import ReloadError as ReloadError
    from ._errors import RemoteError as RemoteError
    from ._errors import SettingsError as SettingsError
    from ._errors import StartError as StartError
    from ._errors import StateFullError as StateFullError
    from ._errors import StateUnavailableError as StateUnavailableError
    from ._errors import SubscriptionOverflowError as SubscriptionOverflowError
    from ._errors import WorkerGoneError as WorkerGoneError
    from ._events import Event as Event
    from ._events import Notice as Notice
    from ._events import ReloadFailed as ReloadFailed
    from ._events import ReloadFinished as ReloadFinished
    from ._events import ReloadStarted as ReloadStarted
    from ._events import WorkerDraining as WorkerDraining
    from ._events import WorkerExited as WorkerExited
    from ._events import WorkerReady as WorkerReady
    from ._events import WorkerStarted as WorkerStarted
    from ._primary.cluster import Cluster as Cluster
    from ._primary.cluster import ReloadReport as ReloadReport
    from ._primary.handle import Worker as Worker
    from ._role import is_primary as is_primary
    from ._serve import serve as serve
    from ._worker.current import CurrentWorker as CurrentWorker
    from ._worker.current import current_worker as current_worker
    from ._worker.hooks import lifespan as lifespan
    from ._worker.hooks import once as once
    from ._worker.hooks import singleton as singleton
    from ._worker.offloading import offload as offload
    from ._worker.reports import metrics as metrics
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        if name == "testing":
            return _import_module(".testing", __name__)
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(_import_module(home, __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
