"""The contract of the shared state, on both back ends."""

import asyncio
import time

import pytest

from aiocluster import ANY, StateFullError, WorkerGoneError
from aiocluster._bus.hub import memory
from support.processes import until


@pytest.fixture
async def state(start, backend):
    """The primary's end. The tests with workers are further down."""
    return (await start(None, workers=1, **backend)).state


async def test_values(state):
    assert (await state.get("a"), await state.get("a", 5)) == (None, 5)
    for value in (None, 0, -1.5, "", "é\n", [1, (2,)], {"z": 1, "a": {}}, 2**63, "x" * 2_000_000):
        await state.set("a\n:é", value)
        assert repr(await state.get("a\n:é", 5)) == repr(value).replace("(2,)", "[2]")
    assert (await state.delete("a\n:é"), await state.delete("a\n:é")) == (True, False)
    assert (await state.setdefault("b", [1]), await state.setdefault("b", [2])) == ([1], [1])


async def test_compare_and_set(state):
    assert not await state.compare_and_set("a", 0, 1)
    assert await state.compare_and_set("a", None, {"x": 1, "y": 2})
    assert await state.compare_and_set("a", {"y": 2, "x": 1}, 1)
    assert not await state.compare_and_set("a", True, 2)

    async def add():
        while not await state.compare_and_set("a", old := await state.get("a"), old + 1):
            pass

    await asyncio.gather(*(add() for _ in range(30)))
    assert await state.get("a") == 31


async def test_counters(state):
    assert [await state.incr("n"), await state.incr("n", 2**62), await state.incr("n", by=-2)] == [
        1,
        2**62 + 1,
        2**62 - 1,
    ]
    with pytest.raises(OverflowError, match="'n'"):
        await state.incr("n", 2**63 - 1)
    for value in ("5", 1.5, 2.0, True, None, [1]):
        await state.set("other", value)
        with pytest.raises(TypeError, match="'other'"):
            await state.incr("other")
        assert await state.get("other") == value


async def test_expiry(state):
    await state.set("kept", 1, ttl=0.2)
    await state.set("kept", 1)
    await state.incr("lasting", ttl=600)
    await state.incr("lasting", ttl=0.001)
    began = time.monotonic()
    await state.incr("counter", ttl=0.3)
    await state.setdefault("default", 1, ttl=0.3)
    await state.compare_and_set("swapped", None, 1, ttl=0.3)
    await state.set("set", 1, ttl=0.3)

    async def expired():
        await state.incr("counter", 0, ttl=600)  # It does not extend the first ttl.
        return not any([await state.get(key) for key in ("counter", "default", "swapped", "set")])

    await until(expired)
    assert time.monotonic() - began >= 0.29
    assert (await state.get("kept"), await state.get("lasting")) == (1, 2)


async def test_bad_arguments_are_named_and_harm_nothing(state):
    for error, words, call in (
        (ValueError, "ttl.*-1", lambda: state.set("a", 1, ttl=-1)),
        (ValueError, "ttl.*0", lambda: state.incr("a", ttl=0)),
        (ValueError, "ttl.*nan", lambda: state.set("a", 1, ttl=float("nan"))),
        (TypeError, "ttl.*'5'", lambda: state.set("a", 1, ttl="5")),
        (TypeError, "key.*7", lambda: state.get(7)),
        (TypeError, "1.5", lambda: state.incr("a", 1.5)),
        (TypeError, "'a' is not JSON", lambda: state.set("a", {1, 2})),
        (ValueError, "over the limit", lambda: state.set("a", "x" * 20_000_000)),
    ):
        with pytest.raises(error, match=words):
            await call()
    assert await state.get("a") is None


async def test_lock_is_fair_and_times_out(state):
    order = []

    async def take(number):
        async with state.lock("a"):
            order.append(number)
            await asyncio.sleep(0)
            order.append(number)

    async with state.lock("a", timeout=0), state.lock("b"):
        tasks = [asyncio.create_task(take(number)) for number in range(10)]
        with pytest.raises(TimeoutError, match="'a'"):
            async with state.lock("a", timeout=0.05):
                pass
        assert not order
    await asyncio.gather(*tasks)
    assert order == sorted([*range(10)] * 2)


