"""Crashes, and what is left when any process is killed."""

import asyncio
import contextlib
import os
import re
import resource
import signal
import time

import pytest
from aiohttp import web

from aiocluster import WorkerExited, WorkerReady, serve
from support.client import connect, fetch, request
from support.processes import cpu_seconds, descendants, descriptor_count, gone, until
from support.program import RUN, SAMPLE

APP = f"{SAMPLE}:app"


async def hello(request):
    return web.Response(text="hello")


async def test_killed_worker_is_replaced_from_the_same_template():
    async with serve(APP, port=0, workers=2) as cluster:
        victim = cluster.workers[2]
        with cluster.events(WorkerExited, WorkerReady) as events:
            victim.kill()
            exited, ready = await anext(events), await anext(events)
        assert exited == WorkerExited(victim, None, signal.SIGKILL, "was killed by SIGKILL", False)
        assert (ready.worker.id, ready.worker.index, ready.worker.generation) == (
            3,
            victim.index,
            1,
        )


async def test_repeated_crashes_are_logged_and_slowed(launch):
    def no_core_files():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    program = await launch(*RUN, APP, "--port=0", "--workers=1", preexec_fn=no_core_files)
    port = await program.serving()
    began = time.monotonic()
    for _ in range(3):
        with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await fetch(port, "/segfault")
        os.kill(pid := (await fetch(port)).json()["pid"], signal.SIGKILL)
        await gone(pid)
    assert (await fetch(port)).json()["id"] == 7
    assert re.findall(r"killed by (\w+)", program.output) == ["SIGSEGV", "SIGKILL"] * 3
    assert re.findall(r"replaced in (\S+) s", program.output) == ["0.1", "0.2", "0.4", "0.8", "1"]
    assert time.monotonic() - began >= 2.5


async def test_replacement_that_fails_to_start_is_tried_again(launch, tmp_path):
    program = await launch(*RUN, APP, "--port=0", "--workers=1")
    port = await program.serving()
    (tmp_path / "fail").touch()
    os.kill(program.workers[0], signal.SIGKILL)
    await program.says("RuntimeError: told to fail", times=2)
    (tmp_path / "fail").unlink()
    assert (await fetch(port)).status == 200


async def test_all_workers_killed_under_load(launch):
    program = await launch(*RUN, APP, "--port=0", "--workers=3")
    port = await program.serving()
    before, answered = descriptor_count(program.pid), set()

    async def load():
        for _ in range(5000):
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionResetError):
                answered.add((await fetch(port)).json()["id"])

    loads = [asyncio.create_task(load()) for _ in range(8)]
    await until(lambda: answered)
    victims = program.workers
    for pid in victims:
        os.kill(pid, signal.SIGSTOP)
    queued = [asyncio.create_task(fetch(port)) for _ in range(50)]
    await asyncio.sleep(0)
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    assert all(answer.json()["id"] > 3 for answer in await asyncio.gather(*queued))
    for task in loads:
        task.cancel()
    assert all(task.cancelled() for task in (await asyncio.wait(loads))[0])
    await program.says("set-up", times=6)
    await until(lambda: descriptor_count(program.pid) == before)


@pytest.mark.parametrize("app", [APP, hello], ids=["imported", "forked"])
async def test_workers_outlive_their_template_and_are_still_replaced(app):
    async with serve(app, port=0, workers=2) as cluster:
        template = (await cluster.status())["template_pid"]
        os.kill(template, signal.SIGKILL)
        await gone(template)
        assert (await fetch(cluster.port)).status == 200
        assert list(cluster.workers) == [1, 2]
        with cluster.events(WorkerReady) as ready:
            cluster.workers[1].kill()
            assert [(await anext(ready)).worker.generation for _ in range(2)] == [2, 2]
        assert (await fetch(cluster.port)).status == 200


async def test_term_to_one_worker_replaces_it_gracefully():
    async with serve(APP, port=0, workers=1) as cluster, connect(cluster.port) as client:
        await client.ask()
        client.send(request("/wait"))
        with cluster.events(WorkerExited) as exits:
            os.kill(cluster.workers[1].pid, signal.SIGTERM)
            assert (await client.response()).body == b"waited"
            exited = await anext(exits)
        assert (exited.code, exited.expected, list(cluster.workers)) == (0, True, [2])


async def test_killed_primary_leaves_nothing_and_frees_its_port(launch):
    program = await launch(*RUN, APP, "--port=0", "--workers=3")
    port = await program.serving()
    async with connect(port) as blocked, connect(port) as busy:
        blocked.send(request("/block"))
        await program.says("blocking")
        busy.send(request("/wait"))
        await program.says("waiting")
        family = descendants(program.pid)
        program.signal(signal.SIGKILL)
        assert (await busy.response()).body == b"waited"
        await gone(*family)
    assert program.output.count("clean-up") == 2
    await (await launch(*RUN, APP, f"--port={port}", "--workers=1")).serving()


async def test_blocked_worker_goes_when_primary_and_template_are_both_killed(launch):
    program = await launch(*RUN, APP, "--port=0", "--workers=1")
    port = await program.serving()
    await fetch(port, "/child")
    async with connect(port) as blocked:
        blocked.send(request("/block"))
        await program.says("blocking")
        family = descendants(program.pid)
        os.kill(program.template, signal.SIGKILL)
        program.signal(signal.SIGKILL)
        await gone(*family)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
async def test_template_that_is_still_loading_goes_with_the_primary(launch, tmp_path, number):
    (tmp_path / "slow.py").write_text("import time\nprint('loading')\ntime.sleep(600)")
    program = await launch(*RUN, "slow:app", "--port=0")
    await program.says("loading")
    template = program.template
    program.signal(number)
    await gone(template)
    assert await program.exit_code() == (0 if number == signal.SIGINT else -number)


async def test_running_out_of_descriptors(launch):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    program = await launch(*RUN, APP, "--port=0", "--workers=1", preexec_fn=limit)
    port = await program.serving()
    [worker] = program.workers
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(port)) for _ in range(300)]
        for client in clients:
            client.send(request())
        await program.says("the limit is 128 descriptors")
        before = cpu_seconds(worker)
        await asyncio.sleep(1)
        assert cpu_seconds(worker) - before < 0.3
        for client in clients:  # Each that leaves makes room for one that waits.
            assert (await client.response()).status == 200
            await client.close()
    assert (await fetch(port)).json()["pid"] == worker
    assert program.output.count("the limit is") == 1
