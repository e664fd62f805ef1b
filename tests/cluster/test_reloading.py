"""A reload is a transaction that no client notices."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import sysconfig

import aiohttp
import pytest

import aiocluster
from aiocluster import Notice, ReloadError, ReloadFailed, ReloadFinished, ReloadStarted, serve
from aiocluster._os import memory
from support.client import connect, fetch, request
from support.processes import until
from support.program import POLICIES, RUN
from support.release import BROKEN, version_of, write_release
from support.traffic import Traffic

MIXED = {"busy": 4, "paced": 8, "idle": 10, "short": 2, "uploads": 2, "pipelined": 1}


def generations(cluster):
    return sorted((worker.index, worker.generation) for worker in cluster.workers.values())


@pytest.mark.parametrize(
    ("name", "policy"), [("asgi", "balanced"), *(("handler", policy) for policy in POLICIES)]
)
async def test_thirty_reloads_lose_and_close_nothing(tmp_path, name, policy):
    app = write_release(tmp_path, 1, name=name)
    async with serve(app, port=0, workers=2, policy=policy) as cluster:
        async with Traffic(cluster.port, **MIXED) as traffic, connect(cluster.port) as watcher:
            for version in range(2, 32):
                write_release(tmp_path, version)
                report = await cluster.reload()
                assert (report.generation, report.workers) == (version, 2)
                assert version_of(await watcher.ask()) == str(version)
            await until(lambda: len(cluster._primary.workers) == 2)  # Every old one has exited.
        assert (traffic.lost, traffic.closed, traffic.idle_usable) == ([], 0, 10)
        assert len(traffic.last_sent) == 31


@pytest.mark.parametrize("surge", ["all", 1])
@pytest.mark.parametrize("fault", BROKEN)
async def test_broken_code_changes_nothing(tmp_path, fault, surge):
    cluster = serve(
        write_release(tmp_path, "old"), port=0, workers=2, surge=surge, kill_timeout=0.5
    )
    async with cluster, Traffic(cluster.port, **MIXED) as traffic:
        if "hangs" in fault:  # Only now, since a good start needs its time.
            object.__setattr__(cluster._settings, "ready_timeout", 1.5)
        write_release(tmp_path, "new", **BROKEN[fault])
        with cluster.events(ReloadStarted, ReloadFailed) as events:
            with pytest.raises(ReloadError, match="Generation 1 is still serving") as caught:
                await cluster.reload()
            assert await anext(events) == ReloadStarted(2)
            assert str((await anext(events)).error) == str(caught.value)
        assert ("app.py" in caught.value.traceback) == fault.startswith("fails")
        assert generations(cluster) == [(0, 1), (1, 1)]
    assert (traffic.lost, traffic.closed) == ([], 0)
    assert "new" not in traffic.last_sent or (surge, fault) == (1, "dies halfway")


async def test_old_code_still_scales_and_respawns_while_the_disk_is_broken(tmp_path):
    async with serve(write_release(tmp_path, "old"), port=0, workers=1) as cluster:
        write_release(tmp_path, "new", **BROKEN["fails to import"])
        with pytest.raises(ReloadError, match="SyntaxError"):
            await cluster.reload()
        await cluster.scale(2)
        with cluster.events(aiocluster.WorkerReady) as ready:
            cluster.workers[1].kill()
            await anext(ready)
        await cluster.restart()
        assert generations(cluster) == [(0, 1), (1, 1)]
        assert version_of(await fetch(cluster.port)) == "old"
        write_release(tmp_path, "fixed")
        await cluster.reload()
        assert version_of(await fetch(cluster.port)) == "fixed"


async def test_slow_start_is_waited_for_and_takes_no_traffic_meanwhile(tmp_path):
    async with serve(write_release(tmp_path, "old"), port=0, workers=2) as cluster:
        write_release(tmp_path, "new", start="await asyncio.sleep(10 * me.index)")
        async with Traffic(cluster.port, paced=4, idle=2) as traffic:
            reload = asyncio.create_task(cluster.reload())
            await asyncio.wait([reload], timeout=5)
            assert list(traffic.last_sent) == ["old"]
            assert (await reload).duration >= 10
        assert (traffic.lost, traffic.closed, list(traffic.last_sent)) == ([], 0, ["old", "new"])


@pytest.mark.parametrize("reason", ["setting", "memory"])
async def test_surge_of_one(tmp_path, monkeypatch, reason):
    if reason == "memory":
        monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    surge = 1 if reason == "setting" else None
    async with serve(write_release(tmp_path, 1), port=0, workers=3, surge=surge) as cluster:
        steps = (aiocluster.WorkerStarted, aiocluster.WorkerReady, aiocluster.WorkerDraining)
        with cluster.events(*steps) as events:
            await cluster.reload()
        assert [type(event) async for event in events] == [*steps] * 3


async def test_reloads_during_one_merge_and_outlive_their_callers(tmp_path):
    async with serve(write_release(tmp_path, 1), port=0, workers=1) as cluster:
        with cluster.events(ReloadStarted, ReloadFinished) as events:
            first = asyncio.create_task(cluster.reload())
            await anext(events)
            first.cancel()
            reports = await asyncio.gather(*(cluster.reload() for _ in range(5)))
        assert {report.generation for report in reports} == {3}
        assert [e async for e in events] == [ReloadFinished(2), ReloadStarted(3), ReloadFinished(3)]


async def test_stop_during_a_reload(tmp_path):
    async with serve(write_release(tmp_path, 1), port=0, workers=1) as cluster:
        write_release(tmp_path, 2, start="await asyncio.sleep(600)")
        with cluster.events(aiocluster.WorkerStarted) as started:
            reload = asyncio.create_task(cluster.reload())
            await anext(started)
    with pytest.raises(ReloadError, match="was stopped"):
        await reload


async def test_reload_waits_while_too_many_drain(tmp_path):
    app = write_release(tmp_path, 1, handle="request.path == '/hold' and await asyncio.sleep(600)")
    async with serve(app, port=0, workers=1, stop_timeout=0) as cluster:
        async with connect(cluster.port) as first, connect(cluster.port) as second:
            held = []
            for client in (first, second):
                held += cluster.workers.values()
                await client.ask()
                client.send(request("/hold"))
                await cluster.reload()
            with cluster.events(Notice) as notices:
                reload = asyncio.create_task(cluster.reload())
                assert "2 draining workers" in (await anext(notices)).text
            assert not reload.done()
            held[0].kill()
            assert (await reload).generation == 4


async def test_object_in_a_context_manager_can_restart_but_not_reload():
    async def handler(request):
        return aiohttp.web.Response(text=str(aiocluster.current_worker().id))

    async with serve(handler, port=0, workers=1) as cluster, connect(cluster.port) as client:
        with pytest.raises(ReloadError, match="import string"):
            await cluster.reload()
        assert (await client.ask()).body == b"1"
        await cluster.restart()
        assert (await client.ask()).body == b"2"


async def test_script_reloads_on_sighup_and_reports_changed_settings(launch, tmp_path):
    write_release(tmp_path, 1, bottom="aiocluster.serve(handler, port=0, workers=1)")
    program = await launch("app.py")
    async with connect(await program.serving()) as client:
        assert version_of(await client.ask()) == "1"
        write_release(tmp_path, 2, bottom="aiocluster.serve(handler, port=0, workers=3)")
        program.signal(signal.SIGHUP)
        await program.says("clean-up 1")
        assert version_of(await client.ask()) == "2"
    assert "A change of workers needs a full restart" in program.output


async def test_edit_of_the_same_size_in_the_same_second(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    app, source = write_release(tmp_path, "a"), tmp_path / "app.py"
    second = int(source.stat().st_mtime) * 10**9
    async with serve(app, port=0, workers=1) as cluster:
        [cached] = tmp_path.glob("__pycache__/app.*.pyc")
        os.utime(cached, ns=(second, second + 1000))
        write_release(tmp_path, "b")
        os.utime(source, ns=(second, second + 2000))
        await cluster.reload()
        assert version_of(await fetch(cluster.port)) == "b"


async def test_copy_that_keeps_its_size_and_time(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    app = write_release(tmp_path, "a")
    os.utime(tmp_path / "app.py", (1000, 1000))
    async with serve(app, port=0, workers=1) as cluster:
        await asyncio.sleep(0.02)  # File times move in steps of up to 10 ms.
        write_release(tmp_path, "b")
        os.utime(tmp_path / "app.py", (1000, 1000))
        await cluster.reload()
        assert version_of(await fetch(cluster.port)) == "b"


def switch(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


def make_venv(release, library_version):
    """It has one library of its own, and borrows the rest from ours."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", release / "venv"], check=True)
    [packages] = release.glob("venv/lib/python*/site-packages")
    ours = sysconfig.get_path("purelib")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
    (packages / "library.py").write_text(f"VERSION = {library_version!r}")


