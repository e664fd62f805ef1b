"""The rules hold whatever happens, in whatever order. `World` checks those about single steps."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from aiocluster._core import events
from core.world import World

picks = st.integers(0, 20)


def pick(number, candidates):
    return sorted(candidates)[number % len(candidates) :][:1] if candidates else []


class Anything(RuleBasedStateMachine):
    world = None

    @initialize(
        workers=st.integers(1, 4), serving=st.integers(0, 4), surge=st.sampled_from([None, 1, 2])
    )
    def start(self, workers, serving, surge):
        self.surge = surge
        self.world = World(workers, surge=surge)
        self.world.ask(events.Load)
        if serving:
            self.world.settle()

    @rule(number=picks)
    def template_loads(self, number):
        templates = self.world.templates
        for generation in pick(number, [g for g in templates if templates[g].state == "starting"]):
            self.world.load(generation)

    @rule(number=picks)
    def template_exits(self, number):
        for generation in pick(number, self.world.templates):
            self.world.end_template(generation)

    @rule(number=picks)
    def worker_becomes_ready(self, number):
        for id in pick(number, self.world.having("starting")):
            self.world.ready(id)

    @rule(number=picks, running=st.booleans())
    def once_job_begins_or_ends(self, number, running):
        for id in pick(number, self.world.workers):
            self.world.tell(events.Clock(id, running))

    @rule()
    def all_become_ready(self):
        for id in self.world.having("starting"):
            self.world.ready(id)

    @rule(number=picks)
    def worker_exits(self, number):
        for id in pick(number, self.world.workers):
            self.world.end_worker(id)

    @rule(seconds=st.sampled_from([0.05, 1, 10, 61, 400]))
    def time_passes(self, seconds):
        self.world.wait(seconds)

    @rule()
    def reload(self):
        self.world.ask(events.Load, self.surge)

    @rule()
    def reload_until_it_forks(self):
        self.reload()
        self.template_loads(0)

    @rule()
    def restart(self):
        self.world.ask(events.Replace, frozenset(self.world.workers), "restart", self.surge)

    @rule(workers=st.integers(1, 5))
    def scale(self, workers):
        self.world.ask(events.Scale, workers)

    @rule(number=picks)
    def recycle(self, number):
        for id in pick(number, self.world.workers):
            self.world.tell(events.Recycle(id, "recycle"))

    @rule(number=picks)
    def remove(self, number):
        for id in pick(number, self.world.workers):
            self.world.ask(events.Remove, id)

    @rule(number=picks)
    def restart_one(self, number):
        self.world.ask(events.Replace, frozenset(pick(number, self.world.workers)), "restart")

    @rule(chance=picks)
    def stop(self, chance):
        if chance > 18:
            self.world.tell(events.Stop() if chance % 2 else events.Abort())

    def teardown(self):
        if (world := self.world) is None:
            return
        world.settle()
        supervisor = world.supervisor
        if supervisor.generation is not None and not supervisor.stopping:
            assert world.answers.keys() == world.asked
            found = sorted((w.index, w.generation, w.state) for w in world.workers.values())
            assert found == [
                (i, supervisor.generation, "serving") for i in range(supervisor.wanted)
            ]
            assert world.templates.keys() <= {supervisor.generation}
        world.tell(events.Stop())
        world.settle()
        assert world.finished
        assert world.answers.keys() == world.asked


TestAnything = Anything.TestCase
TestAnything.settings = settings(max_examples=1000, stateful_step_count=50)
