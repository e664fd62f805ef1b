import asyncio

import aiocluster
from aiocluster import serve
from support.client import connect


async def shout(reader, writer):
    writer.write(b"worker %d\n" % aiocluster.current_worker().id)  # The server speaks first.
    try:
        while line := await reader.readline():
            assert line != b"fail\n"
            writer.write(line.upper())
            await writer.drain()
    except asyncio.CancelledError:
        writer.write(b"goodbye\n")
        raise


async def test_streams_on_tcp_and_unix_sockets_and_a_fault(tmp_path):
    async with serve(shout, bind=["127.0.0.1:0", f"unix:{tmp_path}/s"], workers=1) as cluster:
        assert cluster.url == f"tcp://127.0.0.1:{cluster.port}"
        for where, ending in ((cluster.port, b"fail\n"), (tmp_path / "s", b"")):
            async with connect(where) as client:
                assert await client.reader.readline() == b"worker 1\n"
                client.send(b"hello\n" * 50_000 + ending)
                client.writer.write_eof()
                assert await client.rest() == b"HELLO\n" * 50_000


async def test_stream_serves_on_in_a_drain_and_is_then_ended_cleanly():
    async with serve(shout, port=0, workers=1, linger_timeout=1.5) as cluster:
        async with connect(cluster.port) as old:
            assert await old.reader.readline() == b"worker 1\n"
            await cluster.restart()
            old.send(b"still here\n")
            async with connect(cluster.port) as new:
                assert await new.reader.readline() == b"worker 2\n"
            assert await old.rest() == b"STILL HERE\ngoodbye\n"
