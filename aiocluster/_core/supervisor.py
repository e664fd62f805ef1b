"""One reconciler: after each event, it compares the workers wanted with those that exist."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import assert_never

from .._errors import Failure
from .._settings import Settings
from . import events
from .actions import Action, Answer, Explain, Finish, RolloutBegan, RolloutEnded
from .backoff import Backoff
from .fleet import Fleet, Outdated, State, Worker
from .waits import Waits

STOPPED = Failure("The cluster was stopped.")


@dataclass
class Rollout:
    surge: int | None = None
    tickets: list[int] = field(default_factory=list)
    generation: int = 0  # Until it begins.


class Supervisor:
    def __init__(self, settings: Settings, workers: int) -> None:
        self.wanted = workers
        self.generation: int | None = None  # The one that is serving.
        self.stopping = False
        self._settings = settings
        self._fleet = Fleet(settings)
        self._waits = Waits(self._fleet)
        self._rollout: Rollout | None = None
        self._queued: Rollout | None = None  # Reloads asked for meanwhile merge into it.
        self._backoffs: defaultdict[int, Backoff] = defaultdict(Backoff)  # By index.
        self._recovery = Backoff()  # Of rollouts that make up for a dead template.
        self._scaled_from: int | None = None  # What to go back to if a scale-up fails.
        self._said_crowded = self._finished = False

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
            case events.Load(ticket, surge):
                self._queued = self._queued or Rollout()
                self._queued.surge = surge
                self._queued.tickets.append(ticket)
            case events.Replace(ticket, ids, reason, surge):
                fleet.outdate(ids, Outdated(reason, surge, insist=False))
                self._waits.add(ticket, ids)
            case events.Recycle(id, reason):
                fleet.outdate({id}, Outdated(reason, surge=1, insist=True))
            case events.Scale(ticket, workers):
                self._scaled_from = self._scaled_from or self.wanted
                self.wanted = workers
                self._waits.add(ticket)
            case events.Remove(ticket, id):
                fleet.actions.append(Answer(ticket, self._remove(id)))
            case events.Stop(timeout):
                if not self.stopping:
                    self.stopping = True
                    timeout = self._settings.stop_timeout if timeout is None else timeout
                    for worker in fleet.workers.values():
                        fleet.retire(worker, "stop", stop_within=timeout)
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
                if self._is_rolling_out(generation):
                    self._end_rollout(failure)
            case events.Ready(id):
                fleet.ready(fleet.workers[id])
            case events.Clock(id, running):
                fleet.set_clock(fleet.workers[id], running=running)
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

    def _remove(self, id: int) -> Failure | None:
        """Have one worker fewer. The highest index moves into the gap."""
        fleet = self._fleet
        worker = fleet.workers.get(id)
        if worker is None or worker.state is State.DRAINING:
            return None
        if worker.state is not State.SERVING:
            return Failure(f"Worker {id} is not serving yet.")
        if len(fleet.serving()) == 1 or (self.wanted == 1 and worker.index == 0):
            return Failure(f"Worker {id} is the last one. Stop the cluster instead.")
        if worker.index >= self.wanted:
            fleet.retire(worker, "removed")
            return None
        self.wanted -= 1
        active = fleet.having(State.STARTING, State.STANDBY, State.SERVING)
        for other in [other for other in active if other.index == worker.index]:
            fleet.retire(other, "removed")
        for other in active:
            if other.index == self.wanted and other.state is not State.DRAINING:
                fleet.reindex(other, worker.index)
        return None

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
            self._give_up(failure)
        else:
            return
        if delay:
            self._explain(f"Worker {worker.id} will be replaced in {delay:g} s.")

    def _give_up(self, failure: Failure) -> None:
        self.wanted = min(self.wanted, self._scaled_from or self.wanted)
        self._scaled_from = None
        self._waits.give_up(failure)

    def _end_rollout(self, failure: Failure | None) -> None:
        assert self._rollout is not None
        fleet, rollout, self._rollout = self._fleet, self._rollout, None
        fleet.actions.append(RolloutEnded(rollout.generation, failure))
        if failure is None:
            self.generation = rollout.generation
            self._backoffs.clear()
            self._recovery.started()
        # With a small surge, some of a failed generation serve already. They go the way they came.
        strays = frozenset(
            w.id for w in fleet.serving().values() if w.generation != self.generation
        )
        fleet.outdate(strays, Outdated("rollback", rollout.surge, insist=True))
        for ticket in rollout.tickets:
            if failure and strays:
                self._waits.add(ticket, strays, failure)
            else:
                fleet.actions.append(Answer(ticket, failure))
        if failure and self.generation is not None and not fleet.can_fork(self.generation):
            self._recovery.failed_to_start(fleet.now)
            self._give_up(failure)

    # What to do about it

    def _reconcile(self) -> None:
        self._promote_replacements()
        self._advance_rollout()
        self._dismiss_surplus()
        if self._queued is not None and self._rollout is None:
            self._begin_rollout()
        self._fork_replacements()
        self._release_templates()
        if self._fleet.serving().keys() == set(range(self.wanted)):
            self._scaled_from = None
            self._waits.answer_those_done()
        elif self.generation is None and self._rollout is None:
            self._waits.give_up(Failure("No code is serving yet, because it has failed to start."))

    def _promote_replacements(self) -> None:
        for index, worker in self._fleet.candidates(self.generation).items():
            if worker.state is State.STANDBY and self._needs_worker(index, self._fleet.serving()):
                self._swap([worker])

    def _advance_rollout(self) -> None:
        """In batches of `surge`. None of a batch takes traffic until all of it is ready."""
        fleet = self._fleet
        while self._rollout and fleet.can_fork(generation := self._rollout.generation):
            serving, candidates = fleet.serving(), fleet.candidates(generation)
            done = {index for index, worker in serving.items() if worker.generation == generation}
            to_do = [index for index in range(self.wanted) if index not in done]
            if not to_do:
                self._end_rollout(None)
                return
            # Those under way, then empty indexes, then the rest.
            to_do.sort(key=lambda index: (index not in candidates, index in serving))
            batch = to_do[: self._rollout.surge]
            for index in batch:
                if index not in candidates:
                    fleet.fork(index, generation)
            ready = [w for i in batch if (w := candidates.get(i)) and w.state is State.STANDBY]
            if len(ready) < len(batch) or not self._swap(ready):
                return

    def _swap(self, newcomers: list[Worker]) -> bool:
        """Put ready workers to work, and only then drain those whose indexes they take."""
        fleet = self._fleet
        serving = fleet.serving()
        leaving = [serving[worker.index] for worker in newcomers if worker.index in serving]
        draining = sum(w.serving_since is not None for w in fleet.having(State.DRAINING))
        if leaving and draining + len(leaving) > 2 * self.wanted:
            if not self._said_crowded:
                self._explain(f"Waiting for some of the {draining} draining workers to exit.")
            self._said_crowded = True
            return False
        self._said_crowded = False
        for worker in newcomers:
            fleet.promote(worker)
            self._backoffs[worker.index].started()
        for worker in leaving:
            fleet.retire(worker, worker.outdated.reason if worker.outdated else "reload")
        return True

    def _dismiss_surplus(self) -> None:
        fleet = self._fleet
        serving = fleet.serving()
        for worker in fleet.having(State.STARTING, State.STANDBY):
            if worker.generation == self.generation:
                needed = self._needs_worker(worker.index, serving)
            else:
                needed = self._is_rolling_out(worker.generation) and worker.index < self.wanted
            if not needed:
                fleet.retire(worker, "not needed")
        # While a lower index is empty, a higher one stands in for it.
        for index in sorted(serving)[self.wanted :]:
            fleet.retire(serving[index], "scale")

    def _fork_replacements(self) -> None:
        fleet = self._fleet
        if self.generation is None:
            return
        serving, candidates = fleet.serving(), fleet.candidates(self.generation)
        surging = len(serving.keys() & candidates.keys())
        # The oldest first, or workers that reach a limit quickly could starve the rest.
        for index in sorted(range(self.wanted), key=lambda i: serving[i].id if i in serving else 0):
            if index in candidates or not self._needs_worker(index, serving):
                continue
            outdated = serving[index].outdated if index in serving else None
            if outdated and surging >= (outdated.surge or self.wanted):
                continue
            if not fleet.can_fork(self.generation):
                if self._rollout is None and self._recovery.until <= fleet.now:
                    self._explain("A new worker needs a new template, so the app is loaded again.")
                    self._begin_rollout()
            elif self._backoffs[index].until <= fleet.now:
                fleet.fork(index, self.generation)
                surging += outdated is not None

    def _begin_rollout(self) -> None:
        rollout, self._queued = self._queued or Rollout(self._settings.surge), None
        self._rollout = replace(rollout, generation=self._fleet.start_template())
        self._fleet.actions.append(RolloutBegan(self._rollout.generation))

    def _release_templates(self) -> None:
        """A template stays while it may have to fork, or has workers to reap."""
        needed = {worker.generation for worker in self._fleet.workers.values()}
        if self.generation is not None and not self.stopping:
            needed.add(self.generation)
        for generation, template in self._fleet.templates.items():
            if not (template.ending or generation in needed or self._is_rolling_out(generation)):
                self._fleet.end_template(template, kill=not template.loaded)

    def _wind_down(self) -> None:
        if self._rollout is not None:
            self._end_rollout(STOPPED)
        if self._queued is not None:
            self._fleet.actions += [Answer(ticket, STOPPED) for ticket in self._queued.tickets]
            self._queued = None
        self._waits.give_up(STOPPED)
        self._release_templates()
        if not (self._fleet.workers or self._fleet.templates or self._finished):
            self._finished = True
            self._fleet.actions.append(Finish())

    def _needs_worker(self, index: int, serving: dict[int, Worker]) -> bool:
        """Of the serving generation. That must not undo the steps of a rollout under way."""
        if index >= self.wanted or (worker := serving.get(index)) is None:
            return index < self.wanted
        return worker.outdated is not None and not self._is_rolling_out(worker.generation)

    def _is_rolling_out(self, generation: int) -> bool:
        return self._rollout is not None and self._rollout.generation == generation

    def _explain(self, text: str) -> None:
        self._fleet.actions.append(Explain(text))
