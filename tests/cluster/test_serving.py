"""serve() as a context manager: what it takes, and the Cluster that it gives."""

import asyncio
import atexit
import contextlib
import functools
import gc
import os
import signal
import sqlite3
import subprocess
import sys

import pytest
from aiohttp import web

import aiocluster
from aiocluster import WorkerDraining, WorkerExited, WorkerReady, WorkerStarted, serve
from support.client import connect, fetch
from support.processes import gone, is_running, until
from support.program import APPS, SAMPLE


async def hello(request):
    return web.Response(text="hello")


def application():
    app = web.Application()
    app.router.add_get("/", hello)
    return app


async def async_factory():
    return hello


class CallableHandler:
    async def __call__(self, request):
        return await hello(request)


class View(web.View):
    async def get(self):
        return await hello(self.request)


@pytest.mark.parametrize(
    "app",
    [
        hello,
        application(),
        application,
        async_factory,
        CallableHandler(),
        View,
        functools.partial(hello),
    ],
    ids=["handler", "application", "factory", "async factory", "callable", "view", "partial"],
)
async def test_each_kind_of_app_is_served(app):
    async with serve(app, port=0, workers=1) as cluster:
        assert (await fetch(cluster.port)).body == b"hello"


async def test_interface_overrides_the_signature():
    async with serve(
        lambda request: hello(request), port=0, workers=1, interface="aiohttp"
    ) as cluster:
        assert (await fetch(cluster.port)).body == b"hello"


@pytest.mark.parametrize("module", ["sample", SAMPLE])
async def test_import_string_is_never_imported_by_the_primary(monkeypatch, module):
    monkeypatch.syspath_prepend(APPS)
    async with serve(f"{module}:factory", kwargs={"greeting": "hi"}, port=0, workers=1) as cluster:
        assert (await fetch(cluster.port)).body == b"hi 1"
    assert "sample" not in sys.modules


async def test_file_in_a_package_can_use_relative_imports(tmp_path):
    (package := tmp_path / "shop").mkdir()
    (package / "__init__.py").write_text("from aiohttp import web\nNAME = 'shop'")
    (package / "app.py").write_text(
        "from . import NAME, web\nasync def handler(request): return web.Response(text=NAME)"
    )
    async with serve(f"{package}/app.py:handler", port=0, workers=1) as cluster:
        assert (await fetch(cluster.port)).body == b"shop"


