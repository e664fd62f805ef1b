"""Each policy's decisions, simulated for more workers than a test could start."""

import random
from collections import Counter
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocluster._core import dealing, evening, sharing
from aiocluster._core.dealing import Dealing, sticky_index
from aiocluster._core.evening import Evener
from aiocluster._core.sharing import Sharer, share

sizes = pytest.mark.parametrize("size", [4, 64, 256])
ADDRESSES = [f"10.{n % 7}.{n // 256}.{n % 256}" for n in range(20_000)]


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.integers(1, 200))
def test_shares_cover_the_queue_and_raise_no_one_above_the_level(loads, queued):
    shares = [share(mine, loads[:n] + loads[n + 1 :], queued) for n, mine in enumerate(loads)]
    assert queued <= sum(shares) < queued + len(loads)
    [level] = {load + taken for load, taken in zip(loads, shares, strict=True) if taken}
    assert all(load + taken >= level for load, taken in zip(loads, shares, strict=True))


def accept_all(loads, queued, *, blocked=(), state=lambda pid, now: None):
    """Workers come to the listener in any order, each millisecond. Returns how long it took."""
    chance, beats, now = random.Random(1), dict.fromkeys(loads, 0), 0.0
    sharers = {pid: Sharer(lambda pid: state(pid, now)) for pid in loads if pid not in blocked}
    while queued:
        now += sharing.HOLD
        for pid in chance.sample(list(sharers), len(sharers)):
            beats[pid] += 1
            peers = [(other, loads[other], beats[other]) for other in loads if other != pid]
            taken = queued and min(
                sharers[pid].allowance(loads[pid], peers, queued, now), 16, queued
            )
            loads[pid] += taken
            queued -= taken
    return now


@sizes
def test_bursts_of_any_size_end_even_and_at_once(size):
    loads = dict.fromkeys(range(size), 0)
    for burst in (1, size - 1, 3 * size + 1, 40 * size):
        assert accept_all(loads, burst) <= 3 * sharing.HOLD
        assert max(loads.values()) - min(loads.values()) <= 1


@sizes
@pytest.mark.parametrize(
    ("state", "wait"),
    [
        (lambda pid, now: None, sharing.PATIENCE),
        (lambda pid, now: now, sharing.PATIENCE),
        (lambda pid, now: 0.0, sharing.MAX_WAIT),
    ],
    ids=["asleep", "computing", "waiting for a core"],
)
def test_peers_that_do_not_come_are_waited_for_together(size, state, wait):
    blocked = range(size - 2)
    loads = {pid: 0 if pid in blocked else 10 for pid in range(size)}
    assert wait <= accept_all(loads, 4, blocked=blocked, state=state) <= wait + 4 * sharing.HOLD
    assert {loads[pid] for pid in range(size - 2, size)} == {12}


def test_peer_that_missed_its_turn_counts_again_once_its_loop_moves():
    sharer = Sharer(lambda pid: None)
    assert [sharer.allowance(5, [(2, 0, 77)], 1, now) for now in (0, 0.1, 0.11, 3)] == [0, 0, 1, 1]
    assert sharer.allowance(5, [(2, 0, 78)], 1, 4) == 0
    assert sharer.allowance(5, [(2, 0, 78)], 1, 4.002) == 1  # With less patience this time.


@pytest.mark.parametrize(("growth", "helps"), [(0, True), (1, False)])
def test_peer_is_helped_with_short_connections_but_left_those_that_last(growth, helps):
    sharer = Sharer(lambda pid: None)
    turns = [sharer.allowance(200, [(2, n * growth, n)], 3, n * sharing.HOLD) for n in range(50)]
    assert list(map(bool, turns)) == [False] * 4 + [helps] * 46


@pytest.mark.parametrize(("growth", "holds_back"), [(0, False), (1, True)])
def test_worker_whose_connections_end_at_once_stops_holding_back(growth, holds_back):
    sharer = Sharer(lambda pid: None)
    for n in range(60):
        assert sharer.allowance(n * growth, [(2, 100, n)], 1, 1 + n / 1000)
    assert (sharer.allowance(200, [(2, 100, 60)], 1, 1.06) == 0) == holds_back


def look(evener, loads, seconds, start=0):
    times = (start + n * 0.2 for n in range(round(seconds / 0.2)))
    return [plan for now in times if (plan := evener.plan(loads, now))]


