"""Each limit, strained by more than the processes are allowed to hold."""

import asyncio
import contextlib
import functools
import json
import resource
import signal
import zlib

import pytest

from support.client import connect, fetch, open_many, request
from support.processes import descriptor_count, until
from support.program import APPS, POLICIES, RUN, SAMPLE

CAP = 200 * 2**20
MEGABYTE = b"a" * 2**20
HUGE = [f"Content-Length: {2 * CAP}"]
CHUNKED = request("/read", "POST", headers=["Transfer-Encoding: chunked"])
UPGRADE = [
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Extensions: permessage-deflate",
]


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


@functools.cache
def bomb():
    """Raw deflate, of twice the cap."""
    packer = zlib.compressobj(wbits=-15)
    return (packer.compress(MEGABYTE) + packer.flush(zlib.Z_FULL_FLUSH)) * (2 * CAP // 2**20)


def frame(first, payload, length=None):
    return b"%c\xff%b\0\0\0\0%b" % (first, (length or len(payload)).to_bytes(8), payload)


async def flood(client, piece):
    """Returns whether the server stopped taking it."""
    try:
        for _ in range(2 * CAP // len(piece)):
            client.send(piece)
            await asyncio.wait_for(client.writer.drain(), 0.3)
    except TimeoutError:
        return True
    return False


@pytest.mark.parametrize("engine", ["aiohttp", "asgi"])
async def test_clients(launch, engine, tmp_path):
    flags = ("--port=0", "--workers=1", "--stop-timeout=0", "--admin=unix:a", "--control=c")
    program = await launch(*RUN, f"{APPS}/capped.py:{engine}", *flags, preexec_fn=capped)
    port = await program.serving()
    worker = (await fetch(port)).body

    async def is_refused(start, piece, answer, where=port):
        async with connect(where) as client:
            client.send(start + piece)
            assert answer in await client.rest()

    async def is_held_up(start, piece):
        async with connect(port) as client:
            client.send(start)
            assert await flood(client, piece)

    async def is_too_big(message):
        async with connect(port) as client:
            assert (await client.ask("/socket", headers=UPGRADE)).status == 101
            client.send(message)
            close = await client.reader.readexactly(4)
            assert (close[0], int.from_bytes(close[2:])) == (0x88, 1009)

    async def is_skipped():
        async with connect(port) as client:
            assert (await client.ask("/", "POST", headers=HUGE)).status == 200
            for _ in range(2 * CAP // 2**20):
                client.send(MEGABYTE)
                await client.writer.drain()
            assert (await client.ask()).status == 200

    async with connect(port) as slow_reader:
        slow_reader.send(request("/endless"))
        await asyncio.gather(
            is_refused(b"GET /", MEGABYTE, b"414 "),
            is_refused(b"GET / HTTP/1.1\r\nA: ", MEGABYTE, b"431 "),
            is_refused(b"GET / HTTP/1.1\r\n", b"A: b\r\n" * 100_000, b"431 "),
            is_refused(CHUNKED + b"1;", MEGABYTE, b"400 "),
            is_refused(CHUNKED + b"0\r\n", b"A: b\r\n" * 100_000, b"431 "),
            is_refused(b"GET /", MEGABYTE, b"431 ", str(tmp_path / "a")),
            is_refused(b"{", MEGABYTE, b"The line is over 65,536 bytes", str(tmp_path / "c")),
            is_held_up(request("/stuck"), request() * 30_000),
            is_held_up(request("/stuck", "POST", headers=HUGE), MEGABYTE),
            is_held_up(request("/socket?stuck", headers=UPGRADE), frame(0x82, MEGABYTE)),
            is_too_big(frame(0x82, b"a", 2 * CAP)),
            is_too_big(frame(0xC2, bomb())),
            is_too_big(frame(0x02, MEGABYTE) + frame(0x00, MEGABYTE) * 17),
            is_skipped(),
        )
    if engine == "aiohttp":
        await is_refused(
            request("/read", "POST", headers=[*HUGE, "Connection: close"]), MEGABYTE * 2, b"413 "
        )
        packed = await fetch(port, "/read", "POST", bomb(), ["Content-Encoding: deflate"])
        assert packed.status == 413
    assert (await fetch(port)).body == worker
    assert "MemoryError" not in program.output


async def test_bus_and_state(launch):
    program = await launch(f"{APPS}/capped.py", preexec_fn=capped)
    await until(lambda: program._process.poll() is not None, 90)
    assert json.loads((await program.says(r"\{.*\}"))[0]) == {
        "message": "ValueError",
        "values": "StateFullError",
        "send": "BusFullError",
        "jobs": "BusFullError",
        "listener": "SubscriptionOverflowError",
        "replaced": [[3, "missed messages"], [2, "missed messages"]],
    }
    assert "MemoryError" not in program.output


@pytest.mark.parametrize("policy", POLICIES)
async def test_stop_answers_those_who_were_waiting_for_a_descriptor(launch, policy):
    program = await launch(*RUN, f"{SAMPLE}:app", "--port=0", "--workers=1", f"--policy={policy}")
    port, [worker] = await program.serving(), program.workers
    async with contextlib.AsyncExitStack() as stack:
        await open_many(stack, port, 10)
        resource.prlimit(worker, resource.RLIMIT_NOFILE, (descriptor_count(worker),) * 2)
        waiting = [await stack.enter_async_context(connect(port)) for _ in range(40)]
        for client in waiting:
            client.send(request())
        await program.says("Too many open files")
        program.signal(signal.SIGTERM)
        assert {(await client.response()).status for client in waiting} == {200}
    assert await program.exit_code() == 0
