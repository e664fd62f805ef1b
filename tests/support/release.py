"""Versions of one app, good and bad, to write over each other."""

import os
import textwrap

SOURCE = """\
import asyncio, os, time
from aiohttp import web
import aiocluster

VERSION = {version!r}
{top}

@aiocluster.lifespan
async def start():
    me = aiocluster.current_worker()
    {start}
    yield
    if "QUIET_RELEASES" not in os.environ:
        os.write(1, f"clean-up {{VERSION}}\\n".encode())

async def handler(request):
    me = aiocluster.current_worker()
    {handle}
    body = VERSION.encode() + b" " + await request.read()
    headers = {{"Content-Type": "a/b", "Worker": f"{{me.id}} {{me.index}}"}}
    return web.Response(body=body, headers=headers)

async def asgi(scope, receive, send):
    assert scope["type"] == "http"
    body, more = VERSION.encode() + b" ", True
    while more:
        event = await receive()
        body, more = body + event.get("body", b""), event.get("more_body")
    me = aiocluster.current_worker()
    headers = [(b"worker", b"%d %d" % (me.id, me.index))]
    await send({{"type": "http.response.start", "status": 200, "headers": headers}})
    await send({{"type": "http.response.body", "body": body}})
{bottom}
"""

BROKEN = {
    "fails to import": {"top": "def broken(:"},
    "fails to start": {"start": "raise KeyError('no database')"},
    "hangs in import": {"top": "time.sleep(600)"},
    "hangs in start": {"start": "time.sleep(600)"},
    "dies halfway": {"start": "me.index == 1 and os.kill(os.getpid(), 9)"},
}


def write_release(directory, version, *, top="", start="", handle="", bottom="", name="handler"):
    """Saved by rename, as editors and deploy tools do."""
    start, handle = (textwrap.indent(textwrap.dedent(t), "    ").strip() for t in (start, handle))
    source = SOURCE.format(version=str(version), top=top, start=start, handle=handle, bottom=bottom)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "app.tmp").write_text(source)
    os.replace(directory / "app.tmp", directory / "app.py")
    return f"{directory}/app.py:{name}"


def version_of(response):
    return response.body.partition(b" ")[0].decode()


def worker_of(response):
    return int(response.headers["Worker"].split()[0])
