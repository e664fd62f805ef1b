"""The blocking form, in real scripts."""

import os
import re
import signal
import textwrap
from pathlib import Path

import pytest

from support.client import connect, fetch
from support.processes import gone, until
from support.program import SAMPLE

ROOT = Path(__file__).parents[2]
PRELUDE = """\
import asyncio, os, sys, aiocluster
from aiohttp import web

async def hello(request):
    return web.Response(text="hello")
"""


@pytest.fixture
def script(launch, tmp_path):
    def run(source, *command, **options):
        (tmp_path / "main.py").write_text(PRELUDE + textwrap.dedent(source))
        return launch(*command or ["main.py"], **options)

    return run


async def test_closure_is_served_and_nothing_runs_twice(script):
    program = await script("""
        def main(word):
            async def handler(request):
                return web.Response(text=word)
            print("before")
            try:
                aiocluster.serve(handler, port=0, workers=2)
            finally:
                print("after")
        main("closure")
    """)
    assert (await fetch(await program.serving())).body == b"closure"
    program.signal(signal.SIGTERM)
    assert await program.exit_code() == 0
    assert re.findall("before|after", program.output) == ["before", "after"]


@pytest.mark.parametrize(
    "command", [["main.py"], ["-OWignore", "-um", "main"]], ids=["script", "module"]
)
async def test_script_is_run_again_as_it_was_first_run(script, tmp_path, command):
    source = """
        input = sys.stdin.read()
        facts = [sys.argv[1:], os.environ["COLOUR"], os.getcwd(), sys.flags.optimize, input]
        primary = aiocluster.is_primary()
        os.environ["COLOUR"] = "changed"
        sys.argv.pop()
        os.chdir("/")
        async def handler(request):
            return web.json_response([facts, primary, os.getpid()])
        aiocluster.serve(handler, port=0, workers=1)
    """
    (tmp_path / "input").write_text("typed")
    with open(tmp_path / "input") as stdin:
        environment = {"COLOUR": "red", "PWD": str(tmp_path)}
        program = await script(source, *command, "-x", "y", env=environment, stdin=stdin)
    port = await program.serving()
    facts, primary, worker = (await fetch(port)).json()
    assert (facts[-1], primary) == ("typed", True)
    os.kill(program.template, signal.SIGKILL)
    os.kill(worker, signal.SIGKILL)
    await gone(worker)
    assert (await fetch(port)).json()[:2] == [[*facts[:-1], ""], False]
    assert program.output.count("again, up to its serve() call") == 1


async def test_failure_of_a_second_run_points_to_is_primary(script):
    program = await script("""
        os.mkdir("once")
        aiocluster.serve(hello, port=0, workers=1, preload=False)
    """)
    assert await program.exit_code() == 3
    assert "is_primary()" in program.output
    assert "FileExistsError" in program.output


