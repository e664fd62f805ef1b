"""Workers that time the public calls of the bus and state when the primary asks them to."""

import asyncio
import time

from aiocluster import PRIMARY, bus, state

SMALL = {"user": 12345, "action": "update", "path": "/items/42", "ok": True}  # About 60 bytes.
NESTED = {"user": {"id": 12345}, "tags": ["update", "items"], "score": 0.5}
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


@bus.on("measure")
async def measure(message) -> float:
    order = message.data
    count, to, tasks = order["count"], order.get("to", PRIMARY), order.get("tasks", 1)
    data = SMALL | {"padding": "x" * order["size"]} if "size" in order else SMALL
    data = NESTED if order.get("nested") else data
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
    return await rate(count, lambda n: state.set(f"session:{n}", SMALL, ttl=order["ttl"]), tasks)
