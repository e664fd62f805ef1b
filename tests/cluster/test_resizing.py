"""Restarting, scaling and recycling."""

import asyncio
import contextlib

import pytest

import aiocluster
from aiocluster import WorkerDraining, WorkerExited, WorkerReady, WorkerStarted, serve
from aiocluster._os import memory
from support.client import connect, fetch
from support.release import worker_of, write_release
from support.traffic import Traffic

MIXED = {"busy": 2, "paced": 4, "idle": 8, "short": 2}


def indexes(cluster):
    return {id: worker.index for id, worker in cluster.workers.items()}


async def test_scaling_and_restarting_keep_indexes_and_clients(tmp_path):
    async with serve(write_release(tmp_path, 1), port=0, workers=2) as cluster:
        async with Traffic(cluster.port, **MIXED) as traffic:
            for workers in (4, 1, 3):
                await cluster.scale(workers)
                assert sorted(indexes(cluster).values()) == list(range(workers))
            before = indexes(cluster)
            await cluster.restart()
            assert before.keys().isdisjoint(cluster.workers)
            await cluster.reload()
            assert sorted(indexes(cluster).values()) == [0, 1, 2]
        assert (traffic.lost, traffic.closed) == ([], 0)


@pytest.mark.parametrize("workers", [0, -1, 10**9, 1.5, "many", None])
async def test_senseless_scale_is_refused(workers):
    async with serve(None, bind=[], workers=1) as cluster:
        with pytest.raises(aiocluster.SettingsError, match="from 1 to 1024"):
            await cluster.scale(workers)
        assert list(cluster.workers) == [1]


async def test_scale_beyond_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 10**6)
    async with serve(None, bind=[], workers=1) as cluster:
        with pytest.raises(aiocluster.SettingsError, match="not enough free memory"):
            await cluster.scale(1000)


async def test_failed_restart_or_scale_changes_nothing(tmp_path):
    app = write_release(tmp_path, 1, start="assert me.id < 3, 'no more'")
    async with serve(app, port=0, workers=2) as cluster:
        with pytest.raises(aiocluster.StartError, match="no more"):
            await cluster.restart()
        with pytest.raises(aiocluster.StartError, match="no more"):
            await cluster.scale(4)
        assert (list(cluster.workers), cluster._primary.supervisor.wanted) == ([1, 2], 2)


@pytest.mark.parametrize("asker", ["primary", "itself"])
async def test_one_worker_restarts_and_stops(tmp_path, asker):
    top = "aiocluster.bus.on('do')(lambda m: getattr(aiocluster.current_worker(), m.data)())"

    async def do(id, action):
        with cluster.events(WorkerExited) as exits:
            worker = cluster.workers[id]
            await (getattr(worker, action)() if asker == "primary" else worker.send("do", action))
            exited = await anext(exits)
        assert (exited.worker, exited.code, exited.expected) == (worker, 0, True)

    async with serve(write_release(tmp_path, 1, top=top), port=0, workers=3) as cluster:
        async with Traffic(cluster.port, **MIXED) as traffic:
            await do(2, "restart")
            assert indexes(cluster) == {1: 0, 4: 1, 3: 2}
            await do(1, "stop")
            assert indexes(cluster) == {4: 1, 3: 0}
            await do(4, "stop")
            assert (await fetch(cluster.port)).headers["Worker"] == "3 0"
            with pytest.raises(aiocluster.ClusterError, match="the last one"):
                await cluster.workers[3].stop()
        assert (traffic.lost, traffic.closed) == ([], 0)


async def test_recycling_after_every_ten_requests(tmp_path):
    async with serve(write_release(tmp_path, 1), port=0, workers=2, max_requests=10) as cluster:
        with cluster.events(WorkerExited) as exits:
            async with Traffic(cluster.port, **MIXED, uploads=1, pipelined=1) as traffic:
                reasons = {(await anext(exits)).reason for _ in range(40)}
        assert (reasons, traffic.lost, traffic.closed) == ({"max_requests"}, [], 0)


async def test_workers_that_age_together_go_one_at_a_time_replacement_first(tmp_path):
    async with serve(write_release(tmp_path, 1), port=0, workers=3, max_age="500ms") as cluster:
        with cluster.events(WorkerStarted, WorkerReady, WorkerDraining) as events:
            seen = [await anext(events) for _ in range(9)]
        assert list(map(type, seen)) == [WorkerStarted, WorkerReady, WorkerDraining] * 3
        assert {(event.worker.id, event.reason) for event in seen[2::3]} == {
            (n, "max_age") for n in (1, 2, 3)
        }


async def test_memory_cap_counts_only_a_workers_own_pages(tmp_path, caplog):
    app = write_release(
        tmp_path,
        1,
        top="SHARED, own = b'x' * 200_000_000, []",
        handle="request.path == '/grow' and own.append(b'x' * 100_000_000)",
    )
    async with (
        serve(app, port=0, workers=1, max_memory="80M") as cluster,
        connect(cluster.port) as client,
    ):
        with cluster.events(WorkerDraining) as events:
            with contextlib.suppress(TimeoutError):
                pytest.fail(str(await asyncio.wait_for(anext(events), 1.2)))
            assert "max_memory" not in caplog.text
            await client.ask("/grow")
            assert (await anext(events)).reason == "max_memory"
        await cluster._primary.until_drains_have_begun()
        assert worker_of(await client.ask()) == 2


async def test_memory_cap_below_a_fresh_worker_warns_and_does_not_loop(tmp_path, caplog):
    async with serve(write_release(tmp_path, 1), port=0, workers=2, max_memory="10k") as cluster:
        await fetch(cluster.port)
        await asyncio.sleep(1.3)  # Past the first check of memory.
        assert list(cluster.workers) == [1, 2]
    assert caplog.text.count("below a fresh worker's size") == 1
