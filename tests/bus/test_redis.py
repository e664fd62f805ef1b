"""Clusters that share one Redis, and what they do when it goes away."""

import asyncio
import os
import signal
from functools import partial

import pytest

import aiocluster
from aiocluster import LockLostError, StateUnavailableError, serve
from aiocluster._bus.hub.redis import backend, client, locks
from support.processes import until


@pytest.fixture
def join(redis, start):
    return lambda *app, name="shop", **more: start(
        *app, **{"workers": 1} | more, redis=redis.url, name=name
    )


async def recovered(cluster):
    async def works():
        try:
            return await cluster.state.incr("probe")
        except StateUnavailableError:
            return False

    await until(works)


async def test_two_clusters_act_as_one_and_another_name_is_apart(join):
    first, second, stranger = await join(), await join(workers=2), await join(name="blog")
    await first.state.set("a", 1)
    assert (await second.state.get("a"), await stranger.state.get("a")) == (1, None)
    async with first.state.lock("a"), stranger.state.lock("a"):
        with pytest.raises(TimeoutError):
            async with second.state.lock("a", timeout=0.05):
                pass
    await first.workers[1].request("run", "for n in range(100): await bus.broadcast('note', n)")

    async def heard(cluster):
        return list((await cluster.bus.gather("run", "return memory['heard']")).values())

    async def all_have_arrived():
        return await heard(second) == [[[None, n] for n in range(100)]] * 2

    await until(all_have_arrived)
    assert await heard(first) == [[[1, n] for n in range(100)]]
    assert await heard(stranger) == [[]]


async def test_layout_of_keys_is_the_documented_one(redis, join):
    """What an earlier release stored must stay readable, so these lines never change."""
    await redis.command("""SET shop:state:user '{"name":"ada"}'""")
    await redis.command("SET shop:state:hits 41")
    await redis.command("SET shop:state:foreign not-json")
    state = (await join(None)).state
    assert (await state.get("user"), await state.incr("hits")) == ({"name": "ada"}, 42)
    await state.set("list", [1, "a"], ttl=600)
    assert await redis.command("GET shop:state:list") == b'$7\r\n[1,"a"]\r\n'
    async with state.lock("report"):
        assert (
            await redis.command("EXISTS shop:lock:user:report shop:lease:user:report") == b":2\r\n"
        )
    with pytest.raises(TypeError, match="'foreign'"):
        await state.get("foreign")


async def test_restart_of_redis(redis, join):
    cluster, held = await join(), asyncio.Event()
    source = """
        try:
            async with state.lock("a"):
                await message.progress()
                await asyncio.sleep(600)
        except LockLostError:
            return "cancelled"
    """
    holder = asyncio.create_task(
        cluster.workers[1].request("run", source, on_progress=lambda _: held.set())
    )
    await held.wait()
    redis.kill()
    assert await holder == "cancelled"
    for call in (
        cluster.state.get("a"),
        cluster.bus.broadcast("note"),
        cluster.state.lock("b").__aenter__(),
    ):
        with pytest.raises(StateUnavailableError, match=r"redis\.sock is not available"):
            await call
    assert await cluster.workers[1].request("echo") == [1, 0, None]
    await redis.start()
    await recovered(cluster)
    async with cluster.state.lock("a", timeout=10):
        assert list(cluster.workers) == [1]


async def test_holder_is_cancelled_when_redis_hangs_and_before_another_can_hold(
    redis, join, monkeypatch
):
    monkeypatch.setattr(locks, "LEASE", 1.5)
    monkeypatch.setattr(client, "TIMEOUT", 30)
    state = (await join(None)).state
    async with state.lock("a"):
        await asyncio.sleep(1.7)  # It is renewed.
    with pytest.raises(LockLostError, match="'a'"):
        async with state.lock("a"):
            os.kill(redis.process.pid, signal.SIGSTOP)
            await asyncio.sleep(20)
    os.kill(redis.process.pid, signal.SIGCONT)
    async with state.lock("a", timeout=10):
        assert not asyncio.current_task().cancelling()


async def test_cluster_that_missed_a_broadcast_replaces_its_workers(redis, join, monkeypatch):
    cluster = await join(None)
    monkeypatch.setattr(backend, "RECONNECT_AFTER", 0)
    with cluster.events(aiocluster.WorkerDraining) as draining:
        await redis.command("MULTI\r\nCLIENT KILL TYPE pubsub\r\nINCR shop:broadcasts\r\nEXEC")
        assert (await anext(draining)).reason == "missed messages"


async def test_what_another_program_has_stored(redis, join):
    state = (await join()).state
    await redis.command(r'''SET shop:state:spaced "[1,\n\t2]"''')
    assert await state.get("spaced") == [1, 2]
    for text in (r'"\xff"', r'"{\n"'):
        await redis.command(f"SET shop:state:bad {text}")
        for call in (state.get, state.setdefault):
            with pytest.raises(TypeError, match="not JSON in 'bad'"):
                await call("bad", None)
    assert await state.incr("n") == 1


async def test_connection_that_redis_has_dropped_costs_no_call(redis, join):
    state = (await join()).state
    assert await state.incr("n") == 1
    assert await redis.command("CLIENT KILL TYPE normal") != b":0\r\n"
    assert await state.incr("n") == 2


async def test_full_redis_is_a_clear_error(redis, join):
    state = (await join(None)).state
    await redis.command("CONFIG SET maxmemory 1")
    with pytest.raises(aiocluster.StateFullError):
        await state.set("a", 1)


async def test_mistakes_in_the_settings(tmp_path):
    with pytest.raises(aiocluster.SettingsError, match="needs name"):
        serve(None, bind=[], redis="redis://127.0.0.1")
    with pytest.raises(aiocluster.SettingsError, match=r"user:\*\*\*@.*redis://"):
        serve(None, bind=[], redis="user:secret@127.0.0.1", name="a")
    with pytest.raises(aiocluster.StartError, match=r"none\.sock is not available"):
        await serve(None, bind=[], redis=f"unix://{tmp_path}/none.sock", name="a").ready()


async def test_paused_worker_costs_its_cluster_nothing_else(join):
    sender, cluster = await join(None), await join(workers=2)
    await cluster.workers[1].request("run", "bus.on('big')(lambda m: memory['heard'].append(0))")
    os.kill((paused := cluster.workers[2]).pid, signal.SIGSTOP)

    async def all_have_arrived():
        return await cluster.workers[1].request("run", "return len(memory['heard'])") == 80

    with cluster.events(aiocluster.WorkerDraining) as draining:
        async with cluster.state.lock("a"):
            for _ in range(80):
                await sender.bus.broadcast("big", "x" * 1_000_000)
            await until(all_have_arrived)
        assert (await anext(draining)).worker is paused
    paused.kill()


async def test_cancelled_broadcast_reaches_all_clusters_or_none(join):
    clusters = [await join(), await join()]
    broadcast = asyncio.create_task(clusters[0].bus.broadcast("note"))
    await asyncio.sleep(0)
    broadcast.cancel()
    for cluster in clusters:
        await until(partial(cluster.workers[1].request, "run", "return memory['heard']"))
