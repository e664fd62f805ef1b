"""Workers that time the public calls of the bus and state when the primary asks them to."""

import asyncio
import copy
import time

from aiocluster import bus, offload, state

app = None

bus.on("sink")(lambda message: None)
bus.on("echo")(lambda message: message.data)


async def rate(count: int, call, tasks: int = 1, then=None) -> float:
    async def work(start: int) -> None:
        for number in range(start, count, tasks):
            await call(number)

    began = time.perf_counter()
    await asyncio.gather(*map(work, range(tasks)))
    if then is not None:
        await then()  # Its reply follows them all, so they have been handled.
    return count / (time.perf_counter() - began)


async def rate_in_a_thread(count: int, call) -> float:
    began = time.perf_counter()
    await asyncio.to_thread(lambda: [call() for _ in range(count)])
    return count / (time.perf_counter() - began)


async def hold(lock) -> None:
    async with lock:
        pass


@bus.on("measure")
async def measure(message) -> float:
    order = message.data
    count, data, to, tasks = (order[name] for name in ("count", "data", "to", "tasks"))
    match order["what"]:
        case "send":
            arrived = lambda: bus.request("echo", to=to)  # noqa: E731
            return await rate(count, lambda _: bus.send("sink", data, to=to), then=arrived)
        case "request":
            return await rate(count, lambda _: bus.request("echo", data, to=to), tasks)
        case "broadcast":
            return await rate(
                count, lambda _: bus.broadcast("sink", data), then=lambda: bus.gather("echo")
            )
        case "incr":
            return await rate(count, lambda _: state.incr("hits"), tasks)
        case "thread":
            return await rate_in_a_thread(count, lambda: state.sync.incr("hits"))
        case "get":
            await state.set("value", data)
            return await rate(count, lambda _: state.get("value"), tasks)
        case "set":
            return await rate(count, lambda _: state.set("value", data, ttl=60), tasks)
        case "lock":
            return await rate(count, lambda _: hold(state.lock("report")), tasks)
        case "offload":
            return await rate(count, lambda _: offload(copy.copy, data), tasks)
    return await rate(count, lambda n: state.set(f"session:{n}", data, ttl=order["ttl"]), tasks)
