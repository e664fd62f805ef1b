"""A request ends in a reply or a named error, never in silence."""

import asyncio
import functools
import os
import signal

import pytest

import aiocluster
from aiocluster import ANY, PRIMARY, NoHandlerError, RemoteError, WorkerGoneError
from aiocluster._bus import credit
from aiocluster._os import memory
from support.processes import until


async def running(cluster):
    return list((await cluster.bus.gather("run", "return memory['running']")).values())


async def begun(cluster, *arguments, **options):
    """A request whose handler has reported progress."""
    event = asyncio.Event()
    task = asyncio.create_task(
        cluster.bus.request(*arguments, on_progress=lambda _: event.set(), **options)
    )
    await event.wait()
    return task


async def test_any_process_can_ask_any_other(start):
    cluster = await start()
    cluster.bus.on("echo")(lambda message: [PRIMARY, message.sender, message.data])
    for to in (PRIMARY, 1, 2):
        assert await cluster.bus.request("echo", "hi", to=to) == [to, PRIMARY, "hi"]
        asked = f"return await bus.request('echo', 'hi', to={to})"
        assert await cluster.workers[1].request("run", asked) == [to, 1, "hi"]


async def test_handler_can_ask_its_own_worker_and_its_caller(start):
    cluster = await start()
    back = "return await bus.request('echo', to=message.sender)"
    nested = f"return [await bus.request('run', {back!r}, to=to) for to in (1, 2)]"
    replies = await asyncio.gather(*(cluster.workers[1].request("run", nested) for _ in range(200)))
    assert replies == [[[1, 1, None], [1, 2, None]]] * 200


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise KeyError('missing\\udcff')", "KeyError: 'missing"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("return b'bytes'", "not JSON"),
        ("return 'x' * 20_000_000", "over the limit"),
    ],
)
async def test_handlers_fault_reaches_the_caller_and_ends_no_worker(start, source, words):
    cluster = await start(workers=1)
    with pytest.raises(RemoteError, match=words) as caught:
        await cluster.workers[1].request("run", source)
    assert caught.value.traceback.startswith("Traceback")
    for to in (1, ANY):
        with pytest.raises(NoHandlerError, match="'nothing' in worker 1"):
            await cluster.bus.request("nothing", to=to)
    assert await cluster.workers[1].request("echo") == [1, PRIMARY, None]


async def test_deepest_value_that_is_accepted_arrives(start):
    cluster, accepted = await start(), 0
    for depth in range(245, 260):
        value = functools.reduce(lambda inner, _: [inner], range(depth), 0)
        try:
            await cluster.state.set("deep", value)
            await cluster.bus.send("note", value, to=ANY)
            await cluster.bus.broadcast("note", value)
        except TypeError:
            continue
        accepted += 1
        assert await cluster.state.get("deep") == value
    assert 0 < accepted < 15
    assert await running(cluster) == [0, 0]


async def test_progress_is_reported_and_restarts_the_timeout(start):
    cluster, reports = await start(workers=1), []
    source = (
        "for n in range(30):\n await asyncio.sleep(0.05)\n await message.progress(n)\nreturn 'done'"
    )
    assert (
        await cluster.workers[1].request("run", source, timeout=1, on_progress=reports.append)
        == "done"
    )
    assert reports == list(range(30))


@pytest.mark.parametrize("to", [1, ANY])
async def test_timeout_and_cancellation_reach_the_handler(start, to):
    cluster = await start(workers=1)
    with pytest.raises(TimeoutError, match=r"'job'.* 0\.05 s"):
        await cluster.bus.request("job", [600], to=to, timeout=0.05)
    tasks = [await begun(cluster, "job", [600], to=to) for _ in range(2)]
    tasks.append(queued := asyncio.create_task(cluster.bus.request("job", [0], to=to)))
    await asyncio.sleep(0)
    queued.cancel()
    await asyncio.wait([queued])
    for task in tasks:
        task.cancel()

    async def none_is_running():
        return await running(cluster) == [0]

    await until(none_is_running)
    await cluster.bus.request("job", [0], to=to)
    assert await cluster.state.get("jobs") == 1  # The one that was queued never ran.


@pytest.mark.parametrize("to", [1, ANY])
async def test_death_of_the_receiver_fails_the_request(start, to):
    cluster = await start(workers=1)
    task = await begun(cluster, "job", [600], to=to)
    cluster.workers[1].kill()
    with pytest.raises(WorkerGoneError, match="worker 1"):
        await task
    assert await cluster.bus.request("job", [0], to=ANY) == 2  # It waits for the replacement.


