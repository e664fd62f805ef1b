"""The HTTP/1.1 connection: framing, limits, timeouts, flow control and idleness."""

import asyncio
import contextvars
import gzip
import hashlib
import itertools
import os
import socket
import sys
import time
import tracemalloc

import pytest
from aiohttp import web

from aiocluster._channel.scoreboard import BEGUN
from aiocluster._engines import http
from aiocluster._engines.base import Activity
from support.client import request
from support.processes import until

MB = 1024 * 1024
POST = b"POST /echo HTTP/1.1\r\nHost: test\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE = ["Connection: close"]

marker = contextvars.ContextVar("marker", default="clean")


@pytest.fixture(params=["aiohttp", "asgi"])
def engine(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def tls(request):
    return request.param


only_plain = pytest.mark.parametrize("tls", [False])
only_aiohttp = pytest.mark.parametrize("engine", ["aiohttp"])  # ASGI leaves these to the app.


async def handler(request):
    match request.path:
        case "/echo":
            return web.Response(body=await request.read())
        case "/digest":
            digest = hashlib.sha256()
            async for chunk in request.content.iter_any():
                digest.update(chunk)
                await asyncio.sleep(0)
            return web.Response(text=digest.hexdigest())
        case "/sleep":
            await asyncio.sleep(float(request.query_string))
        case "/bytes":
            return web.Response(body=b"x" * int(request.query_string), content_type="a/b")
        case "/context":
            seen = marker.get()
            marker.set("dirty")
            return web.Response(text=seen)
    return web.Response(text=request.path)


async def settle(client, connection):
    """Until the connection has read all that was sent."""
    while connection.transport is None or connection.has_unread_bytes():
        await asyncio.sleep(0)


async def fill(client, data, most):
    """Send until the server stops reading, and return how much the network took."""
    sent = 0
    while sent < most:
        client.send(data)
        sent += len(data)
        try:
            await asyncio.wait_for(client.writer.drain(), 0.3)
        except TimeoutError:
            break
    return sent


REQUESTS = [
    (request("/one"), b"/one"),
    (request("/echo", "POST", b"a\r\n\r\nGET / HTTP/1.1"), b"a\r\n\r\nGET / HTTP/1.1"),
    (CHUNKED + b"5;x=y\r\n0\r\n\r\n\r\n1\r\n!\r\n0\r\nSum: 1\r\n\r\n", b"0\r\n\r\n!"),
    (request("/unread", "POST", request("/smuggled")), b"/unread"),
    (CHUNKED.replace(b"echo", b"skip") + b"2\r\nab\r\n0\r\n\r\n", b"/skip"),
    (request("/echo", "POST", b"kept", ["Connection: Upgrade", "Upgrade: h2c"]), b"kept"),
    (request("/declined", headers=["Connection: Upgrade", "Upgrade: tcp"]), b"/declined"),
    (b"\r\n" + request("/last"), b"/last"),
]


@only_plain
async def test_every_split_of_a_pipeline_gives_the_same_answers(start):
    server = await start(handler)
    data = b"".join(raw for raw, _ in REQUESTS)
    for cut in range(len(data)):
        client, connection = await server.pair(data[:cut])
        await settle(client, connection)
        client.send(data[cut:])
        bodies = [(await client.response()).body for _ in REQUESTS]
        assert bodies == [body for _, body in REQUESTS], cut
        await client.close()


@pytest.mark.parametrize(("raw", "body"), REQUESTS[:-1])
async def test_it_is_idle_exactly_between_requests(start, raw, body):
    client, connection = await (await start(handler)).pair()
    for _ in range(2):
        for at in range(len(raw) - 1):
            client.send(raw[at : at + 1])
            await settle(client, connection)
            await asyncio.sleep(0)
            assert connection.activity is Activity.WORK, at
        client.send(raw[-1:])
        assert (await client.response()).body == body
        await until(lambda: connection.activity is Activity.IDLE)


async def test_it_is_not_idle_with_part_of_the_next_request(start):
    client, connection = await (await start(handler)).pair(request() + b"G")
    await client.response()
    assert connection.activity is Activity.WORK


async def test_it_is_not_idle_until_the_response_is_written(start):
    client, connection = await (await start(handler)).pair()
    client.writer.transport.pause_reading()
    client.send(request(f"/bytes?{8 * MB}"))
    await until(lambda: connection.writing_paused)
    assert connection.activity is Activity.WORK
    client.writer.transport.resume_reading()
    assert len((await client.response()).body) == 8 * MB
    await until(lambda: connection.activity is Activity.IDLE)


BAD = {
    "garbage": (b"\x00\x01 what\r\n", 400),
    "tls": (b"\x16\x03\x01\x02\x00\x01", 400),
    "http2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
    "version 2": (b"GET / HTTP/2.0\r\nHost: a\r\n\r\n", 400),
    "version 0.9": (b"GET /\r\n\r\n", 400),
    "no host": (b"GET / HTTP/1.1\r\n\r\n", 400),
    "two hosts": (request(headers=["Host: other"]), 400),
    "bare LF": (b"GET / HTTP/1.1\nHost: a\n\n", 400),
    "bare LF in a header": (b"GET / HTTP/1.1\r\nHost: a\nX: y\r\n\r\n", 400),
    "bare LF at the end": (b"GET / HTTP/1.1\r\nHost: a\r\n\n", 400),
    "bare CR": (request(headers=["X: a\rY: b"]), 400),
    "folded": (request(headers=["X: a", " b"]), 400),
    "space before colon": (POST + b"Content-Length : 1\r\n\r\na", 400),
    "length and chunks": (
        POST + b"Content-Length: 5\r\n" + CHUNKED[len(POST) :] + b"0\r\n\r\n",
        400,
    ),
    "chunks and length": (CHUNKED[:-2] + b"Content-Length: 5\r\n\r\n0\r\n\r\n", 400),
    "empty coding": (POST + b"Transfer-Encoding: \r\nContent-Length: 1\r\n\r\na", 400),
    "equal lengths": (POST + b"Content-Length: 1\r\nContent-Length: 1\r\n\r\na", 400),
    "listed lengths": (POST + b"Content-Length: 1, 1\r\n\r\na", 400),
    "signed length": (POST + b"Content-Length: +1\r\n\r\na", 400),
    "huge length": (POST + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n", 400),
    "other coding": (POST + b"Transfer-Encoding: gzip\r\n\r\n", 400),
    "two codings": (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 400),
    "chunks in 1.0": (CHUNKED.replace(b"1.1", b"1.0") + b"0\r\n\r\n", 400),
    "chunk size": (CHUNKED + b"0x1\r\na\r\n0\r\n\r\n", 400),
    "chunk overrun": (CHUNKED + b"1\r\nab\r\n0\r\n\r\n", 400),
    "chunk bare LF": (CHUNKED + b"1\na\r\n0\r\n\r\n", 400),
    "trailer bare LF": (CHUNKED + b"0\r\nA: b\n\r\n", 400),
    "chunk extension": (CHUNKED + b"1;" + b"x" * 5000, 400),
    "connect with a body": (b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\na", 400),
    "bad target": (b"GET http://[ HTTP/1.1\r\nHost: a\r\n\r\n", 400),
    "long target": (request("/" + "a" * 9000), 414),
    "endless target": (b"GET /" + b"a" * 200_000, 414),
    "long header": (request(headers=["X: " + "a" * 9000]), 431),
    "many headers": (request(headers=[f"X{n}: y" for n in range(200)]), 431),
    "large head": (request(headers=[f"X{n}: {'y' * 8000}" for n in range(20)]), 431),
    "endless blanks": (b"GET / HTTP/1.1\r\nX:" + b" " * 200_000, 431),
    "trailers": (
        CHUNKED + b"0\r\n" + b"".join(b"A%d: %b\r\n" % (n, b"y" * 999) for n in range(20)),
        431,
    ),
}


@pytest.mark.parametrize("step", [7, 1_000_000])
@pytest.mark.parametrize("name", BAD)
async def test_bad_request_is_refused_and_closed(start, caplog, name, step):
    raw, status = BAD[name]
    step = max(step, len(raw) // 50)
    client, connection = await (await start(handler)).pair()
    assert (await client.ask()).status == 200
    for at in range(0, len(raw), step):
        client.send(raw[at : at + step])
        await settle(client, connection)
    response = await client.response()
    assert (response.status, response.headers["Connection"]) == (status, "close")
    assert await client.rest() == b""
    assert "Traceback" not in caplog.text


async def test_requests_ahead_of_a_bad_one_are_answered(start):
    client = await (await start(handler)).connect()
    client.send(request("/sleep?0.01") + request("/b") + b"nonsense\r\n\r\n" + request("/c"))
    assert [(await client.response()).status for _ in range(3)] == [200, 200, 400]
    assert await client.rest() == b""


async def test_refusal_reaches_a_client_that_is_still_sending(start):
    client = await (await start(handler)).connect()
    client.send(b"nonsense\r\n" + b"x" * 8 * MB)
    await client.writer.drain()
    assert (await client.response()).status == 400


async def test_trickled_head_gets_408(start):
    client, _ = await (await start(handler, header_timeout=0.2)).pair(b"GET / HTTP/1.1\r\nX: ")
    answer = asyncio.create_task(client.response())
    while not answer.done():
        client.send(b"a")
        await asyncio.wait([answer], timeout=0.02)
    assert answer.result().status == 408
    assert await client.rest() == b""


async def test_stalled_body_gets_408(start):
    client = await (await start(handler, body_timeout=0.1)).connect()
    client.send(request("/echo", "POST", b"abcdef")[:-1])
    assert (await client.response()).status == 408
    assert await client.rest() == b""


async def test_slow_handler_and_steady_body_meet_no_timeout(start):
    server = await start(handler, body_timeout=0.2, header_timeout=0.2, keepalive_timeout=0.2)
    client, _ = await server.pair(request("/sleep?0.6") + POST + b"Content-Length: 30\r\n\r\n")
    assert (await client.response()).status == 200
    for _ in range(30):
        client.send(b"a")
        await asyncio.sleep(0.02)
    assert (await client.response()).body == b"a" * 30


async def test_idle_and_silent_connections_are_closed(start):
    client, _ = await (await start(handler, keepalive_timeout=0.1)).pair(request())
    await client.response()
    assert await client.rest() == b""
    client, _ = await (await start(handler, header_timeout=0.1)).pair()
    assert await client.rest() == b""


async def test_reader_that_stops_is_dropped(start):
    server = await start(handler, body_timeout=0.1)
    client = await server.connect()
    client.writer.transport.pause_reading()
    client.send(request(f"/bytes?{32 * MB}"))
    await until(lambda: server.host.slot[BEGUN] and not server.host.connections)
    client.writer.transport.resume_reading()
    with pytest.raises(ConnectionResetError):
        await client.response()


async def test_slow_reader_that_makes_progress_is_kept(start):
    server = await start(handler, body_timeout=0.3)

    def read_slowly():
        with server.connect_blocking(4096) as sock:
            sock.sendall(request(f"/bytes?{32 * MB}"))
            for _ in range(50):
                assert sock.recv(8192)
                time.sleep(0.02)
            return len(server.host.connections)

    assert await asyncio.to_thread(read_slowly) == 1


async def test_pipelining_behind_a_slow_request_is_bounded_and_resumes(start):
    release = asyncio.Event()

    async def held(request):
        await release.wait()
        return web.Response(text="ok")

    client, connection = await (await start(held)).pair()
    batch = request(headers=["X: " + "a" * 900]) * 100
    sent = await fill(client, batch, 64 * MB)
    assert sent < 4 * MB
    assert len(connection._buffer) < MB
    release.set()
    for _ in range(sent // len(batch) * 100):
        assert (await client.response()).body == b"ok"


async def test_pipelining_without_reading_is_bounded(start):
    client, connection = await (await start(handler)).pair()
    client.writer.transport.pause_reading()
    assert await fill(client, request("/bytes?60000") * 1000, 64 * MB) < 4 * MB
    assert connection.transport.get_write_buffer_size() < MB


async def test_body_that_is_not_yet_read_is_bounded(start):
    client, _ = await (await start(handler)).pair()
    client.send(f"POST /sleep?60 HTTP/1.1\r\nHost: a\r\nContent-Length: {64 * MB}\r\n\r\n".encode())
    assert await fill(client, b"x" * 100_000, 64 * MB) < 4 * MB


@pytest.mark.parametrize("size", [100, 64 * MB])
async def test_unread_compressed_body_is_not_inflated(start, size):
    client = await (await start(handler)).connect()
    bomb = request("/unread", "POST", gzip.compress(bytes(size), 1), ["Content-Encoding: gzip"])
    tracemalloc.start()
    try:
        client.send(bomb + request("/next"))
        assert [(await client.response()).body for _ in range(2)] == [b"/unread", b"/next"]
        assert tracemalloc.get_traced_memory()[1] < 8 * MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("engine", "framing"),
    [*itertools.product(["aiohttp", "asgi"], ["length", "chunks"]), ("aiohttp", "gzip")],
)
async def test_large_bodies_arrive_whole_one_after_another(start, framing):
    client = await (await start(handler)).connect()
    body = bytes(range(256)) * 20_000
    raw = request("/digest", "POST", body)
    if framing == "gzip":
        raw = request("/digest", "POST", gzip.compress(body), ["Content-Encoding: gzip"])
    elif framing == "chunks":
        pieces = (b"64\r\n%b\r\n" % body[at : at + 100] for at in range(0, len(body), 100))
        raw = CHUNKED.replace(b"echo", b"digest") + b"".join(pieces) + b"0\r\n\r\n"
    client.send(raw * 2)
    for _ in range(2):
        assert (await client.response()).body.decode() == hashlib.sha256(body).hexdigest()


@only_aiohttp
async def test_body_that_cannot_be_decompressed_gets_400(start):
    client = await (await start(handler)).connect()
    response = await client.ask("/echo", "POST", b"not gzip", ["Content-Encoding: gzip"])
    assert response.status == 400


async def test_continue_is_sent_when_the_body_is_wanted(start):
    client = await (await start(handler)).connect()
    client.send(POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
    assert (await client.head()).status == 100
    client.send(b"hi")
    assert (await client.response()).body == b"hi"
    assert (await client.ask("/next")).body == b"/next"


async def test_unwanted_body_is_not_invited_and_cannot_misframe(start):
    client = await (await start(handler)).connect()
    client.send(
        b"POST /no HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n"
    )
    response = await client.response()
    assert (response.status, response.headers["Connection"]) == (200, "close")
    client.send(b"12345" + request("/smuggled"))
    assert await client.rest() == b""


async def test_each_request_has_its_own_context(start):
    client = await (await start(handler)).connect()
    client.send(request("/context") * 3)
    assert [(await client.response()).body for _ in range(3)] == [b"clean"] * 3


async def test_half_closed_client_gets_its_pipelined_answers(start):
    client, _ = await (await start(handler)).pair(request("/sleep?0.05") + request("/b") + b"GE")
    client.half_close()
    assert [(await client.response()).body for _ in range(2)] == [b"/sleep", b"/b"]
    assert await client.rest() == b""


async def test_half_closed_client_gets_the_last_answer_too(start):
    async def slow(request):
        await asyncio.sleep(0.02)
        return web.Response(body=await request.read())

    client, _ = await (await start(slow)).pair(request("/", "POST", b"a") * 3)
    client.half_close()
    assert [(await client.response()).body for _ in range(3)] == [b"a"] * 3
    assert await client.rest() == b""


async def test_answers_are_not_held_for_a_neighbour_that_waits(start):
    server = await start(handler)
    (quick, _), (slow, _) = await server.pair(request()), await server.pair(request())
    await asyncio.gather(quick.response(), slow.response())
    for first, second in ((quick, slow), (slow, quick)):
        first.send(request("/quick"))
        second.send(request("/sleep?0.01" if first is quick else "/sleep?60"))
        assert (await first.response()).body == b"/quick"
        if first is quick:
            await second.response()


@pytest.mark.parametrize(
    ("raw", "body"),
    [
        (request("/a", headers=CLOSE), b"/a"),
        (b"GET /a HTTP/1.0\r\n\r\n", b"/a"),
        (request("/sleep?0.2", headers=CLOSE), b"/sleep"),
        (request("/bytes?60000", headers=CLOSE), b"x" * 60000),
        (request(f"/bytes?{8 * MB}", headers=CLOSE), b"x" * 8 * MB),
        (request("/echo", "POST", b"y" * 150_000, CLOSE), b"y" * 150_000),
        (request("/a", headers=CLOSE) + request("/ignored"), b"/a"),
    ],
    ids=["close", "1.0", "slow", "medium", "large", "upload", "pipelined"],
)
async def test_connection_with_one_request(start, raw, body):
    client, _ = await (await start(handler, body_timeout=0.4)).pair(raw[:100_000])
    client.send(raw[100_000:])
    assert (await client.response()).body == body
    assert await client.rest() == b""


async def test_request_that_only_looks_like_the_last_one(start):
    first = request("/echo", "POST", b"Connection: close")
    client, _ = await (await start(handler)).pair(first + request("/b"))
    assert [(await client.response()).body for _ in range(2)] == [b"Connection: close", b"/b"]
    assert (await client.ask("/c")).body == b"/c"


@pytest.mark.parametrize("size", [100_000, 524_289, 600_000, 3 * MB])
@pytest.mark.parametrize("path", ["/at-once", "/sleep?0.05"])
async def test_connection_goes_on_after_an_unread_body(start, path, size):
    server = await start(handler)
    clients = [(await server.pair(request()))[0] for _ in range(20)]
    for client in clients:
        await client.response()
    for client in clients[::2]:  # Together, so that the early answers are held in the outbox.
        client.send(request(path, "POST", b"x" * size))
    for client in clients[1::2]:
        client.send(request("/sleep?0"))
    for client in clients:
        assert (await client.response()).status == 200
        assert (await client.ask("/next")).body == b"/next"


@only_plain
async def test_early_answer_waits_for_a_slow_upload_that_will_close(start, monkeypatch):
    monkeypatch.setattr(http, "CLOSE_TIMEOUT", 0)
    raw = request("/no", "POST", b"x" * 30, CLOSE)
    client, _ = await (await start(handler, header_timeout=0.04)).pair(raw[:-30])
    for _ in range(30):
        await asyncio.sleep(0.005)
        os.write(
            client.writer.get_extra_info("socket").fileno(), b"x"
        )  # Raises if we were cut off.
    assert (await client.response()).status == 200


async def test_descriptor_is_closed_only_once(start):
    """Or a thread that had opened a file in between would lose it."""
    client, connection = await (await start(handler)).pair(request())
    await client.response()
    assert type(connection.sock) is socket.socket  # The only kind that uvloop detaches.
    await client.close()
    await until(lambda: connection.sock.fileno() == -1)


@pytest.mark.parametrize("neighbours", [1, 20])
async def test_answer_is_not_held_for_handlers_that_block(start, neighbours):
    held = []

    async def blocking(request):
        if request.path == "/block":
            held.append(bool(server.host.outbox._responses))
            time.sleep(0.01)
        return web.Response(text="ok")

    server = await start(blocking)
    clients = [(await server.pair(request()))[0] for _ in range(neighbours + 1)]
    for path in ("/", "/block", "/block"):
        for client in clients:
            await client.response()
        held.clear()
        for client in clients:
            client.send(request(path))
    await asyncio.gather(*(client.response() for client in clients))
    assert held and not any(held)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Eager tasks came with Python 3.12.")
async def test_eager_task_factory(start):
    def eager(loop, coroutine, **options):
        return asyncio.Task(coroutine, loop=loop, **options | {"eager_start": True})

    asyncio.get_running_loop().set_task_factory(eager)
    client = await (await start(handler)).connect()
    client.send(request("/echo", "POST", b"a") * 2000)
    assert {(await client.response()).body for _ in range(2000)} == {b"a"}


@only_aiohttp
async def test_stand_in_transport_has_every_method(start):
    async def curious(request):
        transport = request.transport
        transport.set_write_buffer_limits(*transport.get_write_buffer_limits())
        facts = [transport.is_reading(), transport.can_write_eof(), transport.is_closing()]
        return web.json_response(facts)

    client, _ = await (await start(curious)).pair(request(headers=CLOSE))
    assert (await client.response()).json() == [True, True, False]


async def test_http_1_0_keep_alive(start):
    client = await (await start(handler)).connect()
    for _ in range(2):
        client.send(b"GET /a HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        assert (await client.response()).headers["Connection"] == "keep-alive"
