"""Particular decisions, with exact times."""

import pytest

from aiocluster._core import events
from core.world import FAILURE, World


def started(workers=1, **settings):
    world = World(workers, **settings)
    world.ask(events.Load)
    world.settle()
    return world


def delay_until_fork(world):
    began = world.now
    if not world.having("starting"):
        world.wait(world.supervisor.wake_at - world.now + 1e-9)
    return world.now - began


def test_no_worker_serves_until_all_are_ready():
    world = World(2)
    ticket = world.ask(events.Load)
    world.load(1)
    world.ready(1)
    assert not world.having("serving") and not world.answers
    world.ready(2)
    assert len(world.having("serving")) == 2 and world.answers == {ticket: None}


def test_first_start_is_not_retried():
    world = World(2)
    ticket = world.ask(events.Load)
    world.load(1)
    world.end_worker(1)
    world.settle()
    assert world.answers == {ticket: FAILURE}
    assert not world.workers and not world.templates


def test_crashes_after_ready_wait_at_most_a_second_and_are_forgiven():
    world, delays = started(), []
    for lifetime in [0] * 8 + [60, 0]:
        world.wait(lifetime)
        world.end_worker(*world.workers)
        delays.append(delay_until_fork(world))
        world.ready(*world.workers)
    assert delays == pytest.approx([0, 0.1, 0.2, 0.4, 0.8, 1, 1, 1, 0, 0.1])


def test_failures_before_ready_back_off_to_thirty_seconds():
    world, delays = started(), []
    for _ in range(2000):
        world.end_worker(*world.workers)
        delays.append(delay_until_fork(world))
    assert delays[:4] == pytest.approx([0, 0.1, 0.2, 0.4])
    assert max(delays) == pytest.approx(delays[-1]) == 30


def test_one_slots_back_off_does_not_delay_another():
    world = started(2)
    world.end_worker(1)
    world.end_worker(3)
    world.end_worker(2)
    assert [worker.index for worker in world.having("starting").values()] == [1]


def test_stop_shortens_a_drain_and_ends_in_a_kill():
    world = started()
    world.ask(events.Replace, frozenset({1}), "restart")
    world.ready(2)
    world.wait(100)
    world.tell(events.Stop())
    world.wait(24.9)
    assert not any(worker.killed for worker in world.workers.values())
    world.wait(0.2)
    assert [worker.killed for worker in world.workers.values()] == [True, True]


def test_dead_template_is_replaced_only_when_a_worker_is_needed():
    world = started(2)
    world.end_template(1)
    assert not world.templates and len(world.having("serving")) == 2
    world.end_worker(1)
    world.end_template(2)
    assert not world.templates and list(world.having("serving")) == [2]
    world.settle()
    assert [worker.generation for worker in world.workers.values()] == [3, 3]


def test_failure_halfway_is_answered_once_the_old_generation_is_whole():
    world = started(2)
    ticket = world.ask(events.Load, 1)
    world.load(2)
    world.ready(3)
    assert sorted(worker.generation for worker in world.having("serving").values()) == [1, 2]
    world.end_worker(4)
    assert ticket not in world.answers
    world.ready(5)
    assert world.answers[ticket] == FAILURE
    assert [worker.generation for worker in world.having("serving").values()] == [1, 1]


def test_crash_during_a_reload_is_replaced_on_the_old_code():
    world = started(2)
    world.ask(events.Load)
    world.end_worker(1)
    assert [(w.index, w.generation) for w in world.having("starting").values()] == [(0, 1)]


def test_recycle_insists_where_a_restart_gives_up():
    world = started(2)
    world.tell(events.Recycle(1, "recycle"))
    ticket = world.ask(events.Replace, frozenset({2}), "restart")
    world.end_worker(3)
    assert world.answers[ticket] == FAILURE
    world.settle()
    assert 1 not in world.workers and 2 in world.workers


def test_rollback_that_fails_too_says_so():
    world = started(2)
    ticket = world.ask(events.Load, 1)
    world.load(2)
    world.ready(3)
    world.end_worker(4)
    world.end_worker(5)
    assert "still run the new code" in world.answers[ticket].summary


def test_requests_are_refused_while_no_code_has_ever_started():
    world = World(1)
    world.ask(events.Load)
    world.end_template(1)
    assert "No code is serving" in world.answers[world.ask(events.Scale, 2)].summary