@pytest.mark.parametrize("style", ["cd", "chdir", "script"])
async def test_switched_link_with_its_own_virtual_environment(launch, tmp_path, style):
    current = tmp_path / "current"
    serving = "__name__ == '__main__' and aiocluster.serve(handler, port=0, workers=1)"
    for number in (1, 2):
        top = "import library; VERSION += library.VERSION"
        write_release(tmp_path / f"release{number}", number, top=top, bottom=serving)
        make_venv(tmp_path / f"release{number}", f"lib{number}")
    switch(current, "release1")
    run = (*RUN, "app:handler", "--port=0", "--workers=1")
    if style == "cd":
        how = {"cwd": current, "env": {"PWD": str(current)}, "python": ["venv/bin/python"]}
        program = await launch(*run, **how)
    else:
        arguments = (*run, "--chdir", current) if style == "chdir" else [current / "app.py"]
        program = await launch(*arguments, python=[current / "venv/bin/python"])
    port = await program.serving()
    assert version_of(await fetch(port)) == "1lib1"
    switch(current, "release2")
    shutil.rmtree(tmp_path / "release1")
    command = await launch(
        "-m", "aiocluster", "reload", cwd=tmp_path if style == "script" else current
    )
    assert await command.exit_code() == 0
    assert version_of(await fetch(port)) == "2lib2"


