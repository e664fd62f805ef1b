"""What is particular to ASGI. test_http.py and test_draining.py run on it too."""

import asyncio
import os
import socket
from http.client import HTTPResponse

import aiohttp
import pytest

from aiocluster import StartError
from aiocluster._engines import http
from aiocluster._engines.asgi import exchange, websocket
from support.client import request
from support.processes import until

UPGRADE = [
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
]


def head(*headers, status=200):
    return {"type": "http.response.start", "status": status, "headers": headers}


def body(data=b"", more=False):
    return {"type": "http.response.body", "body": data, "more_body": more}


def sending(*events):
    async def app(scope, receive, send):
        assert scope["type"] != "lifespan"
        for event in events:
            await send(event)

    return app


@pytest.fixture
def serve(start):
    return lambda app, **settings: start(app, asgi=True, **settings)


async def test_scope_and_lifespan_state(serve):
    scopes = []

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            scope["state"]["pool"] = "shared"
            for _ in range(2):
                await send({"type": f"{(await receive())['type']}.complete"})
            return
        scopes.append(scope | {"state": dict(scope["state"])})
        scope["state"]["mine"] = True
        await sending(head(), body())(scope, receive, send)

    server = await serve(app, root_path="/api")
    client = await server.connect()
    await client.ask("/caf%C3%A9%2Fx?q=%20", headers=["X-A: 1 ", "x-a: 2"])
    await client.ask("http://other:81/b?c")
    assert scopes[0] == {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "GET",
        "scheme": "http",
        "path": "/api/café/x",
        "raw_path": b"/api/caf%C3%A9%2Fx",
        "query_string": b"q=%20",
        "root_path": "/api",
        "headers": [(b"host", b"test"), (b"x-a", b"1"), (b"x-a", b"2")],
        "client": client.writer.get_extra_info("sockname"),
        "server": ("127.0.0.1", server.port),
        "state": {"pool": "shared"},
    }
    facts = [scopes[1][key] for key in ("path", "query_string", "headers", "state")]
    assert facts == ["/api/b", b"c", [(b"host", b"other:81")], {"pool": "shared"}]


