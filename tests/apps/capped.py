"""Handlers that leave it to the server to bound what a client sends. Run, it strains the bus."""

import asyncio
import json
import os
from pathlib import Path

from aiohttp import web

import aiocluster

PART = bytes(100_000)
routes = web.RouteTableDef()


@routes.route("*", "/")
async def ignore(request):
    return web.Response(text=str(os.getpid()))


@routes.post("/read")
async def read(request):
    return web.Response(body=await request.read())


@routes.route("*", "/stuck")
async def stuck(request):
    await asyncio.Future()


@routes.get("/endless")
async def endless(request):
    await (response := web.StreamResponse()).prepare(request)
    while True:
        await response.write(PART)


@routes.get("/socket")
async def socket(request):
    await (websocket := web.WebSocketResponse()).prepare(request)
    await (asyncio.Future() if request.query_string else websocket.receive())
    return websocket


aiohttp = web.Application()
aiohttp.add_routes(routes)


async def asgi(scope, receive, send):
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        await (asyncio.Future() if scope["query_string"] else receive())
    elif scope["type"] == "http":
        if scope["path"] == "/stuck":
            await asyncio.Future()
        while scope["path"] == "/read" and (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200})
        while scope["path"] == "/endless":
            await send({"type": "http.response.body", "body": PART, "more_body": True})
        await send({"type": "http.response.body", "body": b"%d" % os.getpid()})


FOR_EVER = "import itertools\nfor n in itertools.count(): "
STRAINS = {  # Worker 1 runs each, while worker 2 is blocked.
    "message": "await bus.send('note', ['x' * 1000] * 17_000, to=1)",
    "values": FOR_EVER + "await state.set(str(n), 'x' * 1_000_000)",
    "send": FOR_EVER + "await bus.send('note', 'x' * 100_000, to=2)",
    "jobs": FOR_EVER + "await bus.send('job', [60, 'x' * 100_000], to=ANY)",
    "listener": """
        with bus.subscribe('tick') as ticks:
            for n in range(30_000): await bus.send('tick', n, to=1)
            await bus.request('echo', to=1)
            async for _ in ticks: pass
    """,
    "broadcast": "for n in range(3000): await bus.broadcast('news', 'x' * 100_000)",
}
ASK_AND_BLOCK = """
    for _ in range(300):
        asyncio.ensure_future(bus.request('run', "return 'x' * 1_000_000", to=1))
    await asyncio.sleep(0.01)
    time.sleep(600)
"""


async def strain():
    async def outcome(code):
        try:
            return await cluster.bus.request("run", code, to=1, timeout=60)
        except aiocluster.RemoteError as error:
            return error.summary.split(": ")[1].rpartition(".")[2]

    puppet = f"{Path(__file__).parent}/puppet.py:app"
    limits = {"stop_timeout": 0, "retire_timeout": 0, "kill_timeout": 0.5, "hang_timeout": 0}
    async with aiocluster.serve(puppet, bind=[], workers=3, **limits) as cluster:
        with cluster.events(aiocluster.WorkerDraining) as draining:
            await cluster.bus.send("run", ASK_AND_BLOCK, to=3)
            replaced = [await anext(draining)]
            await cluster.bus.send("run", "time.sleep(600)", to=2)
            *refused, _ = outcomes = [asyncio.create_task(outcome(c)) for c in STRAINS.values()]
            await asyncio.gather(*outcomes)
            replaced.append(await anext(draining))
        report = dict(zip(STRAINS, (task.result() for task in refused), strict=False))
        print(json.dumps(report | {"replaced": [[e.worker.id, e.reason] for e in replaced]}))


if __name__ == "__main__":
    asyncio.run(strain())
