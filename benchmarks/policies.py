"""How evenly each policy and each peer spreads its load, and what that costs the primary."""

import argparse
import asyncio
import contextlib
import math
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median, quantiles

import uvloop

from tests.support.client import connect, fetch
from tests.support.program import POLICIES

from . import servers
from .figures import spread
from .measures import Throughput
from .servers import Running, Server, running

PLOT = Path(__file__).parents[1] / "docs/policies.svg"
CLIENTS = 64


def ours(policy: str, workers: int, pinned: bool = False) -> Server:
    flags = f"--policy {policy} --name bench-{policy}"
    return servers.aiocluster("policy_app:asgi", policy, flags, workers=workers, pinned=pinned)


def everyone(workers: int) -> list[Server]:
    how = {"workers": workers, "pinned": False}
    peers = [
        servers.node("node_policy.js", **how),
        servers.granian("asgi", "policy_app", **how),
        servers.uvicorn("policy_app:asgi", **how),
        servers.gunicorn("policy_app:app", **how),
    ]
    return [ours(policy, workers) for policy in POLICIES] + list(filter(servers.installed, peers))


def address(number: int) -> dict:
    """Each client has its own, or `sticky` would see only one."""
    return {"local_addr": (f"127.0.1.{number % 250 + 1}", 0)}


@contextlib.asynccontextmanager
async def keep_alive_load(port: int):
    """Gives a function for four workers' shares over the even share, the busiest first."""
    served_by = {}

    async def ask_on(number: int) -> None:
        async with connect(port, **address(number)) as client:
            while True:
                served_by[number] = (await client.ask()).body

    tasks = [asyncio.create_task(ask_on(number)) for number in range(CLIENTS)]
    while len(served_by) < CLIENTS:
        await asyncio.sleep(0.001)

    def shares() -> list[float]:
        counts = sorted(Counter(served_by.values()).values(), reverse=True)
        return [count / (CLIENTS / 4) for count in [*counts, 0, 0, 0][:4]]

    yield shares
    assert not any(task.done() for task in tasks), "A request failed, so the figure is void."
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def busiest(server: Running) -> float:
    async with keep_alive_load(server.port) as shares:
        return shares()[0]  # As they were accepted, before any could be moved.


async def p99_beside_a_block(server: Running) -> float:
    """One connection keeps one worker blocked. Quick requests come 200 a second, come what may."""

    async def quick(number: int) -> float:
        began = time.perf_counter()
        async with connect(server.port, **address(number)) as client:
            assert (await client.ask(headers=["Connection: close"])).status == 200
        return (time.perf_counter() - began) * 1000

    async def block() -> None:
        async with connect(server.port) as client:
            while True:
                await client.ask("/block")
                await asyncio.sleep(0.05)

    # The hard case: idle connections on the other worker make the blocked one look the better.
    async with contextlib.AsyncExitStack() as stack:
        blocker, requests = asyncio.create_task(block()), []
        await asyncio.sleep(0.02)
        for _ in range(4):
            await (await stack.enter_async_context(connect(server.port))).ask()
        for number in range(1000):
            requests.append(asyncio.create_task(quick(number)))
            await asyncio.sleep(0.005)
        blocker.cancel()
        return quantiles(await asyncio.gather(*requests), n=100)[-1]


async def scaling_up(server: Running) -> list[tuple[float, list[float]]]:
    """The shares, from the moment that `scale 4` is asked of two workers."""
    async with keep_alive_load(server.port) as shares:
        await asyncio.sleep(3)
        began, samples = time.monotonic(), []
        command = [sys.executable, "-m", "aiocluster", "scale", "4"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        scale = await asyncio.create_subprocess_exec(*command, cwd=servers.APPS, **quiet)
        while (elapsed := time.monotonic() - began) < 3:
            samples.append((elapsed, shares()))
            await asyncio.sleep(0.01)
        assert await scale.wait() == 0
    return samples


async def primary_cost(server: Running) -> float:
    """Microseconds of the primary's CPU for each connection, with its core kept full."""
    await fetch(server.port)
    schedstat = Path(f"/proc/{server.pid}/schedstat")
    before = int(schedstat.read_text().split()[0])
    connections = Throughput(keep_alive=False)._wrk(server, 2) * 2
    return (int(schedstat.read_text().split()[0]) - before) / 1000 / connections


def take(measure, contenders: list[Server], rounds: int) -> dict[str, list]:
    figures = {server.name: [] for server in contenders}
    for _ in range(rounds):
        for server in contenders:
            with running(server, {}) as started:
                time.sleep(0.5)
                figures[server.name].append(uvloop.run(measure(started)))
    return figures


def show(title: str, figures: dict[str, list[float]]) -> None:
    print(f"\n{title}")
    for name, values in figures.items():
        print(f"  {name:18}{spread(values, '.2f')}", flush=True)


def draw(shares: dict, tails: dict, curves: dict) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "policies", "font.size": 9}
    figure, (left, middle, right) = pyplot.subplots(1, 3, figsize=(11, 3), layout="constrained")
    for axes, figures, title in (
        (left, shares, "Busiest of 4 workers, over the even share"),
        (middle, tails, "p99 beside a blocked worker, ms"),
    ):
        colours = ["#2563eb" if name in POLICIES else "#9ca3af" for name in figures]
        bars = axes.barh(list(figures), [median(f) for f in figures.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_title(title)
    for name, [samples, *_] in curves.items():
        right.plot([at for at, _ in samples], [shares[0] for _, shares in samples], label=name)
    right.set(title="Busiest share after scaling from 2 to 4", xlabel="seconds", ylim=(0.9, None))
    right.legend()
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-policies ARGS=", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    shares = take(busiest, everyone(4), rounds)
    show("The busiest of 4 workers' share of 64 connections, over the even share", shares)
    tails = take(p99_beside_a_block, everyone(2), rounds)
    show("p99 of quick requests while one of 2 workers blocks for 200 ms at a time, ms", tails)
    curves = take(scaling_up, [ours("balanced", 2), ours("shared", 2)], rounds)
    until_even = {
        name: [
            next((at for at, s in run if s[0] <= 1.1 and s[-1] >= 0.9), math.inf) for run in runs
        ]
        for name, runs in curves.items()
    }
    show("Seconds from asking for 4 workers until the shares are within 10%", until_even)
    costs = take(primary_cost, [ours(policy, 2, pinned=True) for policy in POLICIES], rounds)
    show("The primary's CPU time for each new connection, µs", costs)
    draw(shares, tails, curves)


if __name__ == "__main__":
    main()
