"""`aiocluster.testing.local()`, as an app's own tests would use it."""

import asyncio
import threading

import pytest

import aiocluster
from aiocluster import ANY, PRIMARY, bus, state
from aiocluster._bus.worker import end
from aiocluster.testing import local


@pytest.fixture(autouse=True)
def handler(monkeypatch):
    monkeypatch.setattr(end.inbox, "handlers", {})

    @bus.on("double", concurrency=1)
    async def double(message):
        await message.progress("half")
        return message.data * 2


async def use_everything():
    reports = []
    assert await bus.request("double", 4, to=ANY, on_progress=reports.append) == 8
    assert (reports, await bus.gather("double", 1)) == (["half"], {1: 2})
    with bus.subscribe("chat") as messages:
        await bus.broadcast("chat", "hi")
        assert (await anext(messages)).sender == aiocluster.current_worker().id
    async with state.lock("a"):
        assert await aiocluster.offload(pow, 2, 5) == 32
    with pytest.raises(TypeError, match="not JSON"):
        await state.set("a", b"")
    return await state.incr("n", ttl=60)


async def test_async_form_starts_empty_each_time():
    for _ in range(2):
        async with local() as cluster:
            assert await use_everything() == 1
            cluster.primary.on("ask")(lambda message: "answer")
            assert await bus.request("ask", to=PRIMARY) == "answer"
            assert await asyncio.to_thread(state.sync.incr, "n") == 2
    for call in (state.get("n"), bus.send("a", to=1), aiocluster.offload(int)):
        with pytest.raises(aiocluster.NotInClusterError, match=r"testing\.local"):
            await call


def test_plain_form_serves_any_loop_and_any_thread():
    def add():
        for _ in range(50):
            with state.sync.lock("n"):
                state.sync.set("n", state.sync.get("n") + 1)

    async def add_on_a_loop():
        for _ in range(50):
            async with state.lock("n"):
                await state.set("n", await state.get("n") + 1)

    with local():
        assert [asyncio.run(use_everything()) for _ in range(2)] == [1, 2]
        (thread := threading.Thread(target=add)).start()
        asyncio.run(add_on_a_loop())
        thread.join()
        assert (state.sync.get("n"), bus.sync.request("double", 2, to=1)) == (102, 4)
        with pytest.raises(aiocluster.ClusterError, match="inside itself"), local():
            pass


async def test_plain_form_in_an_async_test():
    with local():
        assert await use_everything() == state.sync.get("n") == 1
