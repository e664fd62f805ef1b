"""The control socket, and the commands on it."""

import asyncio
import json
import os
import signal
import stat
import sys
from pathlib import Path

import pytest

from aiocluster import serve
from aiocluster._os import memory, registry
from support.client import connect, fetch
from support.processes import descriptor_count, gone, until
from support.program import AS_ORDINARY_USER, RUN
from support.release import BROKEN, version_of, write_release

APP = (*RUN, "app:handler", "--port=0", "--workers=1")


@pytest.fixture
def command(launch):
    async def run(*arguments, **options):
        program = await launch("-m", "aiocluster", *arguments, **options)
        return await program.exit_code(), program.output

    return run


@pytest.fixture
async def program(launch, tmp_path):
    write_release(tmp_path, 1)
    program = await launch(*APP)
    await program.serving()
    return program


async def talk(path, data):
    async with connect(path) as client:
        client.send(data)
        return json.loads((await client.rest()).splitlines()[-1])


async def test_each_command(program, command, tmp_path):
    await fetch(program.port)
    code, output = await command("status")
    which, _, titles, row = output.splitlines()
    assert (code, which) == (0, f"Cluster: pid {program.pid}, in {tmp_path}")
    assert titles.lower().split() == [
        "id",
        "pid",
        "generation",
        "state",
        "uptime",
        "connections",
        "requests",
        "memory",
    ]
    assert row.split()[:4] + row.split()[6:7] == ["1", str(*program.workers), "1", "serving", "1"]

    write_release(tmp_path, 2)
    code, output = await command("reload")
    assert (code, version_of(await fetch(program.port))) == (0, "2")
    assert "Worker 2 is serving" in output and "Generation 2 is serving" in output

    assert (await command("scale", 3))[0] == (await command("restart"))[0] == 0
    status = json.loads((await command("status", "--json"))[1].partition("\n")[2])
    assert [w["id"] for w in status["workers"] if w["state"] == "serving"] == [5, 6, 7]

    assert (await command("stop"))[0] == await program.exit_code() == 0
    assert await command("status") == (
        1,
        "aiocluster: No cluster is running from this directory.\n",
    )
    assert not os.listdir(registry.folder())


async def test_failed_reload_prints_the_apps_traceback(program, command, tmp_path):
    write_release(tmp_path, 2, **BROKEN["fails to start"])
    code, output = await command("reload")
    assert code == 3
    assert "KeyError: 'no database'" in output and "Generation 1 is still serving" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_reload_goes_on_when_its_command_is_interrupted(program, launch, tmp_path, number):
    write_release(tmp_path, 2, start="while not os.path.exists('go'): await asyncio.sleep(0.01)")
    reload = await launch("-m", "aiocluster", "reload")
    await reload.says("Worker 2 is starting")
    reload.signal(number)
    assert await reload.exit_code() != 0
    (tmp_path / "go").touch()
    await program.says("generation 2 is serving")
    assert "Traceback" not in reload.output + program.output


@pytest.mark.parametrize("workers", ["0", "-2", "1000000", "lots"])
async def test_senseless_scale_is_refused(command, workers):
    code, output = await command("scale", workers)
    assert code == 2
    assert output.count("\n") == 1 and "from 1 to 1024" in output


async def test_command_never_touches_another_service(program, launch, command, tmp_path):
    write_release(other := tmp_path / "other", "other")
    neighbour = await launch(*APP, "--name=shop", cwd=other)
    await neighbour.serving()
    program.signal(signal.SIGKILL)  # Its files stay behind.
    await gone(program.pid)
    code, output = await command("stop")
    assert code == 1
    assert "No cluster is running from this directory" in output and f"in {other}" in output
    assert (await command("stop", "--name=shp"))[0] == 1
    assert len(os.listdir(registry.folder())) == 2
    assert (await command("stop", "--name=shop"))[0] == await neighbour.exit_code() == 0


async def test_two_clusters_in_one_directory_must_be_told_apart(program, launch, command, tmp_path):
    second = await launch(*APP, "--control=second.sock")
    await second.serving()
    code, output = await command("stop")
    assert code == 1 and "More than one cluster" in output
    assert await (await launch(*APP, "--control=second.sock")).exit_code() == 4
    assert (await command("stop", "--control=second.sock"))[0] == await second.exit_code() == 0
    assert "No cluster is running at" in (await command("status", "--control=second.sock"))[1]
    assert (await fetch(program.port)).status == 200


