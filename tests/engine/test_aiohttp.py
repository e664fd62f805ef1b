"""The aiohttp adapter. `make conformance` covers aiohttp's features; this covers our short cuts."""

import asyncio
import contextvars
import functools
import os
import sys

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.client import connect, request
from support.processes import until


def with_cookie():
    response = web.Response(text="a")
    response.set_cookie("a", "b")
    response.set_cookie("odd", 'é "x";', max_age=5, httponly=True, samesite="Lax")
    response.del_cookie("gone")
    return response


def changed(method):
    response = web.Response(text="a" * 100)
    getattr(response, method)()
    return response


def raising(error):
    raise error


RESPONSES = {
    "text": lambda: web.Response(text="héllo"),
    "json": lambda: web.json_response({"a": 1}, status=201),
    "bytes": lambda: web.Response(body=b"raw"),
    "bytearray": lambda: web.Response(body=bytearray(b"raw"), content_type="a/b"),
    "nothing": lambda: web.Response(),
    "empty": lambda: web.Response(text=""),
    "reason": lambda: web.Response(text="a", reason="Fine"),
    "headers": lambda: web.Response(text="a", headers=[("X", "1"), ("X", "é")]),
    "lone header": lambda: web.Response(body=b"a", headers={"X": "1"}),
    "own server": lambda: web.Response(text="a", headers={"server": "mine"}),
    "own length": lambda: web.Response(text="a", headers={"Content-Length": "1"}),
    "204": lambda: web.Response(status=204, text="a"),
    "304": lambda: web.Response(status=304, text="a"),
    "cookie": with_cookie,
    "compressed": lambda: changed("enable_compression"),
    "chunked": lambda: changed("enable_chunked_encoding"),
    "closing": lambda: changed("force_close"),
    "redirect": lambda: raising(web.HTTPFound("/there")),
    "not found": lambda: raising(web.HTTPNotFound()),
}


async def exchange(port, raw):
    """The whole answer, with its headers in order of name and without its date."""
    async with connect(port) as client:
        client.send(raw + b"GET /end HTTP/1.0\r\n\r\n" * (b"close" not in raw and b"1.1" in raw))
        head, _, rest = (await client.rest()).partition(b"\r\n\r\n")
    first, *headers = head.split(b"\r\n")
    assert sum(line.startswith(b"Date: ") for line in headers) == 1
    headers = sorted(
        (h for h in headers if not h.startswith(b"Date")), key=lambda h: h.split(b":")[0]
    )
    return first, headers, rest.partition(b"HTTP/1.0 ")[0]


async def assert_same_as_aiohttp(start, make_app, requests):
    ours = await start(make_app())
    async with TestServer(make_app()) as theirs:
        for raw in requests:
            assert await exchange(ours.port, raw) == await exchange(theirs.port, raw), raw


@pytest.mark.parametrize("name", RESPONSES)
async def test_response_is_what_aiohttp_would_send(start, name):
    async def handler(request):
        return RESPONSES[name]()

    def make_app():
        app = web.Application()
        app.router.add_get("/", handler)
        return app

    gzip = ["Accept-Encoding: deflate"]
    variants = [
        request(headers=gzip),
        request(method="HEAD"),
        request(headers=["Connection: close"]),
    ]
    await assert_same_as_aiohttp(start, make_app, variants * 2)