@pytest.mark.parametrize("turns", range(6))
async def test_cancelled_waiter_leaks_no_lock(state, turns):
    """It is cancelled at each point around the moment when the lock becomes its."""

    async def wait():
        async with state.lock("a"):
            await asyncio.sleep(600)

    async with state.lock("a"):
        waiter = asyncio.create_task(wait())
        await asyncio.sleep(0)
    for _ in range(turns * turns):
        await asyncio.sleep(0)
    waiter.cancel()
    async with state.lock("a", timeout=5):
        assert (await asyncio.wait([waiter]))[0]


async def test_lock_is_freed_when_its_holder_dies_and_values_stay(start, backend):
    cluster, held = await start(workers=1, **backend), asyncio.Event()
    source = """
        async with state.lock('a'):
            await state.set('k', 1)
            await message.progress()
            await asyncio.sleep(600)
    """
    holder = asyncio.create_task(
        cluster.workers[1].request("run", source, on_progress=lambda _: held.set())
    )
    await held.wait()
    cluster.workers[1].kill()
    async with cluster.state.lock("a", timeout=5):
        assert await cluster.state.get("k") == 1
    with pytest.raises(WorkerGoneError):
        await holder


async def test_lock_excludes_tasks_and_threads_of_every_worker(start, backend):
    cluster = await start(**backend)
    source = """
        async def in_a_task():
            async with state.lock("n"):
                await state.set("n", await state.get("n", 0) + 1)
        def in_a_thread():
            with state.sync.lock("n"):
                state.sync.set("n", state.sync.get("n", 0) + 1)
        tasks = [in_a_task() for _ in range(25)]
        await asyncio.gather(*tasks, *(asyncio.to_thread(in_a_thread) for _ in tasks))
    """
    assert await cluster.bus.gather("run", source) == {1: None, 2: None}
    assert await cluster.state.get("n") == 100


async def test_ten_thousand_increments_across_a_reload(start, backend):
    cluster = await start(**backend)
    source = "return await asyncio.gather(*(state.incr('n') for _ in range(50)))"
    reload, batches = asyncio.create_task(cluster.reload()), []
    for number in range(200):
        batches.append(asyncio.create_task(cluster.bus.request("run", source, to=ANY)))
        await (reload if number == 190 else asyncio.wait([reload], timeout=0.002))
    values = [value for batch in await asyncio.gather(*batches) for value in batch]
    assert sorted(values) == list(range(1, 10_001))


async def test_full_state_refuses_writes_and_evicts_nothing(start):
    state = (await start(None, workers=1, state_limit="10k")).state
    await state.set("a", "x" * 6000)
    with pytest.raises(StateFullError, match=r"'b'.*state_limit"):
        await state.set("b", "x" * 6000)
    assert (len(await state.get("a")), await state.get("b")) == (6000, None)
    await state.set("a", "y" * 7000)
    await state.delete("a")
    await state.set("b", "x" * 6000)


async def test_expired_keys_free_their_memory_unasked(monkeypatch):
    backend, now = memory.MemoryBackend(10**9), time.monotonic()
    for number in range(10_000):
        backend.set(str(number), 5 + number % 3, "value")
        backend.set("churned", 5 + number, number)
    assert sum(map(len, backend._expiring.values())) == 10_001
    backend.delete("churned", None)
    monkeypatch.setattr(memory, "monotonic", lambda: now + 20)
    await until(lambda: not backend.size)
    assert not (backend._entries or backend._expiring)


async def test_bulky_values_from_a_worker(start, backend):
    cluster = await start(**backend)
    code = """
        first, second = ({"rows": [[n, None, "\\t\\n"] for n in range(m)]} for m in (900, 901))
        assert await state.setdefault("a", first) == await state.setdefault("a", second) == first
        assert not await state.compare_and_set("a", second, second)
        assert await state.compare_and_set("a", first, second, ttl=60)
        await state.set("b", await state.get("a"))
        with bus.subscribe("news") as news:
            await bus.broadcast("news", first)
            assert (await anext(news)).data == first
        for to in (2, ANY):
            assert (await bus.request("echo", first, to=to))[2] == first
        return second
    """
    assert await cluster.workers[1].request("run", code) == await cluster.state.get("b")


async def test_many_large_reads_at_once(start, backend):
    cluster = await start(workers=1, **backend)
    await cluster.state.set("large", "x" * 1_000_000)
    source = """
        async def size():
            return len(await state.get("large"))
        return sum(await asyncio.gather(*(size() for _ in range(300))))
    """
    assert await cluster.workers[1].request("run", source) == 300_000_000
