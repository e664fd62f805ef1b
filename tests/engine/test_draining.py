"""The stages of a drain."""

import asyncio
import contextlib
import functools

import aiohttp
import pytest
from aiohttp import web

from aiocluster._channel.scoreboard import BEGUN
from aiocluster._os.listeners import count_queued
from support.as_asgi import as_asgi
from support.certificates import TRUSTING
from support.client import fetch, request
from support.processes import until


async def asgi_app(scope, receive, send):
    """The twin of `handler`."""
    style = scope.get("query_string", b"").decode()
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        if style == "deaf":
            await asyncio.Event().wait()
        while style == "push":
            await send({"type": "websocket.send", "text": "news"})
            await asyncio.sleep(0.001)
        while (event := await receive())["type"] == "websocket.receive":
            await send(event | {"type": "websocket.send"})
    elif scope.get("path") == "/stream":
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"Content-Type", style.encode())],
            }
        )
        await send({"type": "http.response.body", "body": b"first", "more_body": True})
        await asyncio.Event().wait()
    else:
        await as_asgi(handler)(scope, receive, send)


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def tls(request):
    return request.param


@pytest.fixture(params=["aiohttp", "asgi"])
def serve(request, start):
    if request.param == "asgi":
        return functools.partial(start, asgi_app, asgi=True)
    return functools.partial(start, handler)


async def handler(request):
    if request.path == "/socket":
        await (websocket := web.WebSocketResponse()).prepare(request)
        if request.query_string == "deaf":
            await asyncio.Event().wait()
        while request.query_string == "push":
            await websocket.send_str("news")
            await asyncio.sleep(0.001)
        async for message in websocket:
            await websocket.send_str(message.data)
        return websocket
    if request.path == "/stream":
        response = web.StreamResponse(headers={"Content-Type": request.query_string})
        await response.prepare(request)
        await response.write(b"first")
        await asyncio.Event().wait()
    await asyncio.sleep(float(request.query_string or 0))
    return web.Response(body=await request.read() or b"done")


async def test_begun_requests_finish_and_idle_connections_close(serve):
    server = await serve()
    idle, _ = await server.pair(request())
    await idle.response()
    busy, _ = await server.pair(request("/?0.5"))
    half_head, _ = await server.pair(request()[:5])
    half_body, _ = await server.pair(request("/", "POST", b"body")[:-2])
    drain = server.drain()
    assert await idle.rest() == b""
    half_head.send(request()[5:])
    half_body.send(b"dy")
    for client, body in ((busy, b"done"), (half_head, b"done"), (half_body, b"body")):
        response = await client.response()
        assert (response.body, response.headers["Connection"]) == (body, "close")
    await drain


async def test_pipelined_requests_have_begun_too(serve):
    server = await serve()
    client, _ = await server.pair(request("/?0.1") + request() + request())
    drain = server.drain()
    responses = [await client.response() for _ in range(3)]
    assert [r.headers.get("Connection") for r in responses] == [None, None, "close"]
    await drain


async def test_stop_serves_what_is_in_the_kernels_queue(serve):
    server = await serve()
    server.acceptor.pause()
    answers = [asyncio.create_task(fetch(server.port, ssl=server.ssl)) for _ in range(20)]
    await until(lambda: count_queued(server.acceptor._listeners[0]) == 20)
    drain = server.drain()
    assert [(await answer).body for answer in answers] == [b"done"] * 20
    await drain


@pytest.mark.parametrize(
    "raw", [request("/?60"), request("/stream?a/b"), b"GET /stream?a/b HTTP/1.0\r\n\r\n"]
)
async def test_deadline_shows_as_an_error_and_is_logged(serve, caplog, raw):
    server = await serve()
    client = await server.connect()
    client.send(raw)
    await until(lambda: server.host.slot[BEGUN])
    await server.drain(timeout=0.1)
    with pytest.raises(ConnectionResetError):
        await client.rest()
    assert "cancelling 1 request. GET '/" in caplog.text


@pytest.mark.parametrize(("linger", "timeout"), [(0.1, 60), (60, 0.1)])
async def test_event_stream_is_ended_cleanly(serve, caplog, linger, timeout):
    server = await serve(linger_timeout=linger)
    client = await server.connect()
    client.send(request("/stream?text/event-stream"))
    await client.head()
    assert await client.chunk() == b"first"
    await server.drain(timeout)
    assert await client.chunk() == b""
    assert not caplog.text


@pytest.mark.parametrize("style", ["echo", "push", "deaf"])
@pytest.mark.parametrize(("stopping", "code"), [(True, 1001), (False, 1012)])
async def test_websockets_are_told_why(serve, caplog, stopping, code, style):
    server = await serve(linger_timeout=0.3)

    async def chatter(websocket):
        with contextlib.suppress(ConnectionError):
            while style == "echo":
                await websocket.send_str("hello")
                await asyncio.sleep(0)

    async def close_code(websocket):
        talking = asyncio.create_task(chatter(websocket))
        while (message := await websocket.receive()).type is aiohttp.WSMsgType.TEXT:
            pass
        await talking
        return message.data

    async with aiohttp.ClientSession(server.url) as session:
        websockets = [await session.ws_connect(f"/socket?{style}", ssl=TRUSTING) for _ in range(10)]
        drain = server.drain(stopping=stopping)
        assert await asyncio.gather(*map(close_code, websockets)) == [code] * 10
        await drain
    assert not caplog.text


async def test_websocket_that_is_closed_late_has_time_to_clean_up(start):
    cleaned = []

    async def app(scope, receive, send):
        await asgi_app(scope, receive, send)
        await asyncio.sleep(0.05)
        cleaned.append(scope["type"])

    server = await start(app, asgi=True, linger_timeout=0.5)
    await server.pair(request("/?0.8"))
    async with aiohttp.ClientSession(server.url) as session:
        websocket = await session.ws_connect("/socket", ssl=TRUSTING)
        drain = server.drain()
        await websocket.receive()
        await drain
    assert "websocket" in cleaned
