"""What the supervisor is told. A request's `ticket` comes back in exactly one Answer."""

from dataclasses import dataclass

from .._errors import Failure


@dataclass(frozen=True)
class Load:
    """Roll out a new generation: the first start, or a reload. No `surge` means all at once."""

    ticket: int
    surge: int | None = None


@dataclass(frozen=True)
class Replace:
    """Replace these workers with new ones on the same code, each replacement first."""

    ticket: int
    workers: frozenset[int]
    reason: str
    surge: int | None = None


@dataclass(frozen=True)
class Recycle:
    """Replace this worker when its turn comes, however many tries that takes."""

    worker: int
    reason: str


@dataclass(frozen=True)
class Scale:
    ticket: int
    workers: int


@dataclass(frozen=True)
class Remove:
    """Drain this worker, and have one fewer."""

    ticket: int
    worker: int


@dataclass(frozen=True)
class Stop:
    """Drain every worker, and finish. `timeout` is what is left of stop_timeout, if not all."""

    timeout: float | None = None


@dataclass(frozen=True)
class Abort:
    """Kill every process, and finish."""


@dataclass(frozen=True)
class Loaded:
    generation: int


@dataclass(frozen=True)
class TemplateExited:
    generation: int
    failure: Failure


@dataclass(frozen=True)
class Ready:
    worker: int


@dataclass(frozen=True)
class Clock:
    """Stop a starting worker's ready_timeout, or start it afresh."""

    worker: int
    running: bool


@dataclass(frozen=True)
class Exited:
    """`failure` describes the exit. It counts only if the worker was not draining."""

    worker: int
    failure: Failure


@dataclass(frozen=True)
class Tick:
    """The time that `Supervisor.wake_at` named has come."""


Request = Load | Replace | Recycle | Scale | Remove | Stop | Abort
Event = Request | Loaded | TemplateExited | Ready | Clock | Exited | Tick
