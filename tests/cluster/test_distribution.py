"""Which worker gets each connection, under each policy."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

import aiocluster
from aiocluster import SettingsError, WorkerReady, serve
from aiocluster._core import dealing, evening, sharing
from aiocluster._engines.wire import reset_on_close
from aiocluster._os.descriptors import raise_descriptor_limit
from support.client import connect, fetch, open_many, request
from support.processes import cpu_seconds, descriptor_count, until
from support.program import POLICIES, RUN, SAMPLE
from support.release import write_release
from support.traffic import Traffic

DEALT = ["round-robin", "sticky"]
LOOPBACKS = [f"127.0.0.{n}" for n in range(1, 21)]


async def handler(request):
    index = str(aiocluster.current_worker().index)
    if request.path != "/socket":
        return web.Response(text=index)
    await (websocket := web.WebSocketResponse()).prepare(request)
    await websocket.send_str(index)
    await websocket.receive()
    return websocket


async def asgi(scope, receive, send):
    assert scope["type"] == "websocket"
    await send({"type": "websocket.accept"})
    await send({"type": "websocket.send", "text": str(aiocluster.current_worker().index)})
    while (await receive())["type"] != "websocket.disconnect":
        pass


async def index_for(port, address):
    async with connect(port, local_addr=(address, 0)) as client:
        return int((await client.ask()).body)


async def homes(port):
    return [await index_for(port, address) for address in LOOPBACKS]


async def connections(cluster):
    return sorted(worker["connections"] for worker in (await cluster.status())["workers"])


@contextlib.contextmanager
def paused(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine, a worker could be slow enough to miss its turn."""
    monkeypatch.setattr(sharing, "PATIENCE", 30)
    monkeypatch.setattr(sharing, "MAX_WAIT", 30)


@pytest.mark.parametrize("app", [handler, asgi])
async def test_sixteen_websockets_land_four_on_each(app, patient):
    async with serve(app, port=0, workers=4) as cluster:
        async with aiohttp.ClientSession(cluster.url) as session:
            websockets = await asyncio.gather(*(session.ws_connect("/socket") for _ in range(16)))
            landed = Counter([await websocket.receive_str() for websocket in websockets])
    assert landed == dict.fromkeys("0123", 4)


@pytest.mark.parametrize("bind", ["127.0.0.1:0", "unix:{}/s"])
async def test_no_one_waits_for_a_worker_that_is_paused(tmp_path, bind):
    async with serve(handler, bind=bind.format(tmp_path), workers=2) as cluster:
        where = tmp_path / "s" if "unix" in bind else cluster.port
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(paused(cluster.workers[1].pid))
            clients = await open_many(stack, where, 40)
            assert {(await client.ask()).body for client in clients} == {b"1"}


@pytest.mark.parametrize("name", ["handler", "asgi"])
async def test_busy_connections_are_evened_after_a_scale_up_and_then_left(tmp_path, name):
    async with serve(write_release(tmp_path, 1, name=name), port=0, workers=2) as cluster:
        async with Traffic(cluster.port, busy=4, paced=19, pipelined=1) as traffic:
            await cluster.scale(4)

            async def even():
                return await connections(cluster) == [6] * 4

            await until(even)
            await asyncio.sleep(evening.SETTLE)
            moved = (await cluster.status())["moved"]
            await asyncio.sleep(evening.SETTLE + evening.BRIEFLY)
            assert (await cluster.status())["moved"] == moved >= 12
        assert (traffic.lost, traffic.closed) == ([], 0)


@pytest.mark.parametrize("policy", POLICIES)
async def test_thousands_arrive_while_every_worker_is_paused(launch, policy):
    raise_descriptor_limit()
    program = await launch(*RUN, f"{SAMPLE}:app", "--port=0", "--workers=2", f"--policy={policy}")
    port = await program.serving()
    before = descriptor_count(program.pid)
    with paused(*program.workers):
        async with contextlib.AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(connect(port)) for _ in range(3000)]
            for client in clients:
                client.send(request())
            held = dealing.MAX_HELD if policy in DEALT else 0
            await until(lambda: descriptor_count(program.pid) >= before + held)
            status = await launch("-m", "aiocluster", "status", "--json")
            assert await status.exit_code() == 0
            assert f'"queued": {held},' in status.output
            for pid in program.workers:
                os.kill(pid, signal.SIGCONT)
            assert {(await client.response()).status for client in clients} == {200}
    await until(lambda: descriptor_count(program.pid) <= before)


async def test_burst_of_hundreds_lands_evenly(patient):
    async with serve(handler, port=0, workers=4) as cluster, contextlib.AsyncExitStack() as stack:
        await open_many(stack, cluster.port, 400)
        assert await connections(cluster) == [100] * 4