async def test_release_with_another_aiocluster_asks_for_a_full_restart(tmp_path):
    async with serve(write_release(tmp_path, 1), port=0, workers=1) as cluster:
        cluster._origin._order["protocol"] += 1
        with pytest.raises(ReloadError, match="needs a full restart"):
            await cluster.reload()


LONG_LIVED = """
    if request.path == "/socket":
        await (websocket := web.WebSocketResponse()).prepare(request)
        async for message in websocket:
            pass
        return websocket
    if request.path != "/":
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await me.draining.wait()
        await response.write(b"draining")
        for _ in range(30 if request.method == "POST" else 10**6):
            await asyncio.sleep(0.05)
            await response.write(b".")
        return response
"""


async def test_streams_and_websockets_across_a_reload(launch, tmp_path):
    """The answer to the POST outlasts both the linger and the stop timeout several times over."""
    app = write_release(tmp_path, 1, handle=LONG_LIVED)
    program = await launch(
        *RUN, app, "--port=0", "--workers=1", "--linger-timeout=0.3", "--stop-timeout=0.3"
    )
    port = await program.serving()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        websockets = [await session.ws_connect("/socket") for _ in range(5)]
        endless, long = await session.get("/events"), await session.post("/answer")
        program.signal(signal.SIGHUP)
        messages = await asyncio.gather(*(websocket.receive() for websocket in websockets))
        assert [message.data for message in messages] == [1012] * 5
        assert (await endless.read()).startswith(b"draining")
        assert await long.read() == b"draining" + b"." * 30
        await program.says("clean-up 1")
