"""The bus, the state and offload(), through their public calls, each beside its peer."""

import argparse
import asyncio
import contextlib
import copy
import json
import logging
import os
import shutil
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import orjson
import redis.asyncio
import uvloop

import aiocluster
from aiocluster._os.memory import own_memory
from tests.support.client import connect
from tests.support.redis_server import RedisServer

from .apps.bus_app import hold, rate, rate_in_a_thread
from .figures import report
from .servers import APPS


@contextlib.asynccontextmanager
async def cluster_of(workers: int, **settings):
    cluster = aiocluster.serve(f"{APPS}/bus_app.py:app", bind=[], workers=workers, **settings)
    cluster.bus.on("sink")(lambda message: None)
    cluster.bus.on("echo")(lambda message: message.data)
    async with cluster:
        yield cluster


async def ours(order: dict, **settings) -> float:
    async with cluster_of(order["workers"], **settings) as cluster:
        measure = partial(cluster.workers[1].request, "measure", timeout=120)
        await measure(order | {"count": order["count"] // 10})  # To warm it up.
        return await measure(order)


async def ours_on_redis(order: dict) -> float:
    async with RedisServer() as server:
        return await ours(order, redis=server.url, name="bench")


async def node(order: dict) -> float:
    command = ["node", APPS / "node_bus.js"]
    return float(subprocess.check_output(command, input=json.dumps(order).encode()))


async def redis_py(order: dict) -> float:
    async with RedisServer() as server, redis.asyncio.from_url(server.url) as client:

        async def get(_: int) -> None:
            orjson.loads(await client.get("value"))

        calls = {
            "incr": lambda _: client.incr("hits"),
            "get": get,
            "set": lambda _: client.set("value", orjson.dumps(order["data"]), ex=60),
            "lock": lambda _: hold(client.lock("report", timeout=10, sleep=0.001)),
        }
        await calls["set"](0)
        if order["what"] == "thread":
            with redis.from_url(server.url) as blocking:
                return await rate_in_a_thread(order["count"], partial(blocking.incr, "hits"))
        await rate(order["count"] // 10, calls[order["what"]], order["tasks"])
        return await rate(order["count"], calls[order["what"]], order["tasks"])


async def process_pool(order: dict) -> float:
    with ProcessPoolExecutor(2) as pool:
        call = partial(asyncio.get_running_loop().run_in_executor, pool, copy.copy, order["data"])
        await rate(order["count"] // 10, lambda _: call(), order["tasks"])
        return await rate(order["count"], lambda _: call(), order["tasks"])


NODE = {"aiocluster": ours, "Node": node}
REDIS = {"aiocluster": ours, "redis-py": redis_py}
ON_REDIS = {"aiocluster": ours_on_redis, "redis-py": redis_py}
POOL = {"aiocluster": ours, "ProcessPoolExecutor": process_pool}
PROGRAMS = {node: "node", redis_py: "redis-server", ours_on_redis: "redis-server"}

SMALL = {"user": 12345, "action": "update", "path": "/items/42", "ok": True}  # About 60 bytes.
NESTED = {"user": {"id": 12345}, "tags": ["update", "items"], "score": 0.5}
RECORDS = [{"id": n, "name": f"Item {n}", "price": n / 8, "note": None} for n in range(1700)]
TEXT = {"text": "x" * 2**20}
TO_PEER = {"workers": 2, "to": 2}


def row(title: str, runs: dict, what: str, count: int, data: object = SMALL, **more) -> tuple:
    order = {"what": what, "count": count, "data": data}
    return title, runs, order | {"workers": 1, "to": aiocluster.PRIMARY, "tasks": 1} | more


ROWS = {
    "send": row("Small messages, worker to primary", NODE, "send", 400_000),
    "nested": row("The same, nested and with a float", NODE, "send", 400_000, NESTED),
    "request": row("Request and reply, one at a time", NODE, "request", 20_000),
    "peer-send": row("Small messages, worker to worker", NODE, "send", 150_000, **TO_PEER),
    "peer-request": row("Request and reply, worker to worker", NODE, "request", 10_000, **TO_PEER),
    "records": row("100 KB of records, worker to worker", NODE, "send", 500, RECORDS, **TO_PEER),
    "text": row("1 MB of text, worker to worker", NODE, "send", 200, TEXT, **TO_PEER),
    "broadcast-2": row("Broadcasts to 2 workers", NODE, "broadcast", 100_000, workers=2),
    "broadcast-16": row("Broadcasts to 16 workers", NODE, "broadcast", 20_000, workers=16),
    "any": row(
        "Requests to ANY from 64 tasks",
        {"aiocluster": ours},
        "request",
        30_000,
        workers=2,
        to=aiocluster.ANY,
        tasks=64,
    ),
    "offload": row("offload(), a small argument and result", POOL, "offload", 5000),
    "offload-text": row("offload(), 1 MB each way", POOL, "offload", 300, TEXT),
}
for prefix, where, runs in (("", "in memory", REDIS), ("redis-", "on Redis", ON_REDIS)):
    ROWS |= {
        f"{prefix}incr": row(f"incr {where}, from one task", runs, "incr", 12_000),
        f"{prefix}incr-64": row(f"incr {where}, from 64 tasks", runs, "incr", 40_000, tasks=64),
        f"{prefix}thread": row(f"incr {where}, from a thread", runs, "thread", 10_000),
        f"{prefix}get": row(f"get {where}, 100 KB of records", runs, "get", 1000, RECORDS),
        f"{prefix}set": row(f"set {where}, 100 KB of records", runs, "set", 1000, RECORDS),
        f"{prefix}lock": row(f"A free lock {where}", runs, "lock", 4000),
    }


async def keys(count: int) -> None:
    """Write keys that expire together, and ask for status until they have."""
    async with cluster_of(1, control=(path := f"/tmp/aiocluster-bench-{os.getpid()}")) as cluster:
        before = peak = own_memory(os.getpid())
        *_, order = row("", {}, "keys", count, tasks=64, ttl=count / 100_000)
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
        title, runs, order = ROWS[name]
        if missing := [
            p for run in runs.values() if not shutil.which(p := PROGRAMS.get(run, "sh"))
        ]:
            print(f"Leaving out {name}: {missing[0]} is not installed.")
            continue
        figures = {who: [] for who in runs}
        for number in range(rounds):
            for who in list(runs)[:: -1 if number % 2 else 1]:
                figures[who].append(await runs[who](order))
        report(title, "a second", figures)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-bus ARGS=", description=__doc__)
    known = [*ROWS, "keys"]
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(known):
        parser.error(f"there is no row {unknown.pop()!r}")
    logging.getLogger("aiocluster").setLevel("ERROR")  # We know that 16 workers share two cores.
    uvloop.run(run(options.rows or known, options.rounds))


if __name__ == "__main__":
    main()
