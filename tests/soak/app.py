"""The same service on each engine. Every answer repeats its question, so none can go astray."""

import asyncio

from aiohttp import web

import aiocluster
from aiocluster import ANY, bus, state

PARTS = 20


@bus.on("echo")
def echo(message):
    return message.data


async def answer(path, body):
    if path == "/count":
        return b"%d %b" % (await state.incr("count"), body)
    if path == "/ask":
        try:
            return b"bus " + (await bus.request("echo", body.decode(), to=ANY)).encode()
        except aiocluster.WorkerGoneError:
            return b"gone " + body
    return b"any " + body


async def handler(request):
    if request.path == "/socket":
        await (websocket := web.WebSocketResponse()).prepare(request)
        async for message in websocket:
            if not websocket.closed:
                await websocket.send_str(message.data)
        return websocket
    body = await request.read()
    if request.path != "/stream":
        return web.Response(body=await answer(request.path, body), content_type="a/b")
    await (response := web.StreamResponse()).prepare(request)
    for _ in range(PARTS):
        await response.write(body)
        await asyncio.sleep(0.005)
    return response


async def asgi(scope, receive, send):
    assert scope["type"] != "lifespan"
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (event := await receive())["type"] == "websocket.receive":
            await send(event | {"type": "websocket.send"})
        return
    body, more = b"", True
    while more:
        event = await receive()
        body, more = body + event.get("body", b""), event.get("more_body")
    await send({"type": "http.response.start", "status": 200})
    for _ in range(PARTS if scope["path"] == "/stream" else 0):
        await send({"type": "http.response.body", "body": body, "more_body": True})
        await asyncio.sleep(0.005)
    last = b"" if scope["path"] == "/stream" else await answer(scope["path"], body)
    await send({"type": "http.response.body", "body": last})


async def streams(reader, writer):
    while line := await reader.readline():
        writer.write(line)
        await writer.drain()