async def test_death_of_the_caller_cancels_the_handler(start):
    cluster = await start()
    source = "await bus.request('job', [600], to=2, on_progress=message.progress)"
    task = await begun(cluster, "run", source, to=1)
    cluster.workers[1].kill()
    with pytest.raises(WorkerGoneError):
        await task
    assert (
        await cluster.workers[2].request("run", "await asyncio.sleep(0); return memory['running']")
        == 0
    )


async def test_gather_has_each_reply_or_exception(start):
    cluster = await start(workers=3)
    results = await cluster.bus.gather(
        "run", "await asyncio.sleep(600 * (me.id == 3)); return 1 / (me.id - 1)", timeout=1
    )
    assert {id: type(result) for id, result in results.items()} == {
        1: RemoteError,
        2: float,
        3: TimeoutError,
    }
    assert await cluster.workers[2].request("run", "return list(await bus.gather('echo'))") == [
        1,
        2,
        3,
    ]
    with pytest.raises(TypeError):
        await cluster.bus.gather("echo", b"")


async def test_any_waits_for_a_free_slot_and_passes_over_a_full_worker(start):
    cluster = await start()
    workers = await asyncio.gather(*(cluster.bus.request("job", [0.01], to=ANY) for _ in range(40)))
    assert set(workers) == {1, 2}
    assert await cluster.bus.gather("run", "return memory['most']") == {1: 2, 2: 2}
    held = [await begun(cluster, "job", [600], to=1) for _ in range(2)]
    assert set(
        await asyncio.gather(*(cluster.bus.request("job", [0], to=ANY) for _ in range(10)))
    ) == {2}
    for task in held:
        task.cancel()


async def test_any_prefers_the_least_busy(start):
    cluster = await start()
    task = await begun(cluster, "job", [600], to=1)
    assert {(await cluster.bus.request("echo", to=ANY))[0] for _ in range(10)} == {2}
    task.cancel()


async def test_no_job_is_lost_to_reloads(start):
    cluster, sent = await start(), 0
    changes = asyncio.gather(cluster.restart(), cluster.reload())
    while not changes.done():
        await cluster.bus.send("job", [0], to=ANY)
        await cluster.bus.request("job", [0], to=ANY)
        sent += 2
    await changes

    async def all_have_run():
        return await cluster.state.get("jobs") == sent

    await until(all_have_run)


async def test_work_at_a_stop_can_still_hand_out_jobs(start):
    cluster = await start(stop_timeout=20)
    source = """
        await message.progress()
        await me.draining.wait()
        return await bus.request('job', [0], to=ANY)
    """
    task = await begun(cluster, "run", source, to=2)
    await cluster.stop()
    assert await task == 2


async def test_steady_broadcasts_do_not_hold_a_drain(start):
    cluster = await start(workers=1)
    with cluster.events(aiocluster.WorkerExited) as exits:
        restart, exit = asyncio.create_task(cluster.restart()), asyncio.ensure_future(anext(exits))
        async with asyncio.timeout(20):
            while not exit.done():
                await cluster.bus.broadcast("run", "await asyncio.sleep(0.2)")
                await asyncio.sleep(0.01)
        await restart


async def test_full_receiver_makes_sends_raise_while_all_else_goes_on(start, monkeypatch):
    monkeypatch.setattr(credit, "FULL_TIMEOUT", 0.3)
    cluster = await start(workers=1)
    tasks = [await begun(cluster, "job", [600], to=1) for _ in range(2)]
    source = """
        await message.progress()
        await state.get('go')
        await asyncio.sleep(0.6)
        return await state.incr('n')
    """
    other = await begun(cluster, "run", source, to=1)
    with pytest.raises(aiocluster.BusFullError, match="worker 1"):
        for _ in range(100):
            await cluster.bus.send("job", [0, "x" * 100_000], to=1)
    assert await other == 1  # A state call and a reply.
    for task in tasks:  # And cancellations.
        task.cancel()
    monkeypatch.setattr(credit, "FULL_TIMEOUT", 20)
    assert await cluster.bus.request("job", [0], to=1) == 1


async def test_flood_arrives_whole_and_in_order(start):
    cluster = await start()
    flood = (
        "for n in range(100_000): await bus.send('note', n, to=2)\nawait bus.request('echo', to=2)"
    )
    await cluster.workers[1].request("run", flood)
    assert await cluster.workers[2].request(
        "run", "return memory['heard'] == [[1, n] for n in range(100_000)]"
    )


