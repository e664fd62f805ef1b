"""Whatever bytes come, and however they are split, requests end where h11 says, or are refused."""

import asyncio
import re
import socket
from itertools import pairwise

import h11
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from aiocluster._channel.scoreboard import new_slot
from aiocluster._engines.aiohttp import AiohttpEngine
from aiocluster._engines.asgi import AsgiEngine
from aiocluster._engines.base import Host
from aiocluster._engines.wire import Loop
from aiocluster._settings import Settings
from support.as_asgi import as_asgi

TRICKY = [
    *(b"\r", b"\n", b"\r\n", b"\r\n\r\n", b" ", b"\t", b"\0", b"\x0b", b":", b";", b",", b"\xff"),
    *(b"0", b"1", b"-", b"+", b"0x", b"0\r\n\r\n", b"GET /in HTTP/1.1\r\nHost: a\r\n\r\n"),
]
HEADERS = [
    *(b"Content-Length: 3", b"content-length: 0", b"Content-Length: 03 ", b"Host: b", b"X: y"),
    *(
        b"Transfer-Encoding: chunked",
        b"Transfer-Encoding: Chunked ",
        b"Transfer-Encoding: identity",
    ),
    *(b"Connection: keep-alive", b"Connection: close", b"Connection: upgrade", b"Upgrade: h2c"),
    *(b"Expect: 100-continue", b"Proxy-Connection: close"),
]
contents = st.lists(st.sampled_from([*TRICKY, b"abc"]), max_size=4).map(b"".join)


@st.composite
def requests(draw):
    method = draw(st.sampled_from([b"GET", b"POST", b"PUT", b"OPTIONS", b"DELETE"]))
    version = draw(st.sampled_from([b"1.1"] * 7 + [b"1.0"]))
    lines = [b"%b /%d HTTP/%b" % (method, draw(st.integers(0, 99)), version), b"Host: a"]
    lines += draw(st.lists(st.sampled_from(HEADERS), max_size=2))
    parts, body = draw(st.lists(contents.filter(bool), max_size=3)), b""
    if parts and draw(st.booleans()):
        lines.append(b"Transfer-Encoding: chunked")
        extension, trailer = (
            draw(st.sampled_from([b"", b";a=b"])),
            draw(st.sampled_from([b"", b"T: v\r\n"])),
        )
        body = b"".join(b"%x%b\r\n%b\r\n" % (len(part), extension, part) for part in parts)
        body += b"0\r\n%b\r\n" % trailer
    elif parts:
        lines.append(b"Content-Length: %d" % len(body := b"".join(parts)))
    return b"\r\n".join([*lines, b"", body])


@st.composite
def streams(draw):
    data = b"".join(draw(st.lists(requests(), min_size=1, max_size=4)))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data = (
            data[:at] + draw(st.sampled_from([b"", *TRICKY])) + data[at + draw(st.integers(0, 2)) :]
        )
    return data, sorted(draw(st.sets(st.integers(0, len(data)), max_size=6)))


def bodies_for_h11(data):
    """The bodies of the whole requests, and whether h11 read to the end without objection."""
    bodies = []
    while data := data.lstrip(b"\r\n"):
        parser, body = h11.Connection(h11.SERVER), b""
        parser.receive_data(data)
        try:
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    return bodies, True
                body += event.data if isinstance(event, h11.Data) else b""
        except h11.RemoteProtocolError:
            return bodies, False
        bodies.append(body)
        data = parser.trailing_data[0]
    return bodies, True


async def serve(engine, pieces):
    """The bodies that reached the app whole."""
    bodies = []

    async def handler(request):
        bodies.append(await request.read())
        return web.Response(text="ok")

    host = Host(Settings(), new_slot())
    engine = (
        AsgiEngine(as_asgi(handler), host) if engine == "asgi" else AiohttpEngine(handler, host)
    )
    ours, theirs = socket.socketpair()
    async with engine.running():
        with ours:
            engine.adopt(socket.SocketType(theirs.family, theirs.type, 0, theirs.detach()), "")
            [connection] = host.connections
            await connection.attaching
            for piece in filter(None, pieces):
                if connection.transport and not connection.transport.is_closing():
                    connection.data_received(piece)
                for _ in range(3 * len(re.findall(b"\n\r\n", piece)) + 3):
                    await asyncio.sleep(0)
            connection.abort()
            while host.connections or host.work:
                await asyncio.sleep(0)
    return bodies


@pytest.mark.parametrize("engine", ["aiohttp", "asgi"])
def test_splits_agree_with_each_other_and_with_h11(engine, caplog):
    @given(streams())
    def check(stream):
        data, cuts = stream
        whole = runner.run(serve(engine, [data]))
        pieces = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
        assert runner.run(serve(engine, pieces)) == whole
        expected, is_final = bodies_for_h11(data)
        assert whole[: len(expected)] == expected[: len(whole)]
        assert len(whole) <= len(expected) or not is_final
        assert "Traceback" not in caplog.text
        served.append(len(whole))

    served = []
    with asyncio.Runner(loop_factory=Loop) as runner:
        check()
    assert max(served) > 1
