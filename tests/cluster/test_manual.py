"""The manual's Python and commands are run, and its links are checked."""

import ast
import asyncio
import contextlib
import inspect
import os
import re
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from aiohttp import web

import aiocluster
from support.certificates import write_certificate
from support.client import connect, fetch
from support.program import RUN
from support.redis_server import RedisServer
from support.required import require

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def python_in(name):
    """Callers unpack these, so a new block fails until it has a test."""
    return blocks(ROOT / name, "python")


async def run(block, **names):
    code = compile(block, "<manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, scope := {"aiocluster": aiocluster, **names})):
        await result
    return scope


async def test_readme(launch, tmp_path):
    [script] = python_in("README.md")
    (tmp_path / "hello.py").write_text(script)
    program = await launch("hello.py", env={"AIOCLUSTER_PORT": "0"})
    assert (await fetch(await program.serving())).body.startswith(b"Hello from worker ")
    (tmp_path / "hello.py").write_text(script.replace("Hello", "Howdy"))
    assert await (await launch("-m", "aiocluster", "reload")).exit_code() == 0
    assert (await fetch(program.port)).body.startswith(b"Howdy from worker ")


async def test_streams(launch):
    [script] = python_in("docs/engines.md")
    program = await launch("-c", "import aiocluster\n" + script.replace("7000", "0"))
    async with connect(await program.serving()) as client:
        client.send(b"hi\n")
        assert await client.reader.readline() == b"HI\n"


async def test_guide(launch):
    blocking, entered, lifespan = python_in("docs/guide.md")
    start = (
        "import aiocluster, asyncio\n"
        "async def app(request): ...\n"
        "async def close(): print('closed')\n"
        "async def create_pool(): return type('Pool', (), {'close': staticmethod(close)})\n"
    )
    program = await launch("-c", start + lifespan + blocking.replace("8000", "0"))
    await program.serving()
    program.signal(signal.SIGINT)
    await program.says("closed")

    async def app(request):
        return web.Response()

    assert (await run(entered, app=app))["cluster"].url.startswith("http://127.0.0.1:")


async def test_events_and_metrics(capsys):
    [events], [route] = python_in("docs/api.md"), python_in("docs/operations.md")
    async with aiocluster.serve((await run(route))["metrics"], port=0, workers=1) as cluster:
        assert b'aiocluster_workers{state="serving"} 1' in (await fetch(cluster.port)).body
        listening = asyncio.create_task(run(events, cluster=cluster))
        await asyncio.sleep(0)
    await listening
    assert capsys.readouterr().out == "1 stop\n"


async def test_bus_and_state(launch, tmp_path):
    [talk], (jobs, offload, local) = python_in("docs/bus.md"), python_in("docs/state.md")
    handler, _, calls = talk.partition("\n\n\n")
    (tmp_path / "manual.py").write_text(
        "import aiocluster, asyncio\n"
        "from aiocluster import bus\nfrom aiohttp import web\n"
        "key, data, image = 'key', {'path': 'a'}, 'image'\n"
        f"{jobs}\n{handler}\n"
        "def resize(image, width): return [image, width]\n"
        "async def app(request):\n"
        + textwrap.indent(offload + "print(thumbnail)\n" + calls.replace("...", "break"), "    ")
        + "    return web.Response(text=message.data)\n"
    )
    program = await launch(*RUN, "manual:app", "--port=0", "--workers=3")
    answer = asyncio.create_task(fetch(await program.serving()))
    await program.says(r"\['image', 200\]\n(.*\n)*0.5\n")  # The thumbnail, and the progress.
    while not answer.done():
        await (await launch("-m", "aiocluster", "send", "chat", '"hi"')).exit_code()
    assert (await answer).body == b"hi"
    await run(local)


def commands():
    """But for pip's and make's, which are CI's own steps."""
    lines = [line for page in PAGES for line in "".join(blocks(page, "sh")).splitlines()]
    return [line for line in lines if not line.startswith(("pip install ", "make "))]


@pytest.mark.parametrize("line", commands())
async def test_command(launch, tmp_path, line):
    """In a project that has each file that the manual speaks of."""
    (tmp_path / "project").mkdir()
    for name in ("app.py", "main.py", "myapp.py", "project/asgi.py"):
        (tmp_path / name).write_text(
            "import aiocluster\n"
            "aiocluster.bus.on('stats')(lambda message: 7)\n"
            "async def app(scope, receive, send): ...\n"
            "application = app\n"
        )
    (tmp_path / "hello.py").write_text(*python_in("README.md"))
    for setting, path in write_certificate(tmp_path).items():
        Path(path).rename(
            tmp_path / {"certfile": "fullchain.pem", "keyfile": "privkey.pem"}[setting]
        )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"python": ["sh", "-c"], "env": {"AIOCLUSTER_PORT": "0", "PATH": path}}
    async with contextlib.AsyncExitStack() as stack:
        if "--redis" in line:
            require("redis-server")
            redis = await stack.enter_async_context(RedisServer())
            line = line.replace("redis://10.0.0.5", redis.url)
        line = line.replace("/srv/shop/current", str(tmp_path)).replace(" 9000", " 0")
        serves = line.startswith(("aiocluster run ", "python "))
        server = await launch(f"exec {line if serves else 'aiocluster run app:app'}", **options)
        await server.serving()
        if not serves:
            assert await (await launch(line, **options)).exit_code() == 0
        server.signal(signal.SIGINT)
        assert await server.exit_code() == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles}