async def test_lifespan_that_fails_takes_no_traffic(serve):
    async def reports(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.failed", "message": "no database"})

    async def raises(scope, receive, send):
        await receive()
        raise KeyError("no database")

    for app, error in ((reports, StartError), (raises, KeyError)):
        with pytest.raises(error, match="no database"):
            await serve(app)


LENGTH = (b"content-length", b"4")
FAULTS = {
    "nothing": [],
    "body first": [body(b"x")],
    "two heads": [head(LENGTH), head(LENGTH)],
    "no body": [head(LENGTH)],
    "too much": [head(LENGTH), body(b"12345")],
    "too little": [head(LENGTH), body(b"123")],
    "text": [head(LENGTH), body("1234")],
    "status": [head(status="200")],
    "two lengths": [head(LENGTH, LENGTH)],
    "line break": [head((b"x", b"a\r\nSet-Cookie: b"))],
    "in a name": [head((b"x: a\r\ny", b"b"))],
}


@pytest.mark.parametrize("name", FAULTS)
async def test_fault_before_the_response_gives_500(serve, caplog, name):
    client = await (await serve(sending(*FAULTS[name]))).connect()
    assert (await client.ask()).status == 500
    assert await client.rest() == b""
    assert "GET '/'" in caplog.text


@pytest.mark.parametrize(
    "events",
    [
        [head(LENGTH), body(b"12", True), body(b"345")],
        [head(LENGTH), body(b"12", True), body(b"3")],
        [head(), body(b"12", True)],
    ],
)
async def test_fault_during_the_response_never_looks_complete(serve, caplog, events):
    client = await (await serve(sending(*events))).connect()
    client.send(request() * 2)
    with pytest.raises(asyncio.IncompleteReadError):
        await client.response()
    assert "GET '/'" in caplog.text


async def test_message_after_the_response_cannot_corrupt_the_next(serve, caplog):
    client = await (await serve(sending(head(), body(b"one"), body(b"late")))).connect()
    assert [(await client.ask()).body for _ in range(2)] == [b"one"] * 2
    assert "out of order" in caplog.text


async def test_responses_without_a_body_and_without_chunks(serve):
    client = await (await serve(sending(head(), body(b"a", True), body(b"b")))).connect()
    client.send(request(method="HEAD") + request() + b"GET / HTTP/1.0\r\n\r\n")
    assert (await client.head()).status == 200
    assert (await client.response()).body == b"ab"
    await client.head()
    assert await client.rest() == b"ab"


async def test_disconnect_is_reported_and_half_a_body_is_never_whole(serve):
    events = []

    async def app(scope, receive, send):
        assert scope["type"] == "http"
        while not events or events[-1]["type"] != "http.disconnect":
            events.append(await receive())

    client = await (await serve(app)).connect()
    client.send(request("/", "POST", b"abc")[:-1])
    await until(lambda: events)
    await client.close()
    await until(lambda: len(events) == 2)
    assert events == [
        {"type": "http.request", "body": b"ab", "more_body": True},
        {"type": "http.disconnect"},
    ]


async def test_background_work_frees_the_connection_and_holds_a_drain(serve):
    release, finished = asyncio.Event(), []

    async def app(scope, receive, send):
        await sending(head(), body(b"ok"))(scope, receive, send)
        await release.wait()
        finished.append(True)

    server = await serve(app)
    client = await server.connect()
    assert [(await client.ask()).body for _ in range(2)] == [b"ok"] * 2
    drain = server.drain()
    assert await client.rest() == b""
    assert not (await asyncio.wait([drain], timeout=0.1))[0]
    release.set()
    await drain
    assert finished == [True, True]


async def test_slow_reader_holds_a_stream_back(serve):
    client, connection = await (
        await serve(sending(head(), *[body(bytes(100_000), True)] * 500, body()))
    ).pair()
    client.writer.transport.pause_reading()
    client.send(request())
    await until(lambda: connection.writing_paused)
    assert connection.transport.get_write_buffer_size() < 200_000
    client.writer.transport.resume_reading()
    await client.head()
    assert sum([len(await client.chunk()) for _ in range(501)]) == 50_000_000


@pytest.fixture
def farewells():
    return []


@pytest.fixture
def echo(farewells):
    async def echo(scope, receive, send):
        assert scope["type"] == "websocket"
        await receive()
        await send(
            {"type": "websocket.accept", "subprotocol": (scope["subprotocols"] or [None])[-1]}
        )
        while (event := await receive())["type"] == "websocket.receive":
            assert event.get("text") != "fail"
            await send(event | {"type": "websocket.send"})
        farewells.append(event["code"])

    return echo


@pytest.mark.parametrize("compress", [0, 15])
async def test_websocket(serve, echo, farewells, compress):
    url = f"http://127.0.0.1:{(await serve(echo)).port}"
    async with aiohttp.ClientSession() as session:
        client = await session.ws_connect(
            url, protocols=["a", "b"], compress=compress, max_msg_size=0
        )
        assert (client.protocol, bool(client.compress)) == ("b", bool(compress))
        for message in ("é", "", *("x" * n for n in (125, 126, 65_535, 65_536, 3_000_000))):
            await client.send_str(message)
            await client.send_bytes(message.encode())
            assert [(await client.receive()).data for _ in range(2)] == [message, message.encode()]
        await client.close(code=4000)
        await until(lambda: farewells == [4000])
        client = await session.ws_connect(url)
        await client.send_str("fail")
        assert (await client.receive()).data == 1011


def frame(first, payload):
    return bytes([first, 0x80 | len(payload), 0, 0, 0, 0]) + payload


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (frame(0x81, b"\xff"), 1007),
        (frame(0x83, b""), 1002),
        (frame(0x01, b"a") + frame(0x81, b"b"), 1002),  # Inside another message.
        (b"\x81\x01a", 1002),  # Not masked.
        (b"\x82\xff" + (2**30).to_bytes(8) + bytes(4), 1009),
    ],
)
async def test_bad_frame_closes_with_its_code(serve, echo, farewells, caplog, data, code):
    client, _ = await (await serve(echo)).pair(request(headers=UPGRADE))
    assert (await client.head()).status == 101
    client.send(frame(0x01, b"\xc3") + frame(0x89, b"") + frame(0x80, b"\xa9"))
    assert await client.reader.readexactly(6) == b"\x8a\x00\x81\x02\xc3\xa9"
    client.send(data)
    close = await client.rest()
    assert (close[0], int.from_bytes(close[2:4])) == (0x88, code)
    await until(lambda: farewells == [code])
    assert not caplog.text


