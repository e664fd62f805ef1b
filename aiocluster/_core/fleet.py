"""The processes that exist, and the steps that each can take."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import count
from typing import Final

from .._settings import Settings
from .actions import Action, Drain, EndTemplate, Fork, Kill, Reindex, Serve, StartTemplate


class State(Enum):
    STARTING = auto()
    STANDBY = auto()  # Ready, and waiting for its turn to take traffic.
    SERVING = auto()
    DRAINING = auto()


class Step(Enum):
    READY = auto()
    PROMOTE = auto()
    RETIRE = auto()


# A pair that is absent is a bug. A worker can exit in any state, and is then forgotten.
TRANSITIONS: Final = {
    (State.STARTING, Step.READY): State.STANDBY,
    (State.STARTING, Step.RETIRE): State.DRAINING,
    (State.STANDBY, Step.PROMOTE): State.SERVING,
    (State.STANDBY, Step.RETIRE): State.DRAINING,
    (State.SERVING, Step.RETIRE): State.DRAINING,
    (State.DRAINING, Step.READY): State.DRAINING,  # The two crossed on the channel.
    (State.DRAINING, Step.RETIRE): State.DRAINING,  # A stop shortens a drain.
}


@dataclass(frozen=True)
class Outdated:
    """Why a worker is to be replaced."""

    reason: str
    surge: int | None  # How many replacements may be starting at once. None: all.
    insist: bool  # Even if replacements fail to start.


@dataclass
class Worker:
    id: int
    index: int
    generation: int
    deadline: float  # To be ready, or to be gone.
    state: State = State.STARTING
    serving_since: float | None = None
    outdated: Outdated | None = None

    def take(self, step: Step) -> None:
        self.state = TRANSITIONS[self.state, step]


@dataclass
class Template:
    generation: int
    deadline: float  # To be loaded, or to be gone.
    loaded: bool = False
    ending: bool = False


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.now = 0.0
        self.workers: dict[int, Worker] = {}
        self.templates: dict[int, Template] = {}
        self.actions: list[Action] = []
        self._settings = settings
        self._ids = count(1)
        self._generations = count(1)

    def having(self, *states: State) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state in states]

    def serving(self) -> dict[int, Worker]:
        return {worker.index: worker for worker in self.having(State.SERVING)}

    def candidates(self, generation: int | None) -> dict[int, Worker]:
        """The workers of a generation that are on their way to serving, by index."""
        coming = self.having(State.STARTING, State.STANDBY)
        return {worker.index: worker for worker in coming if worker.generation == generation}

    def can_fork(self, generation: int) -> bool:
        return generation in self.templates and self.templates[generation].loaded

    def deadlines(self) -> Iterator[float]:
        yield from (worker.deadline for worker in self.workers.values())
        yield from (template.deadline for template in self.templates.values())

    def start_template(self) -> int:
        generation = next(self._generations)
        self.templates[generation] = Template(generation, self.now + self._settings.ready_timeout)
        self.actions.append(StartTemplate(generation))
        return generation

    def template_loaded(self, template: Template) -> None:
        if not template.ending:
            template.loaded = True
            template.deadline = math.inf

    def end_template(self, template: Template, *, kill: bool) -> None:
        template.ending = True
        template.deadline = math.inf if kill else self.now + self._settings.kill_timeout
        self.actions.append(EndTemplate(template.generation, kill))

    def fork(self, index: int, generation: int) -> None:
        worker = Worker(next(self._ids), index, generation, self.now + self._settings.ready_timeout)
        self.workers[worker.id] = worker
        self.actions.append(Fork(worker.id, index, generation))

    def ready(self, worker: Worker) -> None:
        worker.take(Step.READY)
        if worker.state is State.STANDBY:
            worker.deadline = math.inf

    def set_clock(self, worker: Worker, *, running: bool) -> None:
        if worker.state is State.STARTING:
            worker.deadline = self.now + self._settings.ready_timeout if running else math.inf

    def promote(self, worker: Worker) -> None:
        worker.take(Step.PROMOTE)
        worker.serving_since = self.now
        self.actions.append(Serve(worker.id))

    def outdate(self, ids: Set[int], why: Outdated) -> None:
        for id in ids & self.workers.keys():
            earlier = self.workers[id].outdated
            self.workers[id].outdated = (
                replace(why, insist=True) if earlier and earlier.insist else why
            )

    def reindex(self, worker: Worker, index: int) -> None:
        worker.index = index
        self.actions.append(Reindex(worker.id, index))

    def retire(self, worker: Worker, reason: str, *, stop_within: float | None = None) -> None:
        stopping = stop_within is not None
        timeout = self._settings.retire_timeout if stop_within is None else stop_within
        if worker.serving_since is None:
            timeout = 0  # It has no clients to wait for.
        deadline = self.now + timeout + self._settings.kill_timeout
        already = worker.state is State.DRAINING
        worker.take(Step.RETIRE)
        worker.deadline = min(deadline, worker.deadline) if already else deadline
        self.actions.append(Drain(worker.id, reason, timeout, stopping))

    def kill(self, worker: Worker, reason: str) -> None:
        worker.take(Step.RETIRE)
        worker.deadline = math.inf
        self.actions.append(Kill(worker.id, reason))
