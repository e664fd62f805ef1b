"""What `cluster.events()` yields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._errors import ReloadError
    from ._primary.handle import Worker


@dataclass(frozen=True)
class Event:
    """The base of every event."""


@dataclass(frozen=True)
class WorkerStarted(Event):
    """The process exists, and is starting the app."""

    worker: Worker


@dataclass(frozen=True)
class WorkerReady(Event):
    """The worker takes connections."""

    worker: Worker


@dataclass(frozen=True)
class WorkerDraining(Event):
    """The worker was asked to finish its work and exit."""

    worker: Worker
    reason: str


@dataclass(frozen=True)
class WorkerExited(Event):
    """The process has ended. `code` and `signal` are both None if its template died first."""

    worker: Worker
    code: int | None
    signal: int | None
    reason: str
    expected: bool


@dataclass(frozen=True)
class ReloadStarted(Event):
    generation: int


@dataclass(frozen=True)
class ReloadFinished(Event):
    """The new generation is the one that serves. The old one may still be draining."""

    generation: int


@dataclass(frozen=True)
class ReloadFailed(Event):
    generation: int
    error: ReloadError


@dataclass(frozen=True)
class Notice(Event):
    """What an operator should know, such as why a reload is waiting."""

    text: str