def test_primary_loads_no_http_engine():
    program = f"""if True:
        import asyncio, sys, aiocluster
        async def main():
            async with aiocluster.serve({SAMPLE + ":app"!r}, port=0, workers=1):
                assert not [name for name in sys.modules if "aiohttp" in name or "_engines" in name]
        asyncio.run(main())"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_workers_know_themselves_and_the_primary_knows_them():
    async with serve(f"{SAMPLE}:app", port=0, workers=3) as cluster:
        assert cluster.url == f"http://127.0.0.1:{cluster.port}"
        assert sorted(worker.index for worker in cluster.workers.values()) == [0, 1, 2]
        assert {worker.state for worker in cluster.workers.values()} == {"serving"}
        me = (await fetch(cluster.port)).json()
        worker = cluster.workers[me["id"]]
        assert (worker.index, worker.pid, worker.generation) == (me["index"], me["pid"], 1)
        assert (me["primary"], me["peer"], aiocluster.is_primary()) == (False, "127.0.0.1", True)
        assert os.getpgid(worker.pid) == worker.pid
        with pytest.raises(TypeError):
            cluster.workers[9] = worker
    assert (worker.state, dict(cluster.workers)) == ("exited", {})
    with pytest.raises(aiocluster.NotInClusterError):
        aiocluster.current_worker()


async def test_every_worker_accepts():
    async with serve(f"{SAMPLE}:app", port=0, workers=2) as cluster:
        first, second = cluster.workers.values()
        for paused, other in ((first, second), (second, first)):
            os.kill(paused.pid, signal.SIGSTOP)
            assert (await fetch(cluster.port)).json()["id"] == other.id
            os.kill(paused.pid, signal.SIGCONT)


async def test_status_reads_the_scoreboard():
    async with (
        serve(f"{SAMPLE}:app", port=0, workers=1) as cluster,
        connect(cluster.port) as client,
    ):
        for _ in range(3):
            await client.ask()
        client.send(b"GET /wait HTTP/1.1\r\nHost: a\r\n\r\n")

        async def counted():
            [row] = (await cluster.status())["workers"]
            return (row["connections"], row["requests"], row["in_flight"]) == (1, 3, 1)

        await until(counted)


async def test_events_tell_a_workers_life():
    cluster = serve(hello, port=0, workers=1)
    with cluster.events() as events:
        async with cluster:
            pass
        seen = [event async for event in events]
    assert list(map(type, seen)) == [WorkerStarted, WorkerReady, WorkerDraining, WorkerExited]
    assert seen[-1] == WorkerExited(seen[0].worker, 0, None, "stop", True)


async def test_lifespans_and_signals_run_in_order(tmp_path):
    def note(text):
        with open(tmp_path / "log", "a") as file:
            file.write(f"{text} ")

    async def lifespan():
        note("lifespan")
        yield
        note("end")

    async def context(app):
        note("context")
        yield
        note("cleanup")

    async def on_shutdown(app):
        note(f"shutdown-{aiocluster.current_worker().draining.is_set()}")

    app = application()
    app.cleanup_ctx.append(context)
    app.on_shutdown.append(on_shutdown)
    async with serve(app, lifespan=contextlib.asynccontextmanager(lifespan), port=0, workers=1):
        note("ready")
    assert (tmp_path / "log").read_text() == "lifespan context ready shutdown-True cleanup end "


async def test_failed_start_raises_with_the_traceback_and_undoes_what_had_started(tmp_path):
    async def lifespan():
        yield
        (tmp_path / "undone").touch()

    async def fail(app):
        raise KeyError("no database")

    app = application()
    app.on_startup.append(fail)
    with pytest.raises(aiocluster.StartError, match=r"(?s)in fail.*KeyError: 'no database'"):
        async with serve(app, lifespan=lifespan, port=0, workers=2):
            pass
    assert (tmp_path / "undone").exists()


async def test_start_that_hangs_times_out(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(600)")
    with pytest.raises(aiocluster.StartError, match=r"still loading after 0\.3 s"):
        await serve(f"{tmp_path}/slow.py:app", port=0, ready_timeout=0.3).ready()
    with pytest.raises(aiocluster.StartError, match="still starting after 1 s"):
        await serve(lambda: asyncio.sleep(600), port=0, ready_timeout=1).ready()


async def test_cancelled_start_leaves_nothing():
    cluster = serve(lambda: asyncio.sleep(600), port=0, workers=2)
    with cluster.events(WorkerStarted) as started:
        entering = asyncio.create_task(cluster.__aenter__())
        pid = (await anext(started)).worker.pid
    entering.cancel()
    with pytest.raises(asyncio.CancelledError):
        await entering
    assert not is_running(pid)


async def test_clusters_are_independent():
    first, second = serve(hello, port=0, workers=1), serve(hello, port=0, workers=1)
    async with first, second:
        await first.stop()
        with pytest.raises(ConnectionRefusedError):  # The second's processes hold no copy.
            await fetch(first.port)
        assert (await fetch(second.port)).body == b"hello"
    with pytest.raises(aiocluster.ClusterError, match="cannot start again"):
        await first.ready()


async def test_context_manager_leaves_signals_alone():
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    async with serve(hello, port=0, workers=1) as cluster:
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
        assert cluster.workers


async def test_cluster_that_is_never_entered_warns():
    with pytest.warns(RuntimeWarning, match="never started"):
        serve(hello)
        gc.collect()


async def test_fork_keeps_nothing_of_the_callers(tmp_path):
    """Its server, connections, database, signal handlers and exit hooks."""
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    database = sqlite3.connect(tmp_path / "db")
    database.execute("create table t (x)")

    async def handler(request):
        with pytest.raises(sqlite3.Error):
            database.execute("insert into t values (1)")
            database.commit()
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        server.close()
        return web.Response(text="ok")

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(database.close)
        stack.callback(atexit.unregister, atexit.register((tmp_path / "hook").touch))
        stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, print))
        client = await stack.enter_async_context(connect(port))
        _, writer = await accepted.get()
        cluster = await stack.enter_async_context(serve(handler, port=0, workers=1))
        assert (await fetch(cluster.port)).body == b"ok"
        writer.close()
        assert await client.rest() == b""
        async with connect(port):  # The worker's close() did not touch our loop.
            (await accepted.get())[1].close()
        server.close()
        with pytest.raises(ConnectionRefusedError):
            await fetch(port)
    assert not (tmp_path / "hook").exists()


async def test_fork_does_not_hold_the_pipes_of_the_callers_subprocess():
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as cat:
        async with serve(hello, port=0, workers=1):
            cat.stdin.close()
            await gone(cat.pid)


async def test_handler_can_use_subprocesses_threads_and_pools():
    async with serve(f"{SAMPLE}:app", port=0, workers=1) as cluster:
        clean = {"tcp": 0, "term": True}
        assert (await fetch(cluster.port, "/concurrency")).json() == {
            "shell": ["hi\n", 3],
            "terminated": -signal.SIGTERM,
            "run": 4,
            **dict.fromkeys(("fork", "spawn", "forkserver"), clean),
        }
        assert (await fetch(cluster.port, "/exit")).status == 500
        assert (await fetch(cluster.port)).json()["id"] == 1


async def test_workers_children_end_with_it():
    async with serve(f"{SAMPLE}:app", port=0, workers=1) as cluster:
        pids = (await fetch(cluster.port, "/child")).json()
        os.kill(pids["worker"], signal.SIGKILL)
        await gone(pids["child"])
        pids = (await fetch(cluster.port, "/child")).json()
    await gone(pids["child"])
