"""Under Kubernetes, as PID 1, and under systemd."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from aiocluster import SettingsError
from aiocluster._settings import read_settings
from support.client import fetch
from support.processes import children, descendants, until
from support.program import OPERATED, RUN
from support.release import BROKEN, version_of, write_release

APP = (*RUN, f"{OPERATED}:handler", "--port=0", "--workers=1")

needs_namespaces = pytest.mark.skipif(
    subprocess.call(
        ["unshare", "--pid", "--fork", "--mount-proc", "true"], stderr=subprocess.DEVNULL
    ),
    reason="This user cannot make namespaces.",
)


async def admin_of(program):
    return int((await program.says(r"metrics are on 127.0.0.1:(\d+)"))[1])


async def probes(admin):
    return [(await fetch(admin, path)).status for path in ("/livez", "/readyz")]


async def test_readiness_follows_the_start_and_stop_delay(launch, tmp_path):
    app = write_release(
        tmp_path, 1, start="while not os.path.exists('go'): await asyncio.sleep(0.01)"
    )
    program = await launch(*RUN, app, "--port=0", "--workers=1", "--admin=0", "--stop-delay=3s")
    admin = await admin_of(program)
    assert await probes(admin) == [200, 503]
    (tmp_path / "go").touch()
    port, workers = await program.serving(), program.workers
    assert await probes(admin) == [200, 200]
    began = time.monotonic()
    for pid in (program.pid, *descendants(program.pid)):  # As systemd does by default.
        os.kill(pid, signal.SIGTERM)
    await program.says("no longer ready")
    assert await probes(admin) == [200, 503]
    while time.monotonic() < began + 2:
        assert (await fetch(port)).status == 200
        await asyncio.sleep(0.05)
    assert program.workers == workers
    assert await program.exit_code() == 0
    assert time.monotonic() >= began + 3


def test_stop_delay_is_on_under_kubernetes_and_within_stop_timeout(monkeypatch):
    assert read_settings({}).stop_delay_here == 0
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    given = ({}, {"stop_delay": 0}, {"stop_timeout": 4})
    assert [read_settings(settings).stop_delay_here for settings in given] == [5, 0, 2]
    with pytest.raises(SettingsError, match="stop_timeout includes stop_delay"):
        read_settings({"stop_delay": 20})


async def test_stop_timeout_includes_the_delay(launch):
    program = await launch(*APP, "--stop-delay=0.5", "--stop-timeout=2")
    waiting = asyncio.create_task(fetch(await program.serving(), "/wait"))
    await fetch(program.port)
    program.signal(signal.SIGTERM)
    await program.says("waiting up to 1.5 s for 1 request")
    with pytest.raises(ConnectionResetError):
        await waiting


@needs_namespaces
async def test_as_pid_1_orphans_are_reaped_and_signals_work(launch):
    unshare = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", sys.executable)
    program = await launch(*APP, "--control=off", python=unshare)
    port = await program.serving()
    [primary] = children(program.pid)
    listing = Path(f"/proc/{primary}/task/{primary}/children")  # With zombies.
    [template], worker = listing.read_text().split(), (await fetch(port)).body
    for _ in range(3):
        await fetch(port, "/orphan")
    orphans = set(listing.read_text().split()) - {template}
    assert len(orphans) == 3
    for orphan in orphans:
        os.kill(int(orphan), signal.SIGKILL)
    await until(lambda: listing.read_text().split() == [template])
    assert (await fetch(port)).body == worker
    os.kill(primary, signal.SIGTERM)
    assert await program.exit_code() == 0
    assert "was killed" not in program.output and "exited" not in program.output


@needs_namespaces
async def test_read_only_and_with_no_account(launch, tmp_path):
    read_only = 'for each in $(findmnt -rno TARGET); do mount -o remount,bind,ro "$each"; done'
    stranger = (
        "setpriv --reuid=54321 --regid=54321 --clear-groups "
        "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
    )
    script = f'{read_only} 2>/dev/null; exec env -u HOME -u TMPDIR {stranger} "$@"'
    program = await launch(
        *(*RUN, write_release(tmp_path, 1), "--port=0", "--workers=1", "--admin=0"),
        python=("unshare", "--mount", "sh", "-c", script, "sh", sys.executable),
        env={"PYTHONDONTWRITEBYTECODE": ""},
    )
    port = await program.serving()
    write_release(tmp_path, 2)
    program.signal(signal.SIGHUP)
    await program.says("clean-up 1")
    assert version_of(await fetch(port)) == "2"
    assert (await fetch(await admin_of(program), "/metrics")).status == 200
    assert program.output.count("Read-only file system") == 1
    assert program.output.replace("WARNING [primary] Worker", "").count("WARNING") == 1


async def test_sockets_from_systemd_are_served_and_their_files_left(launch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(str(path := tmp_path / "s"))
        unix.listen()
        fds = [tcp.fileno(), unix.fileno()]
        pass_on = f"exec 200<&{fds[0]} 201<&{fds[1]} 3<&200 4<&201"
        script = f'{pass_on}; LISTEN_PID=$$ LISTEN_FDS=2 exec "$@"'
        program = await launch(
            *APP, python=("bash", "-c", script, "-", sys.executable), pass_fds=fds
        )
        assert await program.serving() == tcp.getsockname()[1]
        assert (await fetch(program.port)).body == (await fetch(path)).body
        program.signal(signal.SIGTERM)
        assert await program.exit_code() == 0
        assert path.exists()


async def test_systemd_is_told_of_each_step(launch, tmp_path):
    loop, watchdogs = asyncio.get_running_loop(), []

    async def next_news():
        while (text := await loop.sock_recv(manager, 4096)) == b"WATCHDOG=1":
            watchdogs.append(text)
        return dict(line.split("=", 1) for line in text.decode().splitlines())

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        manager.setblocking(False)
        name = "@" + manager.getsockname()[1:].decode()
        program = await launch(
            *(*RUN, write_release(tmp_path, 1), "--port=0", "--workers=1"),
            env={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "300000"},
        )
        assert (await next_news())["READY"] == "1" and program.workers
        for fault, status in ((BROKEN["fails to import"], "2 failed"), ({}, "3 has taken over")):
            write_release(tmp_path, 2, **fault)
            asked = time.monotonic_ns() // 1000
            program.signal(signal.SIGHUP)
            assert int((await next_news())["MONOTONIC_USEC"]) >= asked
            while "RELOADING" in (news := await next_news()):
                pass
            assert news["READY"] == "1" and status in news["STATUS"]
        program.signal(signal.SIGTERM)
        assert await next_news() == {"STOPPING": "1"}
    assert len(watchdogs) > 1
