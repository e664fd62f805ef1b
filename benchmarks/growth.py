"""Whether time and memory grow faster than the work: each case at one size, and at ten times it."""

import argparse
import asyncio
import contextlib
import logging
import os
import re
import time
from functools import partial
from pathlib import Path
from statistics import median

import uvloop
from websockets.frames import Frame, Opcode

import aiocluster
from aiocluster._os.descriptors import raise_descriptor_limit
from aiocluster._os.memory import fair_share
from aiocluster._os.processes import cpu_seconds
from tests.support.client import connect, fetch, open_many, request
from tests.support.processes import descendants

from .servers import APPS

ENGINES = {"aiohttp": f"{APPS}/aiohttp_app.py:app", "ASGI": f"{APPS}/bodies_app.py:asgi"}
UPGRADE = [
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
]
MB = 10**6


def peak(pid: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def cluster_cpu() -> float:
    return sum(map(cpu_seconds, descendants(os.getpid())))


async def idle_share() -> float:
    before = cluster_cpu() + time.process_time()
    await asyncio.sleep(3)
    return (cluster_cpu() + time.process_time() - before) / 3 * 100


async def cost(cluster: aiocluster.Cluster, act, repeats: int) -> dict[str, float]:
    """The workers' CPU time for one act, and how far the first's memory rose at the most."""
    pid = cluster.workers[1].pid
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    memory, before = peak(pid), cluster_cpu()
    for _ in range(repeats):
        await act()
    return {"CPU ms": (cluster_cpu() - before) / repeats * 1000, "MB": (peak(pid) - memory) / MB}


async def http(make, repeats: int, app: str, size: int) -> dict[str, float]:
    data = make(size)

    async def exchange() -> None:
        client.send(data)
        for _ in range(data.count(b" HTTP/1.1\r\n")):
            assert (await client.response()).status == 200

    async with aiocluster.serve(app, port=0, workers=1) as cluster, connect(cluster.port) as client:
        await client.ask()
        return await cost(cluster, exchange, repeats)


def upload(size: int) -> bytes:
    return request("/upload", "POST", bytes(size))


def chunked(size: int) -> bytes:
    head = request("/upload", "POST", headers=["Transfer-Encoding: chunked"])
    return head + b"64\r\n%b\r\n" % bytes(100) * (size // 100) + b"0\r\n\r\n"


def headers(size: int) -> bytes:
    return request(headers=[f"X-Header-{n}: {'x' * 400}" for n in range(size)])


def pipeline(size: int) -> bytes:
    return request() * size


async def websocket(app: str, size: int) -> dict[str, float]:
    message = Frame(Opcode.TEXT, b"x" * size)
    question, answer = message.serialize(mask=True), message.serialize(mask=False)

    async def echo() -> None:
        client.send(question)
        assert await client.reader.readexactly(len(answer)) == answer

    async with aiocluster.serve(app, port=0, workers=1) as cluster, connect(cluster.port) as client:
        assert (await client.ask("/ws", headers=UPGRADE)).status == 101
        return await cost(cluster, echo, 50)


async def idle(app: str, size: int) -> dict[str, float]:
    cluster = aiocluster.serve(app, port=0, workers=1)
    async with cluster, contextlib.AsyncExitStack() as stack:
        opening = await cost(cluster, partial(open_many, stack, cluster.port, size), 1)
        return opening | {"idle % of a core": await idle_share()}


async def message(size: int) -> dict[str, float]:
    rows = [{"id": n, "name": "x" * 80} for n in range(size // 100)]
    async with aiocluster.serve(f"{APPS}/bus_app.py:app", bind=[], workers=1) as cluster:
        return await cost(cluster, partial(cluster.workers[1].request, "echo", rows), 20)


async def workers(size: int) -> dict[str, float]:
    async def ms(work) -> float:
        began = time.perf_counter()
        await work
        return (time.perf_counter() - began) * 1000

    cluster = aiocluster.serve(ENGINES["ASGI"], port=0, workers=size)
    figures = {"start ms": await ms(cluster.ready())}
    async with cluster:
        figures["MB"] = sum(map(fair_share, descendants(os.getpid()))) / MB
        figures["idle % of a core"] = await idle_share()
        figures["a lone connection, CPU ms"] = (
            await cost(cluster, partial(fetch, cluster.port), 500)
        )["CPU ms"]
        figures["status ms"] = median([await ms(cluster.status()) for _ in range(5)])
        figures["reload ms"] = await ms(cluster.reload())
        return figures | {"stop ms": await ms(cluster.stop())}


ON_EACH_ENGINE = {
    "idle": ("Idle connections on one worker", idle, 1000),
    "upload": ("An upload, bytes", partial(http, upload, 10), 10 * MB),
    "chunked": ("An upload in chunks of 100, bytes", partial(http, chunked, 5), MB),
    "headers": ("Headers of 400 bytes", partial(http, headers, 3000), 12),
    "pipeline": ("Pipelined requests", partial(http, pipeline, 3), 2000),
    "websocket": ("A WebSocket echo, bytes", websocket, 400_000),
}
CASES = {
    f"{name}-{engine.lower()}": (f"{title}, {engine}", partial(run, app), size, 10 * size)
    for name, (title, run, size) in ON_EACH_ENGINE.items()
    for engine, app in ENGINES.items()
} | {
    "message": ("A request and reply on the bus, bytes", message, MB, 10 * MB),
    "workers": ("Workers", workers, 8, 64),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-growth ARGS=", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    names = parser.parse_args().cases or CASES
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}")
    raise_descriptor_limit()
    os.environ["BENCH_FILES"] = str(APPS)
    logging.getLogger("aiocluster").setLevel("ERROR")  # We know that 64 workers share two cores.
    for title, run, *sizes in map(CASES.get, names):
        usual, large = (uvloop.run(run(size)) for size in sizes)
        print(f"\n{title}: {sizes[0]:,} and {sizes[1]:,}")
        for unit in usual:
            print(f"  {unit:28}{usual[unit]:10.3f}{large[unit]:10.3f}", flush=True)


if __name__ == "__main__":
    main()
