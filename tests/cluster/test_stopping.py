"""Signals and exit codes."""

import hashlib
import os
import re
import signal
import socket

import pytest

from support.client import connect, fetch, request
from support.processes import descendants, gone, until
from support.program import RUN, SAMPLE

APP = f"{SAMPLE}:app"


def ctrl_c(program):
    os.killpg(program.pid, signal.SIGINT)


def term_to_cgroup(program):
    for pid in (*descendants(program.pid), program.pid):
        os.kill(pid, signal.SIGTERM)


def quit_signal(program):
    program.signal(signal.SIGQUIT)


@pytest.mark.parametrize("stop", [ctrl_c, term_to_cgroup, quit_signal])
async def test_stop_finishes_requests_and_cleans_up_once(launch, stop):
    program = await launch(*RUN, APP, "--port=0", "--workers=2")
    async with connect(await program.serving()) as client:
        workers = sorted(map(str, program.workers))
        client.send(request("/wait?seconds=0.8"))
        await program.says("waiting")
        stop(program)
        assert (await client.response()).body == b"waited"
    assert await program.exit_code() == 0
    for hook in ("set-up", "clean-up", "atexit"):
        assert sorted(re.findall(rf"{hook} (\d+)", program.output)) == workers
    assert "waiting up to 20 s for 1 request" in program.output
    assert "Traceback" not in program.output


async def test_second_ctrl_c_ends_everything(launch):
    program = await launch(*RUN, APP, "--port=0", "--workers=2", "--stop-timeout=600")
    async with connect(await program.serving()) as client:
        client.send(request("/block"))
        await program.says("blocking")
        family = descendants(program.pid)
        ctrl_c(program)
        await program.says("Ctrl-C again")
        ctrl_c(program)
        assert await program.exit_code() == 1
    await gone(*family)
    assert "Traceback" not in program.output


async def test_blocked_worker_is_killed_after_its_deadline(launch):
    program = await launch(*RUN, APP, "--port=0", "--stop-timeout=100ms", "--kill-timeout=0.2")
    async with connect(await program.serving()) as client:
        client.send(request("/block"))
        await program.says("blocking")
        program.signal(signal.SIGTERM)
        assert await program.exit_code() == 1
    assert "did not exit in time" in program.output


async def test_half_sent_upload_is_read_to_its_end(launch):
    program = await launch(*RUN, APP, "--port=0", "--workers=2")
    port = await program.serving()
    body = os.urandom(10_000_000)
    raw = request("/upload", "POST", body)

    async def refused():
        try:
            await fetch(port)
        except ConnectionRefusedError:
            return True
        except (EOFError, ConnectionResetError):  # It met the listener as that was closing.
            pass

    async with connect(port) as client:
        client.send(raw[:5_000_000])
        await program.says("uploading")
        program.signal(signal.SIGTERM)
        await until(refused)
        client.send(raw[5_000_000:])
        assert (await client.response()).body.decode() == hashlib.sha256(body).hexdigest()
    assert await program.exit_code() == 0


async def test_failed_start_up_prints_one_traceback(launch, tmp_path):
    (tmp_path / "fail").touch()
    program = await launch(*RUN, APP, "--port=0", "--workers=4")
    assert await program.exit_code() == 3
    assert program.output.count("Traceback") == program.output.count("RuntimeError: told") == 1


@pytest.mark.parametrize("preload", ["--preload", "--no-preload"])
@pytest.mark.parametrize(
    "source", ["import missing_library", "def broken(:", "1 / 0", "raise SystemExit('no key')"]
)
async def test_failed_import_prints_one_traceback(launch, tmp_path, source, preload):
    (tmp_path / "app.py").write_text(source)
    program = await launch(*RUN, "app:app", "--port=0", "--workers=2", preload)
    assert await program.exit_code() == 3
    assert program.output.count('app.py", line 1') == 1
    assert "_template" not in program.output


async def test_port_that_is_taken(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        program = await launch(*RUN, APP, "--port", port)
        assert await program.exit_code() == 4
    [line] = program.output.splitlines()
    assert f"127.0.0.1:{port}: Address already in use" in line


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["app"], 2, 'Write "package.module:name"'),
        (["app:make()"], 2, "without parentheses"),
        (["nowhere:app"], 3, "no module 'nowhere'"),
        (["nowhere.py:app"], 3, "no Python file"),
        (["app:handlr"], 3, "Did you mean 'handler'"),
        (["app:number"], 3, "not callable. Give an aiohttp Application"),
        (["app:plain"], 3, "not an `async def`"),
        (["app:wsgi"], 3, "it is a WSGI app"),
        (["app:make"], 3, "called as a factory"),
        (["unguarded:app"], 3, '__name__ == "__main__"'),
        (["app:handler", "--workers", "0"], 2, "--workers cannot be '0'"),
        (["app:handler", "--wokers=2"], 2, "Did you mean --workers"),
        (["app:handler", "--bind", "unix:a"], 2, "--bind takes the place of"),
        ([], 2, "required: app"),
    ],
)
async def test_mistake_gets_one_line(launch, tmp_path, arguments, code, words):
    (tmp_path / "unguarded.py").write_text("import aiocluster\naiocluster.serve('unguarded:app')")
    (tmp_path / "app.py").write_text(
        "number = 1\n"
        "async def handler(request): ...\n"
        "def plain(request): ...\n"
        "def wsgi(environ, start_response): ...\n"
        "def make(): ...\n"
    )
    program = await launch(*RUN, "--port=0", *arguments, env={"AIOCLUSTER_WORKERS": "1"})
    assert await program.exit_code() == code
    [line] = program.output.splitlines()
    assert words in line
