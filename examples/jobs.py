"""A pool of job workers with no listener. The primary hands out jobs and shows their progress."""

import asyncio

import aiocluster


@aiocluster.bus.on("convert", concurrency=1)  # One at a time in each worker. The rest wait.
async def convert(message: aiocluster.Message) -> dict:
    for percent in (25, 50, 75):
        await asyncio.sleep(0.05)
        await message.progress(percent)
    return {"file": f"{message.data}.webm", "worker": aiocluster.current_worker().id}


async def primary(cluster: aiocluster.Cluster) -> None:
    async def run(name: str) -> None:
        result = await cluster.bus.request(
            "convert", name, to=aiocluster.ANY, on_progress=lambda done: print(f"{name}: {done}%")
        )
        print(f"{name}: worker {result['worker']} made {result['file']}")

    await asyncio.gather(*(run(name) for name in ("intro", "demo", "talk", "outro")))
    await cluster.stop()


if __name__ == "__main__":
    aiocluster.serve(None, bind=[], workers=2, primary=primary)
