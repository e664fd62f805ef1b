"""`once`, `singleton` and `offload`."""

import asyncio
import os
import signal
import textwrap

import pytest

from aiocluster import ReloadError, RemoteError, StartError, WorkerReady
from support.processes import children, gone, until

PRELUDE = """
import asyncio, os, time, aiocluster
app = None

def note(text):
    with open({log!r}, "a") as file:
        file.write(f"{{text}}\\n")
"""


@pytest.fixture
def write(tmp_path):
    def write(source):
        (tmp_path / "app.py").write_text(
            PRELUDE.format(log=str(tmp_path / "log")) + textwrap.dedent(source)
        )
        return f"{tmp_path}/app.py:app"

    return write


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "log").touch()
    return lambda: (tmp_path / "log").read_text().splitlines()


async def test_once_runs_once_for_each_generation_before_any_lifespan(start, write, notes):
    app = write("""
        @aiocluster.once
        def create_schema():
            time.sleep(0.1)
            note("schema")
        @aiocluster.once
        async def seed():
            note(await aiocluster.state.incr("seeded"))
        @aiocluster.lifespan
        async def connect():
            note("lifespan")
            yield
    """)
    cluster = await start(app, workers=8)
    assert notes() == ["schema", "1", *["lifespan"] * 8]
    with cluster.events(WorkerReady) as ready:
        cluster.workers[1].kill()
        await anext(ready)
    await cluster.restart()
    assert notes().count("schema") == 1
    await cluster.reload()
    assert notes()[-10:] == ["schema", "2", *["lifespan"] * 8]


async def test_once_has_no_deadline_and_its_failure_is_the_reloads(start, write, notes):
    cluster = await start(write(""))
    object.__setattr__(cluster._settings, "ready_timeout", 1.5)
    write("@aiocluster.once\nasync def slow():\n await asyncio.sleep(2)\n note('tried')\n 1 / 0")
    with pytest.raises(ReloadError, match="ZeroDivisionError"):
        await cluster.reload()
    assert (notes(), list(cluster.workers)) == (["tried"], [1, 2])
    with pytest.raises(StartError, match="ZeroDivisionError"):
        await start(write("aiocluster.once(lambda: 1 / 0)"))


async def test_once_jobs_of_two_clusters_take_turns(redis, start, write, notes):
    app = write("@aiocluster.once\ndef migrate():\n note('in')\n time.sleep(0.3)\n note('out')")
    await asyncio.gather(*(start(app, redis=redis.url, name="a") for _ in range(2)))
    assert notes() == ["in", "out", "in", "out"]


SINGLETON = """
    @aiocluster.singleton
    async def clock():
        note(f"start {os.getpid()}")
        try:
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0.1)
            note(f"end {os.getpid()}")
"""


async def test_singleton_moves_on_and_never_overlaps(backend, start, write, notes, caplog):
    caplog.set_level("INFO", "aiocluster")
    cluster = await start(write(SINGLETON), workers=3, **backend)

    async def holder(starts):
        await until(lambda: sum(line.startswith("start") for line in notes()) == starts)
        return next(w for w in cluster.workers.values() if notes()[-1] == f"start {w.pid}")

    (await holder(1)).kill()
    await (await holder(2)).stop()
    await holder(3)
    await cluster.reload()
    assert (await holder(4)).generation == 2
    assert [line.split()[0] for line in notes()] == ["start", *["start", "end"] * 2, "start"]
    assert ("single in this cluster only" in caplog.text) == (not backend)


async def test_singleton_spans_clusters_and_survives_a_restart_of_redis(redis, start, write, notes):
    first = await start(write(SINGLETON), workers=1, redis=redis.url, name="a", stop_timeout=20)
    await until(notes)
    second = await start(write(SINGLETON), workers=1, redis=redis.url, name="a")
    await first.stop()
    await until(lambda: notes()[2:] == [f"start {second.workers[1].pid}"])
    redis.kill()
    await redis.start()
    await until(lambda: len(notes()) == 5)
    assert [line.split()[0] for line in notes()] == ["start", "end", "start", "end", "start"]


async def test_singleton_that_raises_starts_again_and_one_that_returns_does_not(
    start, write, notes
):
    app = write("""
        @aiocluster.singleton
        async def flaky():
            note(time.monotonic())
            assert await aiocluster.state.incr("tries") == 3
    """)
    await start(app)
    await until(lambda: len(notes()) == 3)
    await asyncio.sleep(0.6)
    first, second, third = map(float, notes())
    assert second - first >= 0.09 and third - second >= 0.19


async def test_offload_uses_a_few_helpers_and_leaves_the_worker_free(start):
    worker = (await start(workers=1)).workers[1]
    assert not children(worker.pid)
    source = "return await asyncio.gather(*(offload(spin, 0.05) for _ in range(8)))"
    helpers = set(await worker.request("run", source))
    assert helpers == set(children(worker.pid))
    assert len(helpers) == 2
    assert (
        await worker.request("run", "return len(await offload(bytes, b'x' * 30_000_000))")
        == 30_000_000
    )
    busy = asyncio.create_task(worker.request("run", "await offload(spin, seconds=600)"))
    await asyncio.sleep(0)
    await worker.request("run", "await asyncio.sleep(0.02)")
    busy.cancel()  # Which must stop the computation.
    await until(lambda: len(children(worker.pid)) == 1)
    worker.kill()
    await gone(*helpers)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("offload(int, 'x')", "(?s)RemoteError.*ValueError: invalid literal"),
        ("offload(raise_awkward)", "(?s)in raise_awkward.*cannot be unpickled"),
        ("offload(lambda: 1)", "top-level function"),
        ("offload(asyncio.sleep, 1)", "plain function"),
        ("offload(os._exit, 9)", "WorkerGoneError: The helper process exited with code 9"),
    ],
)
async def test_offload_reports_faults_and_goes_on(start, call, words):
    worker = (await start(workers=1)).workers[1]
    with pytest.raises(RemoteError, match=words):
        await worker.request("run", f"await {call}")
    helper = await worker.request("run", "return await offload(spin, 0)")
    os.kill(helper, signal.SIGKILL)
    await gone(helper)
    assert await worker.request("run", "return await offload(spin, 0)") != helper


@pytest.mark.parametrize("preload", [True, False])
async def test_offload_runs_its_callers_code_and_a_drain_waits_for_it(start, write, notes, preload):
    source = """
        def version():
            note("begun")
            time.sleep(0.5)
            note({!r})
        tasks = []
        @aiocluster.bus.on("go")
        def go(message):
            tasks.append(asyncio.create_task(aiocluster.offload(version)))
    """
    cluster = await start(write(source.format("old")), workers=1, preload=preload, stop_timeout=20)
    write(source.format("new"))
    await cluster.workers[1].send("go")
    await until(notes)
    await cluster.stop()
    assert notes() == ["begun", "old"]