async def test_without_a_writable_directory_it_still_reloads_by_signal(launch, tmp_path):
    write_release(tmp_path, 1)
    program = await launch(*APP, env={"TMPDIR": "/proc"})
    await program.serving()
    program.signal(signal.SIGHUP)
    await program.says("generation 2 is serving")
    assert program.output.count("WARNING") == 1


async def test_bad_input_gets_an_error_and_harms_nothing(tmp_path, caplog):
    path = tmp_path / "control"
    async with serve(None, bind=[], workers=1, control=path) as cluster, connect(path):  # Silent.
        for data in (
            b"\n",
            b"\xff\x00 garbage\n",
            b"[1]\n",
            b"[" * 50_000 + b"\n",
            b'{"command": "explode"}\n',
            b'{"command": ["stop"]}\n',
            b'{"command": "scale"}\n',
            b'{"command": "scale", "workers": 0}\n',
            b'{"command": "scale", "workers": {}}\n',
            b'{"command": "stop", "padding": "' + b"x" * 5_000_000 + b'"}\n',
        ):
            assert (await talk(path, data))["code"] == 2, data[:40]
        assert (await talk(path, b'{"command": "status"}\n'))["result"]["pid"] == os.getpid()
        assert list(cluster.workers) == [1]
    assert "Traceback" not in caplog.text
    assert not path.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can act as a second user.")
@pytest.mark.parametrize("mode", [None, 0o666])
async def test_only_its_owner_is_obeyed(program, command, mode):
    [entry] = registry.running()
    assert stat.S_IMODE(os.stat(entry.control).st_mode) == 0o600
    assert stat.S_IMODE(registry.folder().stat().st_mode) == 0o700
    if mode:
        os.chmod(entry.control, mode)
    code, output = await command("stop", "--control", entry.control, python=AS_ORDINARY_USER)
    assert code == 1
    assert ("Only the user that runs" if mode else "Permission denied") in output
    assert (await fetch(program.port)).status == 200


@pytest.mark.timeout(240)
async def test_status_is_polled_through_two_hundred_reloads(launch, tmp_path):
    """With no HTTP engine to import, each reload is quick."""
    (tmp_path / "pool.py").write_text(
        "import aiocluster\naiocluster.serve(None, bind=[], workers=2)"
    )
    program = await launch(
        "pool.py", env={"AIOCLUSTER_CONTROL": "control", "PYTHONDONTWRITEBYTECODE": ""}
    )
    await program.says("Serving on")
    path = tmp_path / "control"

    async def poll():
        for _ in range(200_000):
            assert (await talk(path, b'{"command": "status"}\n'))["result"]["workers"]

    async def reload(times):
        polling = asyncio.create_task(poll())
        for _ in range(times):
            assert "is serving" in (await talk(path, b'{"command": "reload"}\n'))["result"]
        assert polling.cancel()
        await asyncio.wait([polling])
        await until(lambda: len(program.workers) == 2)
        return len(os.listdir(f"/proc/{program.pid}/task")), memory.own_memory(program.pid)

    descriptors = descriptor_count(program.pid)
    threads, size = await reload(20)
    threads_after, size_after = await reload(180)
    await until(lambda: descriptor_count(program.pid) == descriptors)
    assert threads_after == threads
    assert size_after - size < 2 * 2**20


async def test_example_of_a_deploy(launch, tmp_path):
    script = Path(__file__).parents[2] / "examples/deploy.sh"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    source, root = tmp_path / "source", tmp_path / "srv"
    write_release(root / "releases/first", 1)
    (root / "current").symlink_to("releases/first")
    program = await launch(*APP, "--chdir", root / "current")
    port = await program.serving()
    for version, fault, code in ((2, {}, 0), (3, BROKEN["fails to import"], 1)):
        write_release(source, version, **fault)
        deploy = await launch(script, source, root, python=["sh"], env={"PATH": path})
        assert await deploy.exit_code() == code
        assert version_of(await fetch(port)) == "2"
        assert "VERSION = '2'" in (root / "current/app.py").read_text()
