"""The app that most tests of real processes serve."""

import asyncio
import atexit
import ctypes
import hashlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from aiohttp import web

import aiocluster

routes = web.RouteTableDef()


def say(text):
    os.write(1, f"{text}\n".encode())


@aiocluster.lifespan
async def announce():
    say(f"set-up {os.getpid()}")
    if Path("fail").exists():
        raise RuntimeError("told to fail")
    yield
    say(f"clean-up {os.getpid()}")


atexit.register(lambda: say(f"atexit {os.getpid()}"))


@routes.get("/")
async def identity(request):
    me = aiocluster.current_worker()
    facts = {"id": me.id, "index": me.index, "generation": me.generation, "pid": os.getpid()}
    return web.json_response(facts | {"primary": aiocluster.is_primary(), "peer": request.remote})


@routes.get("/wait")
async def wait(request):
    """Answers once the drain has begun, and then `seconds` later."""
    say(f"waiting {os.getpid()}")
    await aiocluster.current_worker().draining.wait()
    await asyncio.sleep(float(request.query.get("seconds", 0.3)))
    return web.Response(text="waited")


@routes.get("/block")
async def block(request):
    say(f"blocking {os.getpid()}")
    time.sleep(600)


@routes.get("/segfault")
async def segfault(request):
    ctypes.string_at(0)


@routes.get("/exit")
async def leave(request):
    sys.exit(7)


@routes.post("/upload")
async def upload(request):
    digest = hashlib.sha256()
    say("uploading")
    async for chunk in request.content.iter_any():
        digest.update(chunk)
    return web.Response(text=digest.hexdigest())


@routes.get("/child")
async def child(request):
    request.app[CHILDREN].append(process := subprocess.Popen(["sleep", "600"]))
    return web.json_response({"worker": os.getpid(), "child": process.pid})


def what_a_child_has():
    targets = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    sockets = {target.partition("socket:[")[2].rstrip("]") for target in targets}
    tcp = {line.split()[9] for line in Path("/proc/net/tcp").read_text().splitlines()[1:]}
    return {"tcp": len(sockets & tcp), "term": signal.getsignal(signal.SIGTERM) == signal.SIG_DFL}


@routes.get("/concurrency")
async def concurrency(request):
    loop = asyncio.get_running_loop()
    shell = await asyncio.create_subprocess_shell("echo hi; exit 3", stdout=subprocess.PIPE)
    output, _ = await shell.communicate()
    sleeper = await asyncio.create_subprocess_exec("sleep", "600")
    sleeper.terminate()
    results = {
        "shell": [output.decode(), shell.returncode],
        "terminated": await sleeper.wait(),
        "run": await asyncio.to_thread(subprocess.call, ["sh", "-c", "exit 4"]),
    }
    for method in ("fork", "spawn", "forkserver"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            results[method] = await loop.run_in_executor(pool, what_a_child_has)
    return web.json_response(results)


CHILDREN = web.AppKey("children", list)
app = web.Application()
app[CHILDREN] = []
app.add_routes(routes)


def factory(greeting):
    async def handler(request):
        return web.Response(text=f"{greeting} {aiocluster.current_worker().id}")

    return handler


@aiocluster.bus.on("relay")
async def relay(message):
    """Sends what it is told to, so that a test can drive a worker's end of the bus."""
    order = message.data
    for data in order["items"]:
        if order["to"] is None:
            await aiocluster.bus.broadcast(order["type"], data)
        else:
            await aiocluster.bus.send(order["type"], data, to=order["to"])


@aiocluster.bus.on("echo")
async def echo(message):
    await aiocluster.bus.send("heard", [message.sender, message.data], to=aiocluster.PRIMARY)


@aiocluster.bus.on("raise")
def fail(message):
    raise RuntimeError("a handler's fault")


@aiocluster.bus.on("finish")
async def finish(message):
    await aiocluster.bus.send("heard", "begun", to=aiocluster.PRIMARY)
    await aiocluster.current_worker().draining.wait()
    await asyncio.sleep(0.4)
    await aiocluster.bus.send("heard", "finished", to=aiocluster.PRIMARY)
