"""One reconciler: after each event, it compares the workers wanted with those that exist."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import assert_never

from .._errors import Failure
from .._settings import Settings
from . import events
from .actions import Action, Answer, Explain, Finish, RolloutEnded
from .backoff import Backoff
from .fleet import Fleet, State, Worker

STOPPED = Failure("The cluster was stopped.")


@dataclass
class Rollout:
    generation: int
    tickets: list[int]


class Supervisor:
    def __init__(self, settings: Settings, workers: int) -> None:
        self.wanted = workers
        self.generation: int | None = None  # The one that is serving.
        self.stopping = False
        self._settings = settings
        self._fleet = Fleet(settings)
        self._rollout: Rollout | None = None
        self._queued: list[int] = []  # Tickets that share the next rollout.
        self._replacing: list[events.Replace] = []
        self._backoffs: defaultdict[int, Backoff] = defaultdict(Backoff)  # By index.
        self._recovery = Backoff()  # Of rollouts that make up for a dead template.
        self._finished = False

    def handle(self, event: events.Event, now: float) -> list[Action]:
        self._fleet.now = now
        self._apply(event)
        self._enforce_deadlines()
        if self.stopping:
            self._wind_down()
        else:
            self._reconcile()
        actions, self._fleet.actions = self._fleet.actions, []
        return actions

    @property
    def wake_at(self) -> float:
        """When to send the next Tick; infinity if nothing depends on time."""
        waits = (backoff.until for backoff in (self._recovery, *self._backoffs.values()))
        pending = [until for until in waits if until > self._fleet.now]
        return min((*self._fleet.deadlines(), *pending), default=math.inf)

    def knows(self, generation: int) -> bool:
        """Whether it has yet to hear that this generation's template has ended."""
        return generation in self._fleet.templates

    # What happened

    def _apply(self, event: events.Event) -> None:
        fleet = self._fleet
        match event:
            case events.Load(ticket):
                self._queued.append(ticket)
            case events.Replace(_, ids, reason):
                self._replacing.append(event)
                for id in ids & fleet.workers.keys():
                    fleet.workers[id].replace_because = reason
            case events.Stop():
                if not self.stopping:
                    self.stopping = True
                    for worker in fleet.workers.values():
                        fleet.retire(worker, "stop", stopping=True)
            case events.Abort():
                self.stopping = True
                for worker in fleet.workers.values():
                    fleet.kill(worker, "the stop was cut short")
                for template in fleet.templates.values():
                    fleet.end_template(template, kill=True)
            case events.Loaded(generation):
                fleet.template_loaded(fleet.templates[generation])
            case events.TemplateExited(generation, failure):
                del fleet.templates[generation]
                if self._is_rolling_out(generation) and not self.stopping:
                    self._end_rollout(failure)
            case events.Ready(id):
                fleet.ready(fleet.workers[id])
            case events.Exited(id, failure):
                worker = fleet.workers.pop(id)
                if worker.state is not State.DRAINING:
                    self._lost(worker, failure)
            case events.Tick():
                pass
            case _:
                assert_never(event)

    def _enforce_deadlines(self) -> None:
        fleet = self._fleet
        late = f"after {self._settings.ready_timeout:g} s"
        remedy = "Look for what it is waiting on, or raise ready_timeout."
        for template in fleet.templates.values():
            if template.deadline <= fleet.now:
                fleet.end_template(template, kill=True)
                if self._is_rolling_out(template.generation):
                    self._end_rollout(Failure(f"The app was still loading {late}. {remedy}"))
        for worker in fleet.workers.values():
            if worker.deadline > fleet.now:
                continue
            if worker.state is State.DRAINING:
                fleet.kill(worker, "it did not exit in time")
            else:
                fleet.kill(worker, f"it was not ready {late}")
                self._lost(worker, Failure(f"The app was still starting {late}. {remedy}"))

    def _lost(self, worker: Worker, failure: Failure) -> None:
        """A worker that we wanted has crashed, or failed to start."""
        now = self._fleet.now
        backoff = self._backoffs[worker.index]
        if self._is_rolling_out(worker.generation):
            self._end_rollout(failure)
            return
        if worker.serving_since is not None:
            delay = backoff.crashed(now - worker.serving_since, now)
        elif worker.generation == self.generation:
            delay = backoff.failed_to_start(now)
            self._refuse_requests(failure)
        else:
            return
        if delay:
            self._explain(f"Worker {worker.id} will be replaced in {delay:g} s.")

    def _end_rollout(self, failure: Failure | None) -> None:
        assert self._rollout is not None
        rollout, self._rollout = self._rollout, None
        if failure is None:
            self.generation = rollout.generation
            self._backoffs.clear()
            self._recovery.started()
        elif self.generation is not None and not self._fleet.can_fork(self.generation):
            self._recovery.failed_to_start(self._fleet.now)
            self._refuse_requests(failure)
        self._fleet.actions.append(RolloutEnded(rollout.generation, failure))
        self._fleet.actions += [Answer(ticket, failure) for ticket in rollout.tickets]

    def _refuse_requests(self, failure: Failure) -> None:
        """New workers do not start, so those who wait for some are told, and the old ones stay."""
        for request in self._replacing:
            self._fleet.actions.append(Answer(request.ticket, failure))
            for id in request.workers & self._fleet.workers.keys():
                self._fleet.workers[id].replace_because = None
        self._replacing.clear()

    # What to do about it

    def _reconcile(self) -> None:
        self._promote_replacements()
        self._advance_rollout()
        self._dismiss_surplus()
        self._fork_replacements()
        if self._queued and self._rollout is None:
            self._begin_rollout()
        self._release_templates()
        self._answer_requests()

    def _promote_replacements(self) -> None:
        serving = self._fleet.serving()
        for index, worker in self._fleet.candidates(self.generation).items():
            if worker.state is State.STANDBY and self._needs_worker(index, serving):
                self._swap([worker])

    def _advance_rollout(self) -> None:
        fleet = self._fleet
        if self._rollout is None or not fleet.can_fork(generation := self._rollout.generation):
            return
        candidates = fleet.candidates(generation)
        for index in range(self.wanted):
            if index not in candidates:
                fleet.fork(index, generation)
        batch = [w for w in fleet.candidates(generation).values() if w.state is State.STANDBY]
        if len(batch) == self.wanted:
            self._swap(batch)
            self._end_rollout(None)

    def _swap(self, newcomers: list[Worker]) -> None:
        """Put ready workers to work, and only then drain those whose indexes they take."""
        serving = self._fleet.serving()
        leaving = [serving[worker.index] for worker in newcomers if worker.index in serving]
        for worker in newcomers:
            self._fleet.promote(worker)
            self._backoffs[worker.index].started()
        for worker in leaving:
            self._fleet.retire(worker, worker.replace_because or "reload")

    def _dismiss_surplus(self) -> None:
        serving = self._fleet.serving()
        for worker in self._fleet.having(State.STARTING, State.STANDBY):
            if worker.generation == self.generation:
                needed = self._needs_worker(worker.index, serving)
            else:
                needed = self._is_rolling_out(worker.generation)
            if not needed:
                self._fleet.retire(worker, "not needed")

    def _fork_replacements(self) -> None:
        fleet = self._fleet
        if self.generation is None:
            return
        serving, candidates = fleet.serving(), fleet.candidates(self.generation)
        for index in range(self.wanted):
            if index in candidates or not self._needs_worker(index, serving):
                continue
            if not fleet.can_fork(self.generation):
                if self._rollout is None and self._recovery.until <= fleet.now:
                    self._explain("A new worker needs a new template, so the app is loaded again.")
                    self._begin_rollout()
            elif self._backoffs[index].until <= fleet.now:
                fleet.fork(index, self.generation)

    def _begin_rollout(self) -> None:
        self._rollout = Rollout(self._fleet.start_template(), self._queued)
        self._queued = []

    def _release_templates(self) -> None:
        """A template stays while it may have to fork, or has workers to reap."""
        needed = {worker.generation for worker in self._fleet.workers.values()}
        if self.generation is not None and not self.stopping:
            needed.add(self.generation)
        for generation, template in self._fleet.templates.items():
            if not (template.ending or generation in needed or self._is_rolling_out(generation)):
                self._fleet.end_template(template, kill=not template.loaded)

    def _answer_requests(self) -> None:
        active = self._fleet.having(State.STARTING, State.STANDBY, State.SERVING)
        ids = {worker.id for worker in active}
        if len(self._fleet.serving()) == self.wanted:
            for request in [r for r in self._replacing if r.workers.isdisjoint(ids)]:
                self._replacing.remove(request)
                self._fleet.actions.append(Answer(request.ticket, None))

    def _wind_down(self) -> None:
        if self._rollout is not None:
            self._end_rollout(STOPPED)
        self._fleet.actions += [Answer(ticket, STOPPED) for ticket in self._queued]
        self._queued = []
        self._refuse_requests(STOPPED)
        self._release_templates()
        if not (self._fleet.workers or self._fleet.templates or self._finished):
            self._finished = True
            self._fleet.actions.append(Finish())

    def _needs_worker(self, index: int, serving: dict[int, Worker]) -> bool:
        return index not in serving or serving[index].replace_because is not None

    def _is_rolling_out(self, generation: int) -> bool:
        return self._rollout is not None and self._rollout.generation == generation

    def _explain(self, text: str) -> None:
        self._fleet.actions.append(Explain(text))
