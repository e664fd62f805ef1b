"""What is logged, how, and what happens when it cannot be."""

import asyncio
import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest

from support.client import connect, fetch
from support.processes import until
from support.program import OPERATED, RUN
from support.release import write_release

APP = (*RUN, f"{OPERATED}:handler", "--port=0", "--workers=1")
LINE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [A-Z]+ \[(primary|worker \d+)\] ")
FORGERY = "%0A2030-01-01%2000:00:00%20INFO%20[primary]%20forged%1B[2J%E2%80%A8"


@pytest.mark.parametrize("name", ["handler", "asgi"])
async def test_access_log(launch, tmp_path, name):
    app = write_release(tmp_path, 1, name=name)
    program = await launch(
        *RUN, app, "--port=0", "--workers=1", "--access-log", "--trusted-proxies=127.0.0.1"
    )
    async with connect(await program.serving()) as client:
        await client.ask("/a?b=%0A", "POST", b"x", ["X-Forwarded-For: 10.1.2.3"])
        await client.ask('/"quoted"')
        client.send(b"GET /\x1b[2J\x9b\nforged HTTP/1.1\r\nHost: a\r\n\r\n")
        await client.rest()
    await program.says("forged")
    lines = [line for line in program.output.splitlines() if "[worker 1]" in line]
    assert [re.sub(r".*\[worker 1\] | [\d.]+ms$", "", line) for line in lines] == [
        '10.1.2.3 "POST /a?b=%0A HTTP/1.1" 200',
        r'127.0.0.1 "GET /\x22quoted\x22 HTTP/1.1" 200',
        r'127.0.0.1 "GET /\x1b[2J\x9b\nforged HTTP/1.1" 400',
    ]


async def test_every_line_names_its_process_even_with_a_clients_text_in_it(launch):
    program = await launch(*APP)
    await fetch(await program.serving(), f"/raise?text={FORGERY}")
    await program.says("forged")
    assert all(map(LINE.match, program.output.splitlines()))
    assert "[worker 1] | 2030-01-01 00:00:00 INFO [primary] forged\\x1b[2J" in program.output


async def test_json(launch):
    program = await launch(*APP, "--access-log", env={"AIOCLUSTER_LOG_FORMAT": " JSON"})
    port = int((await program.says(r"Serving on http://127.0.0.1:(\d+)"))[1])
    await fetch(port, "/log?x")
    await fetch(port, f"/raise?text={FORGERY}")
    await program.says('"status": 500')
    serving, theirs, access, error, _ = map(json.loads, program.output.splitlines())
    assert (serving["worker"], serving["level"]) == ("primary", "info")
    assert (theirs["worker"], theirs["logger"], theirs["order"]) == ("worker 1", "shop", 7)
    assert theirs["rate"] == "nan"
    assert (access["request"], access["status"]) == ("GET /log?x HTTP/1.1", 200)
    assert "ValueError: \n2030" in error["traceback"]


async def test_apps_own_set_up_is_respected(launch, tmp_path):
    config = {
        "version": 1,  # And so disable_existing_loggers, which few people mean for ours.
        "formatters": {"mine": {"format": "MINE %(worker)s: %(message)s"}},
        "handlers": {"mine": {"class": "logging.StreamHandler", "formatter": "mine"}},
        "root": {"handlers": ["mine"]},
    }
    top = f"import logging.config; logging.config.dictConfig({config})"
    app = write_release(tmp_path, 1, top=top, handle="raise KeyError")
    program = await launch(*RUN, app, "--port=0", "--workers=1")
    await fetch(await program.serving())
    await program.says("MINE worker 1: Error handling")
    assert program.output.count("Error handling") == 1


async def test_lines_of_several_workers_do_not_mix_in_a_slow_pipe(launch):
    reader, writer = os.pipe()
    program = await launch(*APP, "--workers=4", stdout=writer, stderr=writer)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:

        def read_slowly(ending, times):
            text = b""
            while text.count(ending) < times:
                text += pipe.read(500)
            return text.decode()

        start = await asyncio.to_thread(read_slowly, b"with 4 workers.\n", 1)
        port = int(re.search(r"127.0.0.1:(\d+)", start)[1])
        logged = asyncio.create_task(asyncio.to_thread(read_slowly, b"x\n", 100))
        await asyncio.gather(*(fetch(port, "/log?x") for _ in range(100)))
        ours = [line for line in (await logged).splitlines() if "xx" in line]
        assert [LINE.sub("", line, count=1) for line in ours] == ["x" * 3900] * 100
        logged = asyncio.create_task(asyncio.to_thread(read_slowly, b"z\n", 20))
        await asyncio.gather(
            *(fetch(port, f"/raise?text={'%01' * 2500}%C3%A9z") for _ in range(20))
        )
        lines = (await logged).splitlines()
        assert all(LINE.match(line) and len(LINE.findall(line)) == 1 for line in lines)
        for worker in {LINE.match(line)[1] for line in lines}:
            own = [LINE.sub("", line)[2:] for line in lines if f"[{worker}]" in line]
            for record in "".join(own).split("ValueError: ")[1:]:
                assert record.startswith("\\x01" * 2500 + "éz")
    assert program.workers


@pytest.mark.parametrize("redirection", [">&- 2>&-", ">/dev/full 2>&1", "2>&1 | true"])
async def test_it_serves_and_reloads_with_nowhere_to_log(launch, tmp_path, redirection):
    path = tmp_path / "s"
    command = f"{sys.executable} {' '.join(RUN)} {OPERATED}:handler --bind=unix:s --access-log"
    program = await launch("-c", f"{command} {redirection}", python=["sh"])

    def is_listening():
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(path)) == 0

    await until(is_listening)
    for command in ("reload", "stop"):
        async with connect(path) as client:
            assert (await client.ask("/log?x")).status == (await client.ask()).status == 200
        assert await (await launch("-m", "aiocluster", command)).exit_code() == 0
    assert await program.exit_code() == 0


async def test_titles(launch):
    program = await launch(*APP, "--name=shop")
    await program.serving()
    pids = (program.pid, program.template, *program.workers)
    primary, *others = (Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0 ") for pid in pids)
    assert primary.startswith("aiocluster primary") and primary.endswith("[shop]")
    assert others == [
        "aiocluster template, generation 1 [shop]",
        "aiocluster worker 1, index 0, generation 1 [shop]",
    ]