@sizes
def test_scaling_up_is_evened_by_one_plan_with_the_fewest_moves(size):
    loads = {id: 33 if id < size // 2 else 0 for id in range(size)}
    [plan] = look(evener := Evener(), loads, 1)
    loads = {id: load + plan.get(id, 0) for id, load in loads.items()}
    assert (sum(plan.values()), set(loads.values())) == (0, {16, 17})
    assert sum(change for change in plan.values() if change > 0) == 16 * size // 2
    assert look(evener, loads, 60, start=1) == []


def test_small_or_brief_differences_move_nothing():
    assert look(Evener(), {1: 1000, 2: 1040}, 60) == []
    evener = Evener()
    for second in range(10):
        assert look(evener, {1: 32, 2: 0}, 0.6, second) == []
        assert look(evener, {1: 32, 2: 32}, 0.4, second + 0.6) == []


def test_gaps_by_chance_move_nothing_and_a_small_one_that_lasts_does():
    chance, evener = random.Random(1), Evener()
    look(evener, dict.fromkeys(range(4), 50), start := evening.UNSETTLED_FOR)
    for period in range(20):
        loads = {id: sum(chance.random() < 0.5 for _ in range(100)) for id in range(4)}
        assert look(evener, loads, 2, start + period * 2) == []
    assert look(evener, {0: 54, 1: 50, 2: 50, 3: 46}, 21, start + 40) == [{0: -4, 3: 4}]


@sizes
def test_sticky_is_even_and_moves_only_those_who_must(size):
    def homes(workers, usable):
        return [sticky_index(address, workers, usable.__contains__) for address in ADDRESSES]

    before = homes(size, range(size))
    counts, mean = Counter(before), len(ADDRESSES) / size
    assert len(counts) == size and max(counts.values()) < mean + 5 * mean**0.5
    without_one = homes(size, set(range(size)) - {1})
    assert {old for old, new in zip(before, without_one, strict=True) if old != new} == {1}
    with_one_more = homes(size + 1, range(size + 1))
    assert {new for old, new in zip(before, with_one_more, strict=True) if old != new} == {size}


@sizes
def test_round_robin_takes_turns_and_skips_a_worker_that_has_not_answered(size):
    deck, dealt = Dealing(None), []
    deck.seat({id: id for id in range(size)})
    for connection in range(3 * size):
        deck.add(connection)
        [(id, batch)] = deck.deal(connection)
        dealt.append(id)
        if id != 0:
            deck.answered(id, batch, connection, taken=True)
    assert dealt == [0, *list(range(1, size)) * 4][: 3 * size]


@sizes
@pytest.mark.parametrize("sticky", [False, True])
def test_each_connection_is_taken_once_through_refusals_and_deaths(size, sticky):
    chance, deck = random.Random(size), Dealing(ADDRESSES.__getitem__ if sticky else None)
    deck.seat(seats := {id: id for id in range(size)})
    ids = count(size)
    arriving, taken, unanswered, now = list(range(len(ADDRESSES))), [], {}, 0.0
    while arriving or deck.held:
        now += 0.01
        for _ in range(min(deck.room, len(arriving), chance.randrange(600))):
            deck.add(arriving.pop())
        for id, batch in deck.deal(now):
            assert id in seats and id not in unanswered and 0 < len(batch) <= dealing.MAX_BATCH
            unanswered[id] = batch
        assert deck.held <= dealing.MAX_HELD
        for id in [id for id in unanswered if chance.random() < 0.5]:
            batch, fate = unanswered.pop(id), chance.random()
            if fate < 0.02:
                seats[next(ids)] = seats.pop(id)
                deck.seat(seats)
            deck.answered(id, batch, now, taken=fate > 0.1)
            taken += batch if fate > 0.1 else []
    assert sorted(taken) == list(range(len(ADDRESSES)))


def test_round_robin_keeps_a_turn_for_a_moment():
    deck = Dealing(None)
    deck.seat({0: 0, 1: 1})
    for connection in range(4):
        deck.add(connection)
        for id, batch in deck.deal(0):
            if id == 1:
                deck.answered(id, batch, 0, taken=True)
    assert (deck.held, deck.wake_at) == (2, dealing.PATIENCE)
    assert deck.deal(deck.wake_at) == [(1, [2])]


def test_blocked_workers_clients_cannot_keep_the_rest_out():
    deck = Dealing(lambda connection: "10.0.0.1")
    deck.seat({0: 0, 1: 1})
    while deck.room:
        deck.add(object())
    [(blocked, _)] = deck.deal(0)
    assert deck.wake_at == dealing.STICKY_PATIENCE
    [(other, _)] = deck.deal(deck.wake_at)
    assert other != blocked


def test_worker_with_little_room_gets_smaller_batches_and_then_a_rest():
    deck, sizes = Dealing(None), []
    deck.seat({7: 0})
    for connection in range(100):
        deck.add(connection)
    while batches := deck.deal(0):
        sizes.append(len(batches[0][1]))
        deck.answered(*batches[0], 0, taken=False)
    assert (sizes, deck.wake_at) == ([64, 16, 4, 1], dealing.REST)
    assert deck.deal(dealing.REST) == [(7, [0])]
