"""Blocked and dying workers explain themselves."""

import asyncio
import contextlib
import os
import signal

import pytest

from aiocluster import WorkerExited, WorkerReady, serve
from support.client import connect, fetch, request
from support.processes import descendants, until
from support.program import OPERATED, RUN
from support.terminal import Terminal

APP = f"{OPERATED}:handler"


@pytest.mark.parametrize(
    ("path", "function"),
    [
        ("/sleep?600", "guilty_of_sleeping"),
        ("/gil", "guilty_of_holding_the_gil"),
        ("/gil-in-a-thread", "guilty_of_holding_the_gil"),
    ],
)
async def test_hung_worker_is_explained_and_replaced(caplog, path, function):
    async with serve(APP, port=0, workers=1, hang_timeout=2) as cluster:
        with cluster.events(WorkerExited, WorkerReady) as events:
            async with connect(cluster.port) as client:
                client.send(request(path))
                assert (await anext(events)).reason == "hung"
            await anext(events)
        assert (await fetch(cluster.port)).status == 200
        assert 'aiocluster_restarts_total{reason="hung"} 1.0' in await cluster.metrics()
    [warning] = [text for text in caplog.messages if "for about a second" in text]
    [error] = [text for text in caplog.messages if "(hang_timeout)" in text]
    assert f"in {function}" in error and (function in warning or "thread" in path)


async def test_repeated_blocks_are_reported_once_and_kill_no_one(caplog):
    async with serve(APP, port=0, workers=1) as cluster:
        # Seconds left of a sleep in C, which a signal would cut short.
        assert [(await fetch(cluster.port, "/c-sleep")).body for _ in range(2)] == [b"0"] * 2
    assert caplog.text.count("in handler") == 1


async def test_long_turn_that_keeps_answering_is_no_hang():
    async with serve(APP, port=0, workers=1, hang_timeout=1) as cluster:
        answers = await asyncio.gather(*(fetch(cluster.port, "/together") for _ in range(25)))
        assert len({answer.body for answer in answers}) == 1


async def test_fatal_signal_leaves_a_traceback(caplog):
    async with serve(APP, port=0, workers=1) as cluster:
        with cluster.events(WorkerExited) as exits, contextlib.suppress(EOFError, OSError):
            await asyncio.gather(
                anext(exits), fetch(cluster.port, "/segfault"), return_exceptions=True
            )
    [text] = [text for text in caplog.messages if "SIGSEGV" in text]
    assert "in string_at" in text and "in handler" in text


async def test_stacks_of_a_waiting_worker_and_a_blocked_one(launch):
    program = await launch(*RUN, APP, "--port=0", "--workers=2", "--policy=round-robin")
    port = await program.serving()
    async with contextlib.AsyncExitStack() as stack:
        for path in ("/wait", "/wait", "/wait", "/gil"):
            client = await stack.enter_async_context(connect(port))
            await client.ask()
            client.send(request(path))
        await program.says("blocked for about a second")
        command = await launch("-m", "aiocluster", "stacks")
        assert await command.exit_code() == 0
        for text in ("Task GET '/wait'", "in waits_for_ever", "Thread MainThread", "in guilty_of"):
            assert text in command.output
        for pid in program.workers:
            os.kill(pid, signal.SIGKILL)


async def test_pause_of_every_process_is_no_hang(launch):
    program = await launch(*RUN, APP, "--port=0", "--workers=2", "--hang-timeout=2")
    port, workers = await program.serving(), program.workers
    family = [program.pid, *descendants(program.pid)]
    for pid in family:
        os.kill(pid, signal.SIGSTOP)
    await asyncio.sleep(3)
    for pid in family:
        os.kill(pid, signal.SIGCONT)
    await asyncio.sleep(0.5)
    assert int((await fetch(port)).body) in workers == program.workers
    assert "hang_timeout" not in program.output


async def test_jump_of_the_wall_clock_is_no_hang(launch, tmp_path):
    (tmp_path / "jumping.py").write_text(
        "import itertools, time\n"
        "jumps = itertools.count(2_000_000_000, 3600)\n"
        "time.time = lambda: float(next(jumps))\n"
        "time.time_ns = lambda: next(jumps) * 10**9\n"
        "import aiocluster\n"
        "async def handler(request): ...\n"
        "aiocluster.serve(handler, port=0, workers=1, hang_timeout=60)\n"
    )
    program = await launch("jumping.py")
    await program.serving()
    workers = program.workers
    await asyncio.sleep(1)
    assert program.workers == workers and "hang_timeout" not in program.output


@pytest.mark.parametrize("reload", [False, True])
async def test_breakpoint_gives_a_prompt_and_is_left_alone(tmp_path, reload):
    async with Terminal([OPERATED], tmp_path) as terminal:
        port = int((await terminal.says(r"Serving on http://127.0.0.1:(\d+)"))[1])
        if reload:
            os.kill(terminal.pid, signal.SIGHUP)
            await terminal.says("Reloaded")
            await until(lambda: len(descendants(terminal.pid)) == 2)
        answer = asyncio.create_task(fetch(port, "/breakpoint"))
        await terminal.says(r"\(Pdb\)")
        await asyncio.sleep(2)  # Past its hang_timeout.
        terminal.type("answer = 'changed'\ncontinue\n")
        assert (await answer).body == b"changed"