async def test_primary_keeps_descriptors_for_a_new_worker(launch):
    program = await launch(
        *(*RUN, f"{SAMPLE}:app", "--port=0", "--workers=1", "--policy=round-robin"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    port = await program.serving()
    before = descriptor_count(program.pid)
    with paused(*program.workers):
        answers = [asyncio.create_task(fetch(port)) for _ in range(400)]
        await until(lambda: descriptor_count(program.pid) >= before + 64)
        os.kill(*program.workers, signal.SIGKILL)
    assert {(await answer).status for answer in answers} == {200}


async def test_round_robin_takes_turns():
    async with serve(handler, port=0, workers=3, policy="round-robin") as cluster:
        indexes = []
        for _ in range(9):
            indexes.append((await fetch(cluster.port)).body)
            await until(lambda: not cluster._primary.distribution.dealer.held)
    assert sorted(indexes[:3]) == [b"0", b"1", b"2"] and indexes == indexes[:3] * 3


async def test_sticky_clients_keep_their_index_and_only_a_dead_workers_move(tmp_path):
    async def slow_start():
        await until(lambda: not (tmp_path / "wait").exists())
        yield

    cluster = serve(handler, port=0, workers=4, policy="sticky", lifespan=slow_start)
    async with cluster, contextlib.AsyncExitStack() as stack:
        before = await homes(cluster.port)
        assert len(set(before)) == 4 and await homes(cluster.port) == before
        (tmp_path / "wait").touch()
        with cluster.events(aiocluster.WorkerExited, WorkerReady) as events:
            cluster.workers[2].kill()
            await anext(events)
            meanwhile = await homes(cluster.port)
            assert {old for old, new in zip(before, meanwhile, strict=True) if old != new} == {1}
            (tmp_path / "wait").unlink()
            await anext(events)
        kept = [
            await stack.enter_async_context(connect(cluster.port, local_addr=(address, 0)))
            for address in LOOPBACKS
        ]
        assert [int((await client.ask()).body) for client in kept] == before
        for change, workers in ((cluster.restart, 4), (lambda: cluster.scale(2), 2)):
            await change()
            await until(lambda workers=workers: len(cluster._primary.workers) == workers)
            now = await homes(cluster.port)
            assert [int((await client.ask()).body) for client in kept] == now
            assert all(old == new for old, new in zip(before, now, strict=True) if old < workers)
        await cluster.scale(4)

        async def are_home_again():
            return [int((await client.ask()).body) for client in kept] == before

        await until(are_home_again)


@pytest.mark.parametrize("policy", DEALT)
async def test_what_a_dying_worker_was_dealt_is_dealt_again_and_resets_cost_nothing(policy, capfd):
    async with serve(handler, port=0, workers=1, policy=policy) as cluster:
        dealer, [worker] = cluster._primary.distribution.dealer, cluster.workers.values()
        with paused(worker.pid):
            answers = [asyncio.create_task(fetch(cluster.port)) for _ in range(10)]
            await until(lambda: dealer.held == 10)
            for number in range(10):
                with socket.create_connection(("127.0.0.1", cluster.port)) as sock:
                    sock.sendall(request(headers=["Connection: close"] * (number % 2)))
                    await until(lambda number=number: dealer.held == 11 + number)
                    reset_on_close(sock)
            worker.kill()
        assert {(await answer).status for answer in answers} == {200}

        async def all_gone():
            return not dealer.held and await connections(cluster) == [0]

        await until(all_gone)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("policy", DEALT)
async def test_stop_serves_what_the_primary_holds(policy):
    async with serve(handler, port=0, workers=2, policy=policy) as cluster:
        with paused(*(worker.pid for worker in cluster.workers.values())):
            answers = [asyncio.create_task(fetch(cluster.port)) for _ in range(300)]
            await until(lambda: cluster._primary.distribution.dealer.held == 300)
            stop = asyncio.create_task(cluster.stop())
            await asyncio.sleep(0)
        assert {(await answer).status for answer in answers} == {200}
        await stop


@pytest.mark.parametrize("policy", POLICIES)
async def test_worker_out_of_descriptors_costs_nothing_else(launch, policy):
    program = await launch(*RUN, f"{SAMPLE}:app", "--port=0", "--workers=2", f"--policy={policy}")
    port = await program.serving()
    full, _ = program.workers
    async with contextlib.AsyncExitStack() as stack:
        limits = resource.prlimit(full, resource.RLIMIT_NOFILE)
        resource.prlimit(full, resource.RLIMIT_NOFILE, (descriptor_count(full) + 3, limits[1]))
        for address in LOOPBACKS * 5:
            client = await stack.enter_async_context(connect(port, local_addr=(address, 0)))
            assert (await client.ask()).status == 200
        before = sum(map(cpu_seconds, (program.pid, full)))
        await asyncio.sleep(0.5)
        assert sum(map(cpu_seconds, (program.pid, full))) - before < 0.1
        resource.prlimit(full, resource.RLIMIT_NOFILE, limits)
    assert program.output.count("Too many open files") <= 1


async def test_sticky_is_refused_on_a_unix_socket(tmp_path):
    with pytest.raises(SettingsError, match="clients of a Unix socket have none"):
        async with serve(handler, bind=f"unix:{tmp_path}/s", policy="Sticky "):
            pass
    assert not (tmp_path / "s").exists()
