"""The streams engine at the ends of a connection."""

import asyncio
import socket
import ssl
import threading
import time

import pytest

from aiocluster._engines.streams import StreamsEngine
from aiocluster._engines.wire import reset_on_close
from support.certificates import AUTHORITY, TRUSTING
from support.processes import until

SIZE = 20_000_000

either_way = pytest.mark.parametrize("tls", [False, True])


@pytest.fixture
def engine():
    return StreamsEngine


async def flood(reader, writer):
    writer.write(bytes(SIZE))


@either_way
async def test_last_write_reaches_a_slow_reader(start):
    server = await start(flood, body_timeout=0.5)

    def read_slowly():  # Not on uvloop, whose TLS drops what it holds unread at the end.
        with server.connect_blocking() as sock, sock.makefile("rb") as file:
            return sum(time.sleep(0.02) or len(file.read(SIZE // 40)) for _ in range(41))

    assert await asyncio.to_thread(read_slowly) == SIZE


async def test_reader_that_stops_gets_a_reset_and_no_clean_end(start):
    server = await start(flood, body_timeout=0.1)
    client = await server.connect()
    await client.reader.readexactly(1)
    await until(lambda: not server.host.connections)
    with pytest.raises(ConnectionResetError):
        await client.rest()


async def test_writing_to_a_client_that_reset_is_a_connection_error(start):
    errors = []

    async def connected(reader, writer):
        writer.write(b"!")
        await until(writer.is_closing)
        await asyncio.sleep(0.01)
        try:
            writer.write(b"late")
            await writer.drain()
        except ConnectionError as error:
            errors.append(error)

    client = await (await start(connected)).connect()
    await client.reader.readexactly(1)
    reset_on_close(client.writer.get_extra_info("socket"))
    await client.close()
    assert await until(lambda: errors)


@either_way
async def test_client_that_half_closes_is_answered(start):
    async def connected(reader, writer):
        question = await reader.read()
        await asyncio.sleep(0.01)
        writer.write(question.upper())

    client, _ = await (await start(connected)).pair(b"hello")
    client.half_close()
    assert await client.rest() == b"HELLO"


async def test_starttls(start):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)

    async def connected(reader, writer):
        writer.write(b"!")
        await writer.start_tls(context)
        writer.write(b"secret")

    client, _ = await (await start(connected)).pair()
    await client.reader.readexactly(1)
    await client.writer.start_tls(TRUSTING, server_hostname="127.0.0.1")
    assert await client.rest() == b"secret"


async def test_last_bytes_after_start_tls_reach_a_slow_reader(start):
    context, returned = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), threading.Event()
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)

    async def connected(reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        writer.write(b"!")
        await writer.start_tls(context)
        writer.write(bytes(80_000))
        asyncio.get_running_loop().call_later(0.02, returned.set)

    def download():
        with server.connect_blocking(4096) as plain:
            plain.recv(1)
            with TRUSTING.wrap_socket(plain, server_hostname="127.0.0.1") as sock:
                returned.wait(20)
                return b"".join(iter(lambda: sock.recv(65536), b""))

    server = await start(connected)
    assert await asyncio.to_thread(download) == bytes(80_000)