async def test_every_split_of_frames_gives_the_same_messages(serve, echo):
    long = b"\x82\xfe\x00\x7e" + bytes(4) + b"x" * 126
    parts = frame(0x01, b"b") + frame(0x89, b"") + frame(0x80, b"c")
    data = frame(0x81, b"a") + parts + long + frame(0x82, b"")
    server = await serve(echo)
    for cut in range(len(data)):
        client, _ = await server.pair(request(headers=UPGRADE) + data[:cut])
        await client.head()
        client.send(data[cut:])
        echoes = (await client.reader.readexactly(141)).replace(b"\x8a\x00", b"")
        assert echoes == b"\x81\x01a\x81\x02bc\x82\x7e\x00\x7e" + b"x" * 126 + b"\x82\x00", cut
        await client.close()


async def test_headers_as_lists_or_a_generator_and_heads_that_repeat(serve):
    async def app(scope, receive, send):
        query = scope["query_string"]
        pairs = [(b"content-length", b"%d" % len(query)), (b"x", query[:1])]
        headers = {b"l": list(map(list, pairs)), b"g": iter(pairs)}.get(query[:1], pairs)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send(body(query))

    client = await (await serve(app)).connect()
    for query in ["l", "g", "gg", "a", "b", "aa"] * 2:
        response = await client.ask(f"/?{query}")
        assert (response.body.decode(), response.headers["x"]) == (query, query[0])


async def test_burst_of_parts_is_not_left_waiting_in_the_kernel(serve):
    async def app(scope, receive, send):
        await sending(head(), *[body(b"x", True)] * 20)(scope, receive, send)
        await asyncio.Event().wait()

    server = await serve(app)
    client = await server.connect()
    client.send(request())
    await client.head()
    assert [await client.chunk() for _ in range(20)] == [b"x"] * 20
    [connection] = server.host.connections
    assert not connection.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CORK)


async def test_silent_client_is_pinged_and_then_dropped(serve, echo, monkeypatch):
    monkeypatch.setattr(websocket, "PING_EVERY", 0.05)
    client, _ = await (await serve(echo)).pair(request(headers=UPGRADE))
    await client.head()
    assert (await client.rest()).startswith(b"\x89\x00\x88")


async def test_unread_messages_are_bounded_and_kept(serve):
    read, count = asyncio.Event(), []

    async def app(scope, receive, send):
        assert scope["type"] == "websocket"
        await send({"type": "websocket.accept"})
        await read.wait()
        while True:
            count.append(await receive())

    client, connection = await (await serve(app)).pair(request(headers=UPGRADE))
    await client.head()
    client.send(frame(0x82, b"x" * 100) * 20_000)
    await until(lambda: connection.body_paused)
    assert len(connection.exchange._inbox) < 2000
    read.set()
    await until(lambda: len(count) == 20_001)


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([{"type": "websocket.close"}], 403),
        ([e | {"type": f"websocket.{e['type']}"} for e in (head(status=401), body(b"no"))], 401),
        ([], 500),
    ],
)
async def test_websocket_can_be_denied(serve, events, status):
    server = await serve(sending(*events))
    assert (await (await server.connect()).ask(headers=UPGRADE)).status == status
    assert (await (await server.connect()).ask(headers=UPGRADE[:2])).status == 400


async def test_app_that_takes_the_lifespan_for_a_request_is_served(serve):
    async def naive(scope, receive, send):
        await receive()
        await send(head((b"Connection", b"keep-alive")))
        await send(body(b"ok"))

    response = await (await (await serve(naive)).connect()).ask(headers=["Connection: close"])
    assert (response.body, response.headers.getall("Connection")) == (b"ok", ["close"])


@pytest.mark.parametrize("parts", [1000, 10**9])
async def test_stream_to_a_client_that_left_ends_with_its_clean_up(serve, monkeypatch, parts):
    monkeypatch.setattr(exchange, "UNHEARD_LIMIT", 10 if parts == 1000 else 0.05)
    endings = []

    async def app(scope, receive, send):
        await sending(head())(scope, receive, send)
        try:
            for _ in range(parts):
                await send(body(bytes(100_000), True))
            endings.append("finished")
        except OSError:
            endings.append("stopped")

    client = await (await serve(app)).connect()
    client.send(request())
    await client.head()
    await client.close()
    assert await until(lambda: endings) == ["finished" if parts == 1000 else "stopped"]