async def test_paused_worker_during_a_broadcast_of_200_megabytes(start, monkeypatch, caplog):
    monkeypatch.setattr(credit, "FULL_TIMEOUT", 1)
    cluster = await start(workers=3)
    paused = cluster.workers[3]
    await cluster.bus.gather("run", "bus.on('big')(lambda m: memory['heard'].append(m.data[0]))")
    os.kill(paused.pid, signal.SIGSTOP)
    before = peak = memory.own_memory(os.getpid())
    flood = "for n in range(200): await bus.broadcast('big', [n, 'x' * 1_000_000])"
    with cluster.events(aiocluster.WorkerDraining) as draining:
        sending = asyncio.create_task(cluster.workers[1].request("run", flood, timeout=60))
        while not sending.done():
            assert (await cluster.workers[2].request("echo"))[0] == 2
            peak = max(peak, memory.own_memory(os.getpid()))
            await asyncio.sleep(0.02)
        await sending
        event = await anext(draining)
    assert (event.worker, event.reason) == (paused, "missed messages")
    paused.kill()
    assert await cluster.workers[2].request("run", "return memory['heard']") == list(range(200))
    assert peak - before < 60 * 2**20
    assert "Worker 3 has missed messages" in caplog.text


async def test_threads_use_the_sync_calls(start):
    cluster = await start(workers=1)
    source = """
        def in_a_thread():
            bus.sync.broadcast("note", 1)
            bus.sync.send("note", 2, to=1)
            return [bus.sync.request("echo", to=ANY), len(bus.sync.gather("echo")), memory["heard"]]
        return await asyncio.to_thread(in_a_thread)
    """
    assert await cluster.workers[1].request("run", source) == [[1, 1, None], 1, [[1, 1], [1, 2]]]
    with pytest.raises(RuntimeError, match="for threads"):
        cluster.bus.sync.send("note", to=1)


async def test_async_call_from_another_threads_loop_is_refused(start):
    cluster = await start(workers=1)
    for call in (cluster.state.incr("n"), cluster.bus.send("note", to=1)):
        with pytest.raises(RuntimeError, match=r"state\.sync"):
            await asyncio.to_thread(asyncio.run, call)


@pytest.mark.parametrize("error", ["asyncio.CancelledError", "KeyboardInterrupt"])
async def test_no_exception_of_a_handler_loses_other_messages(start, error):
    cluster = await start(workers=1)
    await cluster.workers[1].request("run", f"@bus.on('bad')\ndef bad(_): raise {error}")
    for type in ("note", "bad", "note"):
        await cluster.bus.send(type, to=1)
    with pytest.raises((RemoteError, WorkerGoneError)):
        await cluster.workers[1].request("run", f"raise {error}")
    assert await cluster.workers[1].request("run", "return len(memory['heard'])") == 2


@pytest.mark.parametrize("to", [1, ANY])
async def test_requests_that_time_out_in_a_queue_give_their_credit_back(start, to):
    cluster = await start(workers=1)
    tasks = [await begun(cluster, "job", [600], to=1) for _ in range(2)]
    tasks.append(asyncio.create_task(cluster.bus.request("job", [0], to=to)))
    for _ in range(8):
        with pytest.raises(TimeoutError, match="'job'"):
            await cluster.bus.request("job", [0, "x" * 1_000_000], to=to, timeout=0.02)
    assert await cluster.bus.request("echo", to=to) == [1, PRIMARY, None]
    for task in tasks:
        task.cancel()


async def test_request_that_times_out_on_a_starting_worker_gives_its_credit_back(tmp_path):
    async def factory():
        while not (tmp_path / "go").exists():
            await asyncio.sleep(0.01)
        aiocluster.bus.on("echo")(lambda message: message.data)
        return lambda request: None

    cluster = aiocluster.serve(factory, bind=[], workers=1, interface="aiohttp")
    with cluster.events(aiocluster.WorkerStarted) as started:
        starting = asyncio.create_task(cluster.ready())
        worker = (await anext(started)).worker
    with pytest.raises(TimeoutError):
        await worker.request("echo", "x" * 5_000_000, timeout=0.3)
    (tmp_path / "go").touch()
    await starting
    async with cluster:
        assert await worker.request("echo", 1) == 1


async def test_listener_that_keeps_up_survives_a_burst(start):
    cluster = await start(workers=1)
    source = """
        with bus.subscribe("burst", limit=10) as messages:
            await message.progress()
            for _ in range(3000):
                last = await anext(messages)
            return last.data
    """
    listening = await begun(cluster, "run", source, to=1)
    for number in range(3000):
        await cluster.bus.broadcast("burst", number)
    assert await listening == 2999