async def test_spawned_pool_can_import_an_unguarded_script(script):
    program = await script("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        def square(number):
            return number * number
        async def handler(request):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return web.json_response(await asyncio.wrap_future(pool.submit(square, 7)))
        aiocluster.serve(handler, port=0, workers=1)
    """)
    assert (await fetch(await program.serving())).json() == 49


async def test_primary_function_runs_from_before_the_first_worker(script):
    program = await script("""
        @aiocluster.lifespan
        async def report():
            await aiocluster.bus.send("up", to=aiocluster.PRIMARY)
            yield
        async def primary(cluster):
            heard = asyncio.Queue()
            cluster.bus.on("up")(heard.put_nowait)
            print("workers", len(cluster.workers), cluster.port > 0)
            print("heard", sorted([(await heard.get()).sender for _ in range(2)]))
            await cluster.ready()
            await cluster.stop()
        aiocluster.serve(hello, port=0, workers=2, primary=primary)
    """)
    assert await program.exit_code() == 0
    assert "workers 0 True" in program.output
    assert "heard [1, 2]" in program.output


async def test_primary_function_that_raises_stops_the_cluster(script):
    program = await script("""
        async def primary(cluster):
            await cluster.ready()
            raise KeyError("oops")
        aiocluster.serve(hello, port=0, workers=1, primary=primary)
    """)
    assert await program.exit_code() == 1
    assert program.output.count("KeyError: 'oops'") == 1


async def test_serve_forever_handles_signals_for_each_cluster(script):
    program = await script("""
        async def main():
            clusters = [aiocluster.serve(hello, port=0, workers=1) for _ in range(2)]
            await asyncio.gather(*(cluster.serve_forever() for cluster in clusters))
            print("returned")
        asyncio.run(main())
    """)
    await program.says("Serving on", times=2)
    program.signal(signal.SIGTERM)
    assert await program.exit_code() == 0
    assert "returned" in program.output


async def test_apps_own_logging_is_used(script):
    program = await script("""
        import logging
        logging.basicConfig(format="mine: %(message)s")
        async def handler(request):
            raise ValueError
        aiocluster.serve(handler, port=0, workers=1)
    """)
    await fetch(await program.serving())
    assert re.findall(".*Error handling", program.output) == ["mine: Error handling"]


async def test_default_socket_timeout_does_not_block_the_worker(script, tmp_path):
    program = await script("""
        import socket
        socket.setdefaulttimeout(600)
        aiocluster.serve(hello, bind=["127.0.0.1:0", "unix:app.sock"], workers=1)
    """)
    port = await program.serving()
    async with connect(tmp_path / "app.sock"):
        assert (await fetch(port)).body == b"hello"


async def test_task_that_calls_exit_does_not_end_the_worker(script):
    program = await script("""
        async def leave():
            sys.exit(1)
        async def handler(request):
            await asyncio.wait([asyncio.create_task(leave())])
            return web.Response(text="alive")
        aiocluster.serve(handler, port=0, workers=1)
    """)
    assert (await fetch(await program.serving())).body == b"alive"


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("aiocluster.serve(hello, prot=1)", 2, "Did you mean port?"),
        ("aiocluster.serve(hello, port='http')", 2, "port cannot be 'http'"),
        ("aiocluster.serve(42)", 3, "not callable"),
        ("aiocluster.serve(None)", 2, "bind=[]"),
        ("aiocluster.serve(hello, kwargs={'a': b''})", 2, "kwargs is not JSON"),
        ("aiocluster.serve(hello, kwargs={'a': 1})", 3, "does not take these kwargs"),
        ("aiocluster.serve(hello, lifespan=hello)", 2, "one `yield`"),
        (
            f"aiocluster.bus.on('a')(hello)\naiocluster.serve('{SAMPLE}:app')",
            2,
            "hello is registered",
        ),
        (
            f"async def up(): yield\naiocluster.serve('{SAMPLE}:app', lifespan=up)",
            2,
            "cannot reach",
        ),
    ],
)
async def test_mistake_gets_one_line(script, source, code, words):
    program = await script(source)
    assert await program.exit_code() == code
    [line] = program.output.splitlines()
    assert words in line


async def test_first_example_in_the_readme(launch, tmp_path):
    source = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "hello.py").write_text(source)
    for path in ("hello.py", ROOT / "examples/hello.py"):
        program = await launch(path, env={"AIOCLUSTER_PORT": "0"})
        assert (await fetch(await program.serving())).body.startswith(b"Hello from worker")


async def test_example_of_commands(launch):
    program = await launch(ROOT / "examples/commands.py", env={"AIOCLUSTER_PORT": "0"})
    port = await program.serving()
    await program.says("now says 'Good day'", times=2)
    assert (await fetch(port)).body.startswith(b"Good day")


async def test_example_that_reloads_itself(launch, tmp_path):
    source = (ROOT / "examples/self_reloading.py").read_text()
    (tmp_path / "main.py").write_text(source)
    program = await launch("main.py", env={"AIOCLUSTER_PORT": "0"})
    port = await program.serving()
    (tmp_path / "main.py").write_text(source.replace('"Hello"', '"Welcome"'))
    assert (await fetch(port, "/reload", "POST")).status == 202
    await program.says("Generation 2 took over")

    async def greets_everyone():
        return (await fetch(port)).body == b"Welcome, everyone, from generation 2\n"

    await until(greets_everyone)
