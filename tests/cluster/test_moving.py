"""Connections outlive workers, and each has one owner at a time."""

import asyncio
import contextlib
import os
import resource
import signal

import pytest

from aiocluster import WorkerExited, WorkerReady, serve
from aiocluster._channel.courier import Courier
from aiocluster._os.descriptors import raise_descriptor_limit
from support.client import connect, open_many, request
from support.processes import descriptor_count, gone, until
from support.program import AS_ORDINARY_USER, RUN
from support.release import version_of, worker_of, write_release


@pytest.fixture(params=["handler", "asgi"])
def name(request):
    return request.param


async def test_ten_thousand_move_as_an_ordinary_user(launch, tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 11_000:
        pytest.skip(f"The hard descriptor limit is only {hard}.")
    raise_descriptor_limit()
    program = await launch(
        *(*RUN, write_release(tmp_path, 1), "--port=0", "--workers=2", "--control=off"),
        python=AS_ORDINARY_USER,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
    )
    port = await program.serving()
    before = descriptor_count(program.pid)
    async with contextlib.AsyncExitStack() as stack:
        clients = await open_many(stack, port, 10_000)
        write_release(tmp_path, 2)
        program.signal(signal.SIGHUP)
        await program.says("clean-up 1", times=2)
        answers = await asyncio.gather(*(client.ask() for client in clients))
        assert {version_of(answer) for answer in answers} == {"2"}
    await until(lambda: descriptor_count(program.pid) == before)


async def test_request_that_races_the_move_is_answered_once(tmp_path, name):
    """Each client has sent a different amount when the move begins, and the rest during it."""
    raw = request("/", "POST", b"body")
    async with serve(write_release(tmp_path, 1, name=name), port=0, workers=1) as cluster:
        async with contextlib.AsyncExitStack() as stack:
            clients = await open_many(stack, cluster.port, len(raw))
            with cluster.events(WorkerReady, WorkerExited) as events:
                restart = asyncio.create_task(cluster.restart())
                for cut, client in enumerate(clients):
                    client.send(raw[:cut])
                await anext(events)
                for cut, client in enumerate(clients):
                    client.send(raw[cut:])
                await asyncio.gather(restart, anext(events))
            for client in clients:
                assert (await client.response()).body == b"1 body"
                assert (await client.ask("/", "POST", b"next")).body == b"1 next"


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGCONT])
async def test_receiver_that_stalls_keeps_them_and_one_that_dies_does_not(
    tmp_path, monkeypatch, fate, name
):
    offer, paused = Courier.offer, []

    def pause_and_offer(courier, *arguments):
        if not paused:
            paused.extend(w for w in cluster.workers.values() if w._process.courier is courier)
            os.kill(paused[0].pid, signal.SIGSTOP)
        offer(courier, *arguments)

    monkeypatch.setattr(Courier, "offer", pause_and_offer)
    async with serve(write_release(tmp_path, 1, name=name), port=0, workers=1) as cluster:
        async with contextlib.AsyncExitStack() as stack:
            clients = await open_many(stack, cluster.port, 20)
            await cluster.restart()
            await until(lambda: paused)
            answers = asyncio.gather(*(client.ask("/", "POST", b"once") for client in clients))
            done, _ = await asyncio.wait([answers], timeout=0.3)
            assert not done  # The old worker does not take them back on a timeout.
            os.kill(paused[0].pid, fate)
            assert {answer.body for answer in await answers} == {b"1 once"}
            await until(
                lambda: len(cluster._primary.workers) == 1 and 1 not in cluster._primary.workers
            )
            assert 1 not in {worker_of(await client.ask()) for client in clients}


@pytest.mark.parametrize("short", ["receiver", "primary"])
async def test_shortage_of_descriptors_loses_none(launch, tmp_path, short, name):
    limit = "from resource import *; setrlimit(RLIMIT_NOFILE, (60, getrlimit(RLIMIT_NOFILE)[1]))"
    program = await launch(*RUN, write_release(tmp_path, 1, name=name), "--port=0", "--workers=1")
    async with contextlib.AsyncExitStack() as stack:
        clients = await open_many(stack, await program.serving(), 200)
        [old] = program.workers
        limits = resource.prlimit(program.pid, resource.RLIMIT_NOFILE)
        write_release(tmp_path, 2, top=limit if short == "receiver" else "")
        if short == "primary":
            resource.prlimit(program.pid, resource.RLIMIT_NOFILE, (60, limits[1]))
        program.signal(signal.SIGHUP)
        await program.says("Reloaded")

        async def versions():
            return {version_of(await client.ask()) for client in clients}

        if short == "receiver":

            async def some_have_moved():
                return await versions() == {"1", "2"}

            await until(some_have_moved)
            [new] = set(program.workers) - {old}
            resource.prlimit(new, resource.RLIMIT_NOFILE, limits)
        await gone(old)
        assert await versions() == {"2"}


@pytest.mark.parametrize("max_age", [0.1, 0.7])
async def test_moving_does_not_keep_an_idle_connection_for_ever(tmp_path, max_age, name):
    cluster = serve(
        write_release(tmp_path, 1, name=name),
        port=0,
        workers=1,
        max_age=max_age,
        keepalive_timeout=1.2,
    )
    async with cluster, connect(cluster.port) as client:
        await client.ask()
        assert await client.rest() == b""
