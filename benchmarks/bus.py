"""The bus and the shared state, through their public calls, beside Node and Redis."""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import shutil
import subprocess
import time
from functools import partial

import redis.asyncio
import uvloop

import aiocluster
from aiocluster._os.memory import own_memory
from tests.support.client import connect
from tests.support.redis_server import RedisServer

from .apps.bus_app import NESTED, SMALL, rate
from .figures import report
from .servers import APPS


@contextlib.asynccontextmanager
async def cluster_of(workers: int, **settings):
    cluster = aiocluster.serve(f"{APPS}/bus_app.py:app", bind=[], workers=workers, **settings)
    cluster.bus.on("sink")(lambda message: None)
    cluster.bus.on("echo")(lambda message: message.data)
    async with cluster:
        yield cluster


async def ours(workers: int = 1, settings: dict | None = None, **order) -> float:
    async with cluster_of(workers, **settings or {}) as cluster:
        measure = partial(cluster.workers[1].request, "measure", timeout=120)
        await measure(order | {"count": order["count"] // 10})  # To warm it up.
        return await measure(order)


async def node(what: str, count: int, nested: bool = False) -> float:
    command = [
        "node",
        APPS / "node_bus.js",
        what,
        str(count),
        json.dumps(NESTED if nested else SMALL),
    ]
    return float(subprocess.check_output(command))


async def redis_py(count: int, tasks: int = 1, **_) -> float:
    async with RedisServer() as server, redis.asyncio.from_url(server.url) as client:
        await rate(count // 40, lambda _: client.incr("hits"), tasks)
        return await rate(count // 4, lambda _: client.incr("hits"), tasks)


async def ours_on_redis(count: int, **order) -> float:
    async with RedisServer() as server:
        return await ours(
            settings={"redis": server.url, "name": "bench"}, count=count // 4, **order
        )


PEERS = {"Node": (node, "node"), "redis.asyncio": (redis_py, "redis-server")}
PEERS["ours, with redis="] = (ours_on_redis, "redis-server")
ON_REDIS = ["redis.asyncio", "ours, with redis="]
MB = 2**20

ROWS = {
    "send": ("Small messages, worker to primary", {"what": "send", "count": 500_000}, ["Node"]),
    "nested": (
        "The same, nested and with a float",
        {"what": "send", "count": 500_000, "nested": True},
        ["Node"],
    ),
    "request": ("Request and reply, one at a time", {"what": "request", "count": 30_000}, ["Node"]),
    "incr": ("state.incr from one task", {"what": "incr", "count": 40_000}, ON_REDIS),
    "incr-64": (
        "state.incr from 64 tasks",
        {"what": "incr", "count": 200_000, "tasks": 64},
        ON_REDIS,
    ),
    "peer-send": (
        "Small messages, worker to worker",
        {"what": "send", "count": 300_000, "workers": 2, "to": 2},
        [],
    ),
    "peer-request": (
        "Request and reply, worker to worker",
        {"what": "request", "count": 15_000, "workers": 2, "to": 2},
        [],
    ),
    "any": (
        "Requests to ANY from 64 tasks",
        {"what": "request", "count": 30_000, "workers": 2, "to": aiocluster.ANY, "tasks": 64},
        [],
    ),
    "broadcast-2": (
        "Broadcasts to 2 workers",
        {"what": "broadcast", "count": 200_000, "workers": 2},
        [],
    ),
    "broadcast-16": (
        "Broadcasts to 16 workers",
        {"what": "broadcast", "count": 50_000, "workers": 16},
        [],
    ),
    "100k": (
        "100 KB messages, worker to worker",
        {"what": "send", "count": 3000, "workers": 2, "to": 2, "size": MB // 10},
        [],
    ),
    "1m": (
        "1 MB messages, worker to worker",
        {"what": "send", "count": 300, "workers": 2, "to": 2, "size": MB},
        [],
    ),
}


async def keys(count: int) -> None:
    """Write keys that expire together, and ask for status until they have."""
    async with cluster_of(1, control=(path := f"/tmp/aiocluster-bench-{os.getpid()}")) as cluster:
        before = peak = own_memory(os.getpid())
        order = {"what": "set", "count": count, "tasks": 64, "ttl": count / 100_000}
        writing = asyncio.create_task(cluster.workers[1].request("measure", order, timeout=300))
        slowest, store = 0.0, cluster._primary.switchboard.hub.backend
        while not writing.done() or store.size:
            began = time.perf_counter()
            async with connect(path) as client:
                client.send(b'{"command": "status"}\n')
                assert json.loads(await client.rest())["result"]
            slowest = max(slowest, time.perf_counter() - began)
            peak = max(peak, own_memory(os.getpid()))
            await asyncio.sleep(0.02)
    each, ms = (peak - before) / count, slowest * 1000
    print(
        f"  {count:,}: {writing.result():,.0f} a second, {each:.0f} bytes each; "
        f"status at worst {ms:.0f} ms"
    )


async def run(names: list[str], rounds: int) -> None:
    for name in names:
        if name == "keys":
            print("\nKeys with expiry, from writing them until they have expired")
            for count in (100_000, 1_000_000):
                await keys(count)
            continue
        title, order, peers = ROWS[name]
        runs = {"aiocluster": ours} | {p: PEERS[p][0] for p in peers if shutil.which(PEERS[p][1])}
        figures = {who: [] for who in runs}
        for number in range(rounds):
            for who in list(runs)[:: -1 if number % 2 else 1]:
                figures[who].append(await runs[who](**order))
        report(title, "a second", figures)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-bus ARGS=", description=__doc__)
    known = [*ROWS, "keys"]
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(known):
        parser.error(f"there is no row {unknown.pop()!r}")
    logging.getLogger("aiocluster").setLevel("ERROR")  # We know that 16 workers share two cores.
    uvloop.run(run(options.rows or known, options.rounds))


if __name__ == "__main__":
    main()
