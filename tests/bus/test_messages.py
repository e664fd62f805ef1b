import asyncio
import functools

import pytest

import aiocluster
from aiocluster import PRIMARY, serve
from support.processes import until
from support.program import SAMPLE


@pytest.fixture
def heard():
    return asyncio.Queue()


@pytest.fixture
async def cluster(heard):
    cluster = serve(f"{SAMPLE}:app", port=0, workers=2)
    cluster.bus.on("heard")(heard.put_nowait)
    async with cluster:
        yield cluster


async def take(heard, number):
    async with asyncio.timeout(20):
        messages = [await heard.get() for _ in range(number)]
    return [(message.sender, message.data) for message in messages]


def relay(cluster, worker, type, items, to):
    return cluster.workers[worker].send("relay", {"type": type, "items": items, "to": to})


async def test_messages_go_both_ways_in_order(cluster, heard):
    for number in range(2000):
        await cluster.bus.send("echo", number, to=2)
    assert await take(heard, 2000) == [(2, [PRIMARY, number]) for number in range(2000)]


async def test_data_arrives_as_it_was_sent(cluster, heard):
    data = {"text": "a\n\u2028é😀", "list": (1, 2.5, None, True), "large": "x" * 3_000_000}
    await cluster.workers[1].send("echo", data)
    await cluster.workers[1].send("echo")
    assert await take(heard, 2) == [(1, [0, data | {"list": [1, 2.5, None, True]}]), (1, [0, None])]


async def test_broadcast_reaches_every_worker_and_not_the_primary(cluster, heard):
    cluster.bus.on("echo")(heard.put_nowait)
    await cluster.bus.broadcast("echo", "a")
    assert sorted(await take(heard, 2)) == [(1, [PRIMARY, "a"]), (2, [PRIMARY, "a"])]
    await relay(cluster, 1, "echo", ["b"], to=None)
    assert sorted(await take(heard, 2)) == [(1, [1, "b"]), (2, [1, "b"])]


async def test_worker_sends_to_worker_and_primary_to_itself(cluster, heard):
    await relay(cluster, 1, "echo", [1, 2], to=2)
    assert await take(heard, 2) == [(2, [1, 1]), (2, [1, 2])]
    await cluster.bus.send("heard", "me", to=PRIMARY)
    assert await take(heard, 1) == [(PRIMARY, "me")]


async def test_plain_and_async_handlers_start_in_order(cluster):
    order = []

    @cluster.bus.on("slow")
    async def slow(message):
        order.append(message.data)

    cluster.bus.on("quick")(lambda message: order.append(message.data))
    for number in range(100):
        await relay(cluster, 1, "quick" if number % 3 else "slow", [number], to=PRIMARY)
    await until(lambda: len(order) == 100)
    assert order == list(range(100))


async def test_message_with_nowhere_to_go_is_counted_and_logged(cluster, caplog):
    await relay(cluster, 1, "unknown", [1], to=PRIMARY)
    await until(lambda: cluster.bus.undelivered == 1)
    assert "'unknown' message: it has no handler" in caplog.text
    with pytest.raises(aiocluster.WorkerGoneError, match="no worker 99"):
        await cluster.bus.send("echo", to=99)
    with pytest.raises(aiocluster.RemoteError, match="no worker 99"):
        await cluster.workers[1].request("relay", {"type": "echo", "items": [1], "to": 99})


async def test_faults_stay_where_they_happen(cluster, heard):
    with pytest.raises(TypeError, match="not JSON"):
        await cluster.bus.broadcast("echo", float("nan"))
    with pytest.raises(TypeError, match="nested too deeply"):
        await cluster.bus.broadcast("echo", functools.reduce(lambda a, _: [a], range(300), []))
    with pytest.raises(ValueError, match="over the limit"):
        await cluster.bus.broadcast("echo", "x" * 20_000_000)
    with pytest.raises(TypeError, match="worker's id"):
        await cluster.bus.send("echo", to="1")
    with pytest.raises(ValueError, match="already have a handler"):
        cluster.bus.on("heard")(print)
    with pytest.raises(aiocluster.NotInClusterError, match=r"cluster\.bus.*testing\.local"):
        await aiocluster.bus.send("echo", to=1)
    await cluster.workers[1].send("raise")
    await cluster.workers[1].send("echo", "alive")
    assert await take(heard, 1) == [(1, [PRIMARY, "alive"])]


async def test_drain_waits_for_a_running_handler(cluster, heard):
    await cluster.workers[1].send("finish")
    assert await take(heard, 1) == [(1, "begun")]
    await cluster.stop()
    assert await take(heard, 1) == [(1, "finished")]


async def test_listeners_hear_beside_the_handler_and_overflow_alone(cluster, heard):
    with (
        cluster.bus.subscribe("heard") as first,
        cluster.bus.subscribe() as everything,
        cluster.bus.subscribe("heard", limit=2) as slow,
    ):
        await relay(cluster, 1, "heard", [1, 2, 3], to=PRIMARY)
        await relay(cluster, 1, "other", [4], to=PRIMARY)
        assert [(await anext(everything)).data for _ in range(4)] == [1, 2, 3, 4]
        assert [(await anext(first)).data for _ in range(3)] == [1, 2, 3]
        assert [(await anext(slow)).data for _ in range(2)] == [1, 2]
        with pytest.raises(aiocluster.SubscriptionOverflowError):
            await anext(slow)
    assert (heard.qsize(), cluster.bus.undelivered) == (3, 0)


async def test_workers_for_the_bus_alone(heard):
    async def lifespan():
        await aiocluster.bus.send("heard", "up", to=PRIMARY)
        yield
        await aiocluster.bus.send("heard", "down", to=PRIMARY)

    cluster = serve(None, bind=[], workers=1, lifespan=lifespan)
    cluster.bus.on("heard")(heard.put_nowait)
    async with cluster:
        assert cluster.addresses == []
    assert await take(heard, 2) == [(1, "up"), (1, "down")]