@pytest.mark.parametrize("with_middlewares", [False, True])
async def test_routing_is_what_aiohttp_would_do(start, tmp_path, with_middlewares):
    (tmp_path / "file.txt").write_text("file")
    name = web.AppKey("name", str)

    def route(label):
        async def handler(request):
            info = request.match_info
            facts = [label, dict(info), info.route.method, request.app[name], len(info.apps)]
            return web.json_response([*facts, str(request.url), request.clone().match_info is info])

        return handler

    def layer(label):
        @web.middleware
        async def middleware(request, handler):
            response = await handler(request)
            response.headers.add("Layer", f"{label} {request.app[name]} {handler.__name__}")
            return response

        return middleware

    def make_app():
        app = web.Application(middlewares=[layer("a"), layer("b")] * with_middlewares)
        sub = web.Application(middlewares=[layer("c")])
        app[name], sub[name] = "app", "sub"
        sub.router.add_get("/{x}", route("sub"))
        app.router.add_get("/", route("root"))
        app.router.add_get("/a/{x}", route("variable"))
        app.router.add_get("/a/b", route("plain"))
        app.router.add_post("/a/{y:\\d+}", route("digits"))
        app.router.add_route("*", "/any", route("any"))
        app.router.add_get("/é/{x}", route("unicode"))
        app.router.add_static("/static", tmp_path)
        app.add_subapp("/sub", sub)
        app.router.add_put("/{tail:.*}", route("rest"))
        return app

    paths = "/ /?q=1 /a/b /a/c /a/7 /a/b/ /a/ /a/b%2Fc /a/%62 /a/x+y /any /%C3%A9/z /sub/x /sub //"
    paths += " /static/file.txt /a/b#c /nothing /a/../any http://other/a/b"
    methods = ("GET", "POST", "PUT", "DELETE")
    await assert_same_as_aiohttp(
        start, make_app, [request(p, m) for p in paths.split() for m in methods]
    )


async def test_wrapped_internals_are_not_skipped(start, monkeypatch):
    """Error trackers and tracers wrap these."""
    calls = []

    def spy(cls, name):
        original = getattr(cls, name)

        @functools.wraps(original)
        async def wrapper(*arguments):
            calls.append(name)
            return await original(*arguments)

        monkeypatch.setattr(cls, name, wrapper)

    async def hello(request):
        return web.Response(text="hi")

    spy(web.Application, "_handle")
    spy(web.Response, "prepare")
    app = web.Application()
    app.router.add_get("/", hello)
    await (await (await start(app)).connect()).ask()
    assert calls == ["_handle", "prepare"]


async def test_handlers_see_what_start_up_did(start):
    variable = contextvars.ContextVar("variable")

    async def show(request):
        assert isinstance(request, web.Request)
        assert request.task is asyncio.current_task()
        return web.Response(text=variable.get())

    async def set_up(app):
        variable.set("set")
        app.router.add_get("/", show)

    app = web.Application()
    app.on_startup.append(set_up)
    assert (await (await (await start(app)).connect()).ask()).body == b"set"


async def cancelled_from_within():
    future = asyncio.get_running_loop().create_future()
    future.cancel("secret")
    await future


FAULTS = {
    "exception": lambda: raising(ValueError("secret")),
    "exit": lambda: sys.exit("secret"),
    "cancelled": cancelled_from_within,
    "connection error": lambda: raising(ConnectionRefusedError("secret")),
    "no response": lambda: "secret",
    "line break": lambda: web.Response(text="a", headers={"X": "a\r\nSet-Cookie: secret"}),
    "in a name": lambda: web.Response(text="a", headers={"X\nSet-Cookie": "secret"}),
    "in the type": lambda: web.Response(body=b"a", headers={"Content-Type": "a\nSecret: secret"}),
    "when streamed": lambda: web.StreamResponse(headers={"X": "a\r\nSet-Cookie: secret"}),
}


@pytest.mark.parametrize("name", FAULTS)
async def test_fault_gives_a_bare_500_and_a_logged_traceback(start, caplog, name):
    async def handler(request):
        result = FAULTS[name]()
        return await result if asyncio.iscoroutine(result) else result

    client = await (await start(handler)).connect()
    client.send(request("/a%0Ab"))
    answer = await client.rest()
    assert answer.startswith(b"HTTP/1.1 500 ")
    assert b"secret" not in answer
    assert "Error handling GET '/a%0Ab'\nTraceback" in caplog.text


async def test_prepare_signal_that_always_raises_still_gives_500(start):
    async def broken(request, response):
        raise ValueError

    app = web.Application()
    app.on_response_prepare.append(broken)
    assert (await (await (await start(app)).connect()).ask()).status == 500


@pytest.mark.parametrize("error", [ValueError, web.HTTPForbidden])
@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
async def test_fault_in_mid_stream_never_looks_complete(start, version, error):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"part")
        raise error

    client = await (await start(handler)).connect()
    client.send(b"GET / HTTP/%b\r\nHost: a\r\n\r\n" % version)
    with pytest.raises((ConnectionResetError, asyncio.IncompleteReadError)):
        await (client.rest() if version == b"1.0" else client.response())


