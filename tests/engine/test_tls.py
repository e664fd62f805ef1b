"""What is particular to TLS. test_http.py and test_draining.py run over it too."""

import asyncio
import contextlib
import os
import ssl

import aiohttp
import pytest
import trustme
from aiohttp import web

from aiocluster._engines.base import Activity
from support.certificates import AUTHORITY, TRUSTING, client_context
from support.client import connect, fetch, request
from support.processes import until


@pytest.fixture
def tls():
    return True


@pytest.fixture(params=["aiohttp", "asgi"])
def engine(request):
    return request.param


@pytest.fixture
def client_ca(tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    return tmp_path / "ca.pem"


async def scheme(request):
    return web.Response(text=f"{request.scheme} {request.clone().scheme}")


def client_hello():
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        TRUSTING.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="127.0.0.1").do_handshake()
    return outgoing.read()


async def test_scheme_is_https_unless_a_proxy_says_otherwise(start):
    client = await (await start(scheme, trusted_proxies=["127.0.0.1/32"])).connect()
    assert (await client.ask()).body == b"https https"
    assert (await client.ask(headers=["X-Forwarded-Proto: http"])).body == b"http http"


async def test_plain_http_and_garbage_cost_no_traceback(start, caplog):
    server = await start(scheme)
    response = await fetch(server.port)
    assert (response.status, response.body) == (400, b"400 Bad Request: this port speaks HTTPS\n")
    async with connect(server.port) as client:
        client.send(bytes(range(256)))
        await client.rest()
    client = await server.connect()
    await client.ask()
    os.write(client.writer.get_extra_info("socket").fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
    with contextlib.suppress(ssl.SSLError):
        await client.rest()
    await until(lambda: not server.host.connections)
    assert not caplog.text


@pytest.mark.parametrize("sent", [1, 100, None])
async def test_handshake_has_a_timeout(start, sent):
    server = await start(scheme, header_timeout=0.1)
    async with connect(server.port) as client:
        client.send(client_hello()[:sent])
        await client.rest()
    await until(lambda: not server.host.connections)


async def test_stop_waits_for_a_handshake_that_has_begun(start):
    server = await start(scheme)
    async with connect(server.port) as client:
        client.send(client_hello()[:100])
        await until(lambda: [c.activity for c in server.host.connections] == [Activity.WORK])
        drain = server.drain()
        assert not (await asyncio.wait([drain], timeout=0.5))[0]
    await drain


async def test_replaced_worker_says_close_and_lets_idle_connections_linger(start):
    server = await start(scheme, linger_timeout=1)
    late, idle = await server.connect(), await server.connect()
    await asyncio.gather(late.ask(), idle.ask())
    drain = server.drain(stopping=False)
    await asyncio.sleep(0.4)  # Longer than a stop would wait.
    assert (await late.ask()).headers["Connection"] == "close"
    assert await idle.rest() == b""
    await drain


@pytest.mark.parametrize("client_cert", ["required", "optional"])
async def test_client_certificates(start, client_ca, client_cert):
    server = await start(scheme, client_ca=client_ca, client_cert=client_cert)

    async def is_served(identity):
        with contextlib.suppress(OSError, EOFError):
            return bool(await fetch(server.port, ssl=client_context(identity)))
        return False

    assert await is_served(AUTHORITY.issue_cert("a.test"))
    assert await is_served(None) == (client_cert == "optional")
    assert not await is_served(trustme.CA().issue_cert("a.test"))


async def test_app_sees_the_clients_certificate(start, engine, client_ca):
    seen = []

    async def handler(request):
        seen.append(dict(request.transport.get_extra_info("peercert")["subject"][-1]))
        return web.Response()

    async def app(scope, receive, send):
        seen.append(scope["extensions"]["tls"])
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    asgi = engine == "asgi"
    server = await start(app if asgi else handler, asgi=asgi, client_ca=client_ca)
    identity = AUTHORITY.issue_cert(
        "a.test", common_name="a,O=admin", organization_name="b", organization_unit_name="c"
    )
    await fetch(server.port, ssl=client_context(identity))
    assert seen == [
        {
            "server_cert": None,
            "client_cert_chain": [identity.cert_chain_pems[0].bytes().decode()],
            "client_cert_name": r"CN=a\,O=admin,OU=c,O=b",
            "tls_version": 0x0304,
            "cipher_suite": 0x1302,
        }
        if asgi
        else {"commonName": "a,O=admin"}
    ]


@pytest.mark.parametrize("engine", ["aiohttp"])
async def test_file_is_encrypted_and_not_sent_by_the_kernel(start, tmp_path):
    (tmp_path / "file").write_bytes(content := bytes(range(256)) * 20_000)

    async def handler(request):
        return web.FileResponse(tmp_path / "file")

    client = await (await start(handler)).connect()
    client.send(request() * 2)
    assert [(await client.response()).body for _ in range(2)] == [content] * 2


@pytest.mark.parametrize("engine", ["asgi"])
async def test_websocket_scheme(start):
    async def app(scope, receive, send):
        assert scope["type"] == "websocket" and "tls" in scope["extensions"]
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": scope["scheme"]})

    async with aiohttp.ClientSession() as session:
        url = (await start(app, asgi=True)).url
        assert await (await session.ws_connect(url, ssl=TRUSTING)).receive_str() == "wss"