@pytest.mark.parametrize("after", [b"\r\n", request()])
async def test_disconnect_is_reported_whatever_follows_the_request(serve, after):
    events = []

    async def app(scope, receive, send):
        assert scope["type"] == "http"
        events.extend([(await receive())["type"] for _ in range(2)])

    client, _ = await (await serve(app, body_timeout=0.1)).pair(request() + after)
    await client.close()
    assert await until(lambda: events) == ["http.request", "http.disconnect"]


async def test_pings_from_a_client_that_does_not_read_are_bounded(serve, echo):
    client, connection = await (await serve(echo)).pair(request(headers=UPGRADE))
    await client.head()
    client.writer.transport.pause_reading()
    client.send(frame(0x89, b"x" * 125) * 20_000)
    await client.writer.drain()
    assert connection.transport.get_write_buffer_size() < 20_000


async def test_ping_is_answered_behind_a_large_message(serve):
    large = {"type": "websocket.send", "bytes": bytes(5_000_000)}
    server = await serve(sending({"type": "websocket.accept"}, large))
    client, connection = await server.pair(request(headers=UPGRADE))
    client.writer.transport.pause_reading()
    await until(lambda: connection.writing_paused)
    client.send(frame(0x89, b"hi"))
    await until(lambda: connection.exchange._queued_pongs)
    client.writer.transport.resume_reading()
    assert (await client.rest())[-8:-4] == b"\x8a\x02hi"


async def test_slow_client_that_still_pings_gets_the_messages_before_a_close(serve, monkeypatch):
    monkeypatch.setattr(http, "WEBSOCKET_CLOSE_TIMEOUT", 0)
    message = {"type": "websocket.send", "bytes": bytes(60_000)}
    server = await serve(sending({"type": "websocket.accept"}, *[message] * 2), header_timeout=0.1)
    client, connection = await server.pair(request(headers=UPGRADE))
    client.writer.transport.pause_reading()
    await until(lambda: connection._delivery or not connection.transport)
    client.send(frame(0x89, b""))
    client.writer.transport.resume_reading()
    assert (await client.rest()).endswith(b"\x88\x02\x03\xe8")


async def test_messages_that_were_held_outlive_their_connection(serve):
    read, events = asyncio.Event(), []

    async def app(scope, receive, send):
        assert scope["type"] == "websocket"
        await send({"type": "websocket.accept"})
        await read.wait()
        events.extend([await receive() for _ in range(5002)])

    client, connection = await (await serve(app)).pair(request(headers=UPGRADE))
    await client.head()
    client.send(frame(0x82, b"x") * 5000 + frame(0x88, b"\x03\xe8"))
    await until(lambda: connection.body_paused)
    connection.transport.abort()
    await until(lambda: connection.transport is None)
    read.set()
    assert [event.get("code") for event in await until(lambda: events)] == [None] * 5001 + [1000]


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("counted", [True, False])
async def test_pathsend(serve, tmp_path, counted, caplog):
    content = os.urandom(6_000_000)

    async def app(scope, receive, send):
        assert "http.response.pathsend" in scope["extensions"]
        size, _, stated = scope["query_string"].partition(b"-")
        (path := tmp_path / size.decode()).write_bytes(content[: int(size)])
        await send(head(*[(b"content-length", stated or size)] * counted))
        await send({"type": "http.response.pathsend", "path": str(path)})

    server = await serve(app, pathsend=True)
    client = await server.connect()
    for size in (0, 10, 100_000, len(content)):
        client.send(request(f"/?{size}", "HEAD"))
        assert (await client.head()).status == 200
        assert (await client.ask(f"/?{size}")).body == content[:size]

    def download():  # uvloop's TLS client drops what it holds when the server closes.
        with server.connect_blocking() as sock:
            sock.sendall(request("/?5000000", headers=["Connection: close"]))
            with HTTPResponse(sock) as response:
                response.begin()
                return response.read()

    assert await asyncio.to_thread(download) == content[:5_000_000]
    leaving = await server.connect()
    leaving.send(request(f"/?{len(content)}"))
    await leaving.head()
    await leaving.close()
    await until(lambda: not server.host.work)
    assert not caplog.records
    if counted:  # A file that has changed since its length was stated.
        assert (await client.ask("/?200000-100000")).body == content[:100_000]
        with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await client.ask("/?100000-200000")
