"""Pretend processes for the supervisor, on a virtual clock. It checks each action as it comes."""

import math
from dataclasses import dataclass
from itertools import count

from aiocluster._core import actions, events
from aiocluster._core.supervisor import Supervisor
from aiocluster._errors import Failure
from aiocluster._settings import Settings

FAILURE = Failure("It broke.")


@dataclass
class Process:
    generation: int
    index: int | None = None  # None for a template.
    state: str = "starting"
    killed: bool = False
    has_served: bool = False


class World:
    def __init__(self, workers, **settings):
        self.supervisor = Supervisor(Settings(**settings), workers)
        self.now = 0.0
        self.workers, self.templates = {}, {}
        self.ids, self.answers, self.asked = set(), {}, set()
        self.finished = False
        self.rollout = None
        self.all_at_once = settings.get("surge") is None
        self._tickets = count(1)

    def having(self, *states):
        return {id: worker for id, worker in self.workers.items() if worker.state in states}

    def ask(self, request, *arguments):
        self.asked.add(ticket := next(self._tickets))
        self.tell(request(ticket, *arguments))
        return ticket

    def tell(self, event):
        before = len(self.having("serving"))
        for action in self.supervisor.handle(event, self.now):
            self._perform(action)
        assert self.supervisor.wake_at > self.now
        serving = [worker.index for worker in self.having("serving").values()]
        assert len(serving) == len(set(serving)), "two workers serve one index"
        if not self.supervisor.stopping:
            kept = min(before - isinstance(event, events.Remove), self.supervisor.wanted)
            assert len(serving) >= kept, "we chose to lose capacity"
            assert serving or not before, "we chose to have no worker"

    def wait(self, seconds):
        end = self.now + seconds
        while self.supervisor.wake_at <= end:
            self.now = self.supervisor.wake_at
            self.tell(events.Tick())
        self.now = end

    def load(self, generation):
        self.templates[generation].state = "loaded"
        self.tell(events.Loaded(generation))

    def end_template(self, generation):
        del self.templates[generation]
        self.tell(events.TemplateExited(generation, FAILURE))

    def ready(self, id):
        if self.workers[id].state == "starting":
            self.workers[id].state = "ready"
        self.tell(events.Ready(id))

    def end_worker(self, id):
        del self.workers[id]
        self.tell(events.Exited(id, FAILURE))

    def settle(self):
        """Let every process do what it was asked to, until nothing is left to happen."""
        for _ in range(1000):
            if ids := self.having("draining"):
                self.end_worker(min(ids))
            elif ids := self.having("starting"):
                self.ready(min(ids))
            elif found := [g for g, t in self.templates.items() if t.state == "ending"]:
                self.end_template(found[0])
            elif found := [g for g, t in self.templates.items() if t.state == "starting"]:
                self.load(found[0])
            elif self.supervisor.wake_at < math.inf:
                self.wait(self.supervisor.wake_at - self.now + 1e-6)
            else:
                return
        raise AssertionError("it never settles")

    def _perform(self, action):
        match action:
            case actions.StartTemplate(generation):
                assert not self.supervisor.stopping
                self.templates[generation] = Process(generation)
            case actions.EndTemplate(generation, kill):
                self.templates[generation].state = "ending"
                self.templates[generation].killed = kill
            case actions.Fork(id, index, generation):
                assert not self.supervisor.stopping
                assert id not in self.ids, "an id is reused"
                assert self.templates[generation].state == "loaded"
                self.ids.add(id)
                self.workers[id] = Process(generation, index)
            case actions.Serve(id):
                assert self.workers[id].state == "ready"
                self.workers[id].state = "serving"
                self.workers[id].has_served = True
                if self.workers[id].generation == self.rollout and self.all_at_once:
                    starting = self.having("starting").values()
                    assert not [
                        w
                        for w in starting
                        if w.generation == self.rollout and w.index < self.supervisor.wanted
                    ]
            case actions.RolloutBegan(generation):
                assert self.rollout is None, "two rollouts at once"
                self.rollout = generation
            case actions.RolloutEnded(generation):
                assert self.rollout == generation
                self.rollout = None
            case actions.Drain(id) | actions.Kill(id):
                self.workers[id].state = "draining"
                if self.workers[id].has_served and action.reason in (
                    "reload",
                    "restart",
                    "recycle",
                ):
                    draining = [w for w in self.having("draining").values() if w.has_served]
                    assert len(draining) <= 2 * self.supervisor.wanted, "too many drain at once"
                self.workers[id].killed |= isinstance(action, actions.Kill)
            case actions.Reindex(id, index):
                self.workers[id].index = index
            case actions.Answer(ticket, failure):
                assert ticket not in self.answers, "a request is answered twice"
                self.answers[ticket] = failure
            case actions.Finish():
                assert not (self.finished or self.workers or self.templates)
                self.finished = True
