"""The app is loaded once when that is safe, and in each worker when it is not."""

import asyncio
import os
import signal
import socket
import textwrap

import pytest

from aiocluster import SettingsError, WorkerReady, serve
from support.client import fetch
from support.program import RUN

APP = """
import os
from aiohttp import web
LOADED_IN = os.getpid()

async def handler(request):
    return web.json_response({"preloaded": LOADED_IN != os.getpid(), "value": value()})
"""


@pytest.fixture
def write_app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(source, ending=""):
        (tmp_path / "app.py").write_text("value = list\n" + textwrap.dedent(source) + APP + ending)
        return "app:handler"

    return write


@pytest.fixture
def database():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"""
import socket
connection = socket.create_connection({server.getsockname()})
value = connection.getsockname
"""


async def ask_each(port, pids):
    """Each worker answers while the others are paused."""
    answers = []
    for pid in pids:
        others = set(pids) - {pid}
        for other in others:
            os.kill(other, signal.SIGSTOP)
        answers.append((await fetch(port)).json())
        for other in others:
            os.kill(other, signal.SIGCONT)
    return answers


async def ask_cluster(app, **settings):
    async with serve(app, port=0, workers=2, **settings) as cluster:
        pids = [worker.pid for worker in cluster.workers.values()]
        return await ask_each(cluster.port, pids), await cluster.status()


async def test_connection_opened_on_import_is_never_shared(write_app, database):
    (first, second), status = await ask_cluster(write_app(database))
    assert first["value"] != second["value"]
    assert not (first["preloaded"] or status["preloaded"])
    assert "an open connection to 127.0.0.1" in status["not_preloaded_because"]


async def test_connection_opened_by_a_script_is_never_shared(write_app, database, launch):
    write_app(database, "import aiocluster\naiocluster.serve(handler, port=0, workers=2)")
    program = await launch("app.py")
    first, second = await ask_each(await program.serving(), program.workers)
    assert first["value"] != second["value"]
    assert "because loading it leaves an open connection" in program.output


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import sqlite3\ndb = sqlite3.connect('app.db')\ndb.execute('select 1')", "app.db"),
        ("import threading, time\nthreading.Timer(600, print).start()", "thread (Thread-1"),
        (
            "import ctypes\nc = ctypes.CDLL(None)\n"
            "c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
            "a running thread",
        ),
        ("from concurrent.futures import *\npool = ProcessPoolExecutor()", "a process pool"),
        ("from subprocess import *\ncat = Popen('cat', stdin=PIPE, stdout=PIPE)", "a subprocess"),
    ],
    ids=["sqlite", "thread", "native thread", "pool", "subprocess"],
)
async def test_what_a_fork_would_break_is_not_preloaded(write_app, source, reason):
    answers, status = await ask_cluster(write_app(source), stop_timeout=0, kill_timeout=0.3)
    assert not any(answer["preloaded"] for answer in answers)
    assert reason in status["not_preloaded_because"]


async def test_common_libraries_are_preloaded(write_app):
    app = write_app("""
        import logging, logging.handlers, numpy, numpy.random, sentry_sdk, sqlalchemy
        from opentelemetry.sdk.trace import TracerProvider, export

        numpy.ones((300, 300)) @ numpy.ones((300, 300))
        provider = TracerProvider()
        provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter()))

        class Nowhere(sentry_sdk.transport.HttpTransport):
            def _send_envelope(self, envelope): ...

        sentry_sdk.init("http://key@127.0.0.1:1/1", transport=Nowhere, traces_sample_rate=1)
        sentry_sdk.capture_message("This starts its thread.")
        engine = sqlalchemy.create_engine("sqlite:///app.db")
        logging.basicConfig(filename="app.log")
        scratch = open("scratch.log", "w+")
        value = numpy.random.random
    """)
    (first, second), status = await ask_cluster(app)
    assert status["not_preloaded_because"] is None
    assert first["preloaded"] and status["preloaded"]
    assert first["value"] != second["value"]


async def test_workers_do_not_share_a_files_position(write_app, tmp_path):
    (tmp_path / "data").write_text("abc")
    app = write_app(
        "data = open('data', 'rb', 0)\ndata.read(1)\nvalue = lambda: data.read(1).decode()"
    )
    answers, _ = await ask_cluster(app)
    assert answers == [{"preloaded": True, "value": "b"}] * 2


async def test_temporary_directory_lasts_as_long_as_the_template(write_app):
    app = write_app(
        "import tempfile\nfolder = tempfile.TemporaryDirectory()\nvalue = lambda: folder.name"
    )
    async with serve(app, port=0, workers=1) as cluster:
        folder = (await fetch(cluster.port)).json()["value"]
        with cluster.events() as events:
            os.kill(cluster.workers[1].pid, signal.SIGTERM)
            while (await anext(events)).worker.state != "exited":
                await asyncio.sleep(0)
        assert os.path.isdir(folder)
    assert not os.path.exists(folder)


async def test_setting_overrides_the_judgement(write_app, database):
    answers, _ = await ask_cluster(write_app(database), preload=True)
    assert answers[0] == answers[1]
    answers, _ = await ask_cluster(write_app(""), preload=False)
    assert not answers[0]["preloaded"]
    with pytest.raises(SettingsError, match="module:name"):
        serve(list, preload=False)


async def test_replacement_runs_the_code_that_was_serving(write_app, tmp_path):
    async with serve(write_app("value = lambda: 'old'"), port=0, workers=1) as cluster:
        (tmp_path / "app.py").write_text("broken(")
        with cluster.events(WorkerReady) as ready:
            cluster.workers[1].kill()
            await anext(ready)
        assert (await fetch(cluster.port)).json()["value"] == "old"


async def test_default_is_one_worker_for_each_usable_core(write_app, launch):
    def one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    program = await launch(*RUN, write_app(""), "--port=0", preexec_fn=one_core)
    await program.says("with 1 worker")
    assert "WARNING" not in program.output
    program = await launch(
        *RUN, "app:handler", "--port=0", env={"WEB_CONCURRENCY": "2"}, preexec_fn=one_core
    )
    await program.says("with 2 workers")
    assert program.output.count("2 workers will share 1 usable core") == 1