@pytest.mark.parametrize("length", ["2", "9"])
async def test_wrong_length_cannot_corrupt_the_next_response(start, length):
    async def handler(request):
        return web.Response(body=b"12345", headers={"Content-Length": length})

    client = await (await start(handler)).connect()
    client.send(request() * 2)
    assert (await client.rest()).count(b"HTTP/1.1") == 1


async def test_head_request_gets_no_streamed_body(start):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"body")
        await response.write_eof(b"!")
        return response

    client = await (await start(handler)).connect()
    client.send(request(method="HEAD") + request())
    assert (await client.head()).status == 200
    assert (await client.response()).body == b"body!"


@pytest.mark.parametrize("streamed", [False, True])
async def test_late_write_cannot_land_in_the_next_response(start, streamed):
    requests = []

    async def handler(request):
        requests.append(request)
        return web.StreamResponse() if streamed else web.Response(text="")

    client = await (await start(handler)).connect()
    await client.ask()
    with pytest.raises(ConnectionResetError):
        await requests[0].writer.write(b"late")
    assert (await client.ask()).status == 200


async def test_client_that_leaves_in_mid_upload_is_no_error(start, caplog):
    reading = asyncio.Event()

    async def handler(request):
        reading.set()
        await request.read()

    server = await start(handler)
    client = await server.connect()
    client.send(request("/", "POST", b"abc")[:-1])
    await reading.wait()
    await client.close()
    await until(lambda: not server.host.connections)
    assert not caplog.text


@pytest.mark.parametrize("headers", [[], ["Connection: close"]])
@pytest.mark.parametrize("size", [10, 20_000_000])
async def test_file_is_sent_by_the_kernel(start, tmp_path, monkeypatch, size, headers):
    (path := tmp_path / "file").write_bytes(content := os.urandom(size))
    calls, sendfile = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *a: calls.append(a) or sendfile(*a))

    async def handler(request):
        return web.FileResponse(path)

    client, _ = await (await start(handler)).pair(request(headers=headers))
    assert (await client.response()).body == content
    assert calls
    if not headers:
        assert (await client.ask(headers=["Range: bytes=3-7"])).body == content[3:8]


async def test_file_that_shrinks_is_not_passed_off_as_whole(start, tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(30_000_000))

    async def handler(request):
        return web.FileResponse(path)

    client, _ = await (await start(handler)).pair(request())
    await client.head()
    os.truncate(path, 15_000_000)
    assert len(await client.rest()) < 30_000_000


UPGRADE = [
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
]


async def test_frames_sent_before_the_handshake_ends_are_bounded_and_kept(start):
    accept, received = asyncio.Event(), []

    async def handler(request):
        await accept.wait()
        await (websocket := web.WebSocketResponse()).prepare(request)
        async for message in websocket:
            received.append(message.data)
        return websocket

    client, connection = await (await start(handler)).pair(request(headers=UPGRADE))
    client.send((b"\x82\xe4\0\0\0\0" + b"x" * 100) * 50_000)
    await until(lambda: len(connection._buffer) > 60_000 and not connection.transport.is_reading())
    assert len(connection._buffer) < 500_000
    accept.set()
    await until(lambda: len(received) == 50_000)


async def test_websocket_outlives_every_http_timeout(start):
    async def handler(request):
        await (websocket := web.WebSocketResponse()).prepare(request)
        async for message in websocket:
            await websocket.send_str(message.data)
        return websocket

    server = await start(handler, keepalive_timeout=0.1, header_timeout=0.1, body_timeout=0.1)
    url = f"http://127.0.0.1:{server.port}"
    async with aiohttp.ClientSession() as session, session.ws_connect(url) as websocket:
        await asyncio.sleep(0.4)
        await websocket.send_str("still here")
        assert await websocket.receive_str() == "still here"


async def test_close_frame_is_sent_even_if_the_handler_returns_in_the_same_turn(start):
    async def handler(request):
        await (websocket := web.WebSocketResponse()).prepare(request)
        request.protocol.close_websocket(1012)
        return websocket

    async with aiohttp.ClientSession() as session:
        websocket = await session.ws_connect((await start(handler)).url)
        assert (await websocket.receive()).data == 1012
