"""Each example is run, as is the bus from a shell."""

import asyncio
import json
import os
import re
import signal
from pathlib import Path

import aiohttp
import pytest

from support.client import fetch
from support.processes import children, until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(launch):
    async def example(name, workers=2):
        environment = {"AIOCLUSTER_PORT": "0", "AIOCLUSTER_WORKERS": str(workers)}
        program = await launch(EXAMPLES / f"{name}.py", env=environment)
        await program.serving()
        return program

    return example


async def on_each_worker(program, action):
    """The others are paused, so each in turn must accept."""
    results = []
    for pid in (workers := program.workers):
        for other in set(workers) - {pid}:
            os.kill(other, signal.SIGSTOP)
        results.append(await action())
        for other in workers:
            os.kill(other, signal.SIGCONT)
    return results


async def test_sessions(example):
    program = await example("sessions")
    form = ["Content-Type: application/x-www-form-urlencoded"]
    login = await fetch(program.port, "/login", "POST", b"name=ada", form)
    cookie = [f"Cookie: {login.headers['Set-Cookie'].partition(';')[0]}"]
    answers = await on_each_worker(program, lambda: fetch(program.port, headers=cookie))
    assert [answer.body for answer in answers] == [b"Hello ada\n"] * 2
    await fetch(program.port, "/logout", "POST", headers=cookie)
    assert (await fetch(program.port, headers=cookie)).status == 401


async def test_rate_limit(example):
    program = await example("rate_limit")
    batches = await on_each_worker(
        program, lambda: asyncio.gather(*(fetch(program.port) for _ in range(8)))
    )
    assert sorted(answer.status for batch in batches for answer in batch) == [200] * 10 + [429] * 6


async def test_chat_reaches_twenty_clients_on_four_workers_once_and_in_order(example):
    program = await example("chat", workers=4)
    assert b"new WebSocket" in (await fetch(program.port)).body
    async with aiohttp.ClientSession(f"http://127.0.0.1:{program.port}") as session:
        groups = await on_each_worker(
            program, lambda: asyncio.gather(*(session.ws_connect("/room") for _ in range(5)))
        )
        for number in [*range(100), "end"]:
            await groups[0][0].send_str(str(number))
        for client in (client for group in groups for client in group):
            texts = [(await client.receive_json(timeout=20))["text"] for _ in range(101)]
            assert texts == [*map(str, range(100)), "end"]


async def test_jobs(launch):
    program = await launch(EXAMPLES / "jobs.py")
    assert await program.exit_code() == 0
    assert re.findall(r"demo: (\d+)%", program.output) == ["25", "50", "75"]
    workers = re.findall(r"worker (\d) made", program.output)
    assert (len(workers), set(workers)) == (4, {"1", "2"})


async def test_statistics_over_http_and_from_a_shell(example, launch):
    async def command(*arguments):
        shell = await launch("-m", "aiocluster", *arguments)
        return await shell.exit_code(), shell.output

    program = await example("statistics_page")
    await on_each_worker(program, lambda: fetch(program.port))
    each = {"1": {"hello": 1}, "2": {"hello": 1}}
    assert (await fetch(program.port, "/stats")).json() == {
        "total": {"hello": 2},
        "workers": each,
        "silent": [],
    }
    code, output = await command("gather", "stats")
    assert (code, json.loads(output.partition("\n")[2])) == (0, each)
    for arguments, expected, words in (
        (["gather", "nothing"], 1, "no handler for 'nothing' in worker 2"),
        (["send", "a", "{broken"], 2, "not JSON"),
        (["send", "a", "NaN"], 2, "not JSON"),
        (["send", "a", "--to=9"], 1, "no worker 9"),
        (["send", "stats", '{"a": 1}'], 0, "Sent to the workers"),
        (["send", "unknown", "--to=any"], 0, "Sent to any worker"),
    ):
        code, output = await command(*arguments)
        assert code == expected and words in output, output
    await program.says("Dropped a 'unknown' message")


async def test_heavy_endpoint_leaves_the_others_responsive(example):
    program = await example("heavy", workers=1)
    assert (await fetch(program.port, "/primes/100")).json() == 25
    [helper] = children(*program.workers)
    os.kill(helper, signal.SIGSTOP)  # As if it took for ever.
    heavy = asyncio.create_task(fetch(program.port, "/primes/1000"))
    await until(lambda: Path(f"/proc/{helper}/stat").read_text().rpartition(") ")[2][0] == "T")
    assert (await fetch(program.port)).body == b"Hello\n"
    assert not heavy.done()
    os.kill(helper, signal.SIGCONT)
    assert (await heavy).json() == 168
