"""What clients notice of a reload: on each server in turn, and then on ours under harder tests."""

import argparse
import asyncio
import contextlib
import logging
import os
import resource
import shutil
import signal
import tempfile
import time
from pathlib import Path

import uvloop

import aiocluster
from tests.support.client import open_many
from tests.support.processes import gone, until
from tests.support.program import AS_ORDINARY_USER, POLICIES, RUN, Program
from tests.support.release import BROKEN, version_of, write_release
from tests.support.traffic import Traffic

from . import servers
from .figures import spread

TWO = {"workers": 2, "pinned": False}
SERVERS = [
    make(**TWO)
    for make in (
        servers.aiocluster,
        servers.gunicorn,
        servers.uvicorn,
        servers.granian,
        servers.node,
    )
]
MIXED = {"busy": 16, "paced": 16, "idle": 50, "short": 8, "uploads": 8, "pipelined": 2}


async def drill(server: servers.Server, directory: Path, *, broken: bool) -> Traffic:
    shutil.copytree(servers.APPS / "drill", directory, dirs_exist_ok=True)
    with servers.running(server, {}, directory) as running:
        await asyncio.sleep(1)
        async with Traffic(running.port, busy=48, idle=0 if broken else 50) as traffic:
            await asyncio.sleep(0.5)
            traffic.slowest = 0
            if broken:
                for file in directory.glob("*_app.*"):
                    file.write_text("this is not (code")
            for pause in [6] if broken else [2, 2, 2]:
                os.kill(running.pid, signal.SIGHUP)
                await asyncio.sleep(pause)
            if broken:
                traffic.abandon()  # A server that is down would never answer what is in flight.
    return traffic


async def peers(directory: Path, rounds: int) -> None:
    """Three SIGHUPs under 48 keep-alive POST clients, with 50 more idle; then a syntax error."""
    results = {server: [] for server in filter(servers.installed, SERVERS)}
    for _ in range(rounds):
        for server, runs in results.items():
            runs.append([await drill(server, directory, broken=broken) for broken in (False, True)])
    titles = ("lost", "idle usable of 50", "slowest, ms", "lost to bad code")
    print(f"  {'':16}" + "".join(f"{title:>24}" for title in titles))
    for server, runs in results.items():
        columns = (
            [len(good.lost) for good, _ in runs],
            [good.idle_usable for good, _ in runs],
            [good.slowest * 1000 for good, _ in runs],
            [len(bad.lost) for _, bad in runs],
        )
        print(f"  {server.name:16}" + "".join(f"{spread(column):>24}" for column in columns))


async def hundred(directory: Path, rounds: int) -> None:
    """100 reloads under busy, paced, idle, short, uploading and pipelining clients."""
    for policy in POLICIES:
        await _hundred_under(policy, directory)


async def _hundred_under(policy: str, directory: Path) -> None:
    ready_at = {}
    cluster = aiocluster.serve(write_release(directory, 0), port=0, workers=2, policy=policy)
    async with cluster, Traffic(cluster.port, **MIXED) as traffic:
        for version in range(1, 101):
            write_release(directory, version)
            with cluster.events(aiocluster.WorkerReady) as ready:
                reload = asyncio.create_task(cluster.reload())
                await anext(ready)
                ready_at[version] = time.monotonic()
            await reload
    lost = f"{len(traffic.lost)} lost, {traffic.closed} closed"
    print(f"  {policy}: {traffic.answered:,} answered, {lost}")
    # Zero if the old code answered nothing that was begun after the new workers were ready.
    delays = [max(traffic.last_sent[str(v - 1)] - at, 0) * 1000 for v, at in ready_at.items()]
    print(f"  from ready to the last request that reached old code: {spread(delays, '.1f')} ms")


async def failures(directory: Path, rounds: int) -> None:
    """Reloads onto code that fails, under the same clients."""
    for surge in ("all", 1):
        app = write_release(directory, "old")
        cluster = aiocluster.serve(app, port=0, workers=2, surge=surge, ready_timeout=3)
        async with cluster:
            for name, fault in BROKEN.items():
                write_release(directory, "new", **fault)
                async with Traffic(cluster.port, **MIXED) as traffic:
                    outcome = "RELOADED"
                    try:
                        await cluster.reload()
                    except aiocluster.ReloadError:
                        outcome = "refused"
                lost = f"{len(traffic.lost)} lost of {traffic.answered:,}"
                print(f"  surge={surge}, {name}: {outcome}, {lost}")


async def ten_thousand(directory: Path, rounds: int) -> None:
    """10,000 idle connections, as an ordinary user whose soft descriptor limit starts at 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    directory.chmod(0o755)
    times, usable = [], []
    async with contextlib.AsyncExitStack() as stack:
        program = Program(
            (*RUN, write_release(directory, 0), "--port=0", "--workers=2", "--control=off"),
            python=AS_ORDINARY_USER,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
            echo=False,
        )
        await stack.enter_async_context(program)
        clients = await open_many(stack, await program.serving(), 10_000)
        for version in range(1, rounds + 1):
            old = program.workers
            write_release(directory, version)
            program.signal(signal.SIGHUP)
            await until(lambda version=version: program.output.count("Reloaded") == version)
            began = time.monotonic()
            await gone(*old)
            times.append((time.monotonic() - began) * 1000)
            answers = await asyncio.gather(*(client.ask() for client in clients))
            usable.append(sum(version_of(answer) == str(version) for answer in answers))
    print(f"  usable on the new code: {spread(usable)}")
    print(f"  from ready until the old workers have exited: {spread(times)} ms")


PARTS = {part.__name__: part for part in (peers, hundred, failures, ten_thousand)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make drill ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    os.environ["QUIET_RELEASES"] = "1"
    logging.getLogger("aiocluster").addHandler(logging.NullHandler())  # Failures are meant.
    for name in options.parts or PARTS:
        print(f"\n{PARTS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            uvloop.run(PARTS[name](Path(directory), options.rounds))


if __name__ == "__main__":
    main()
