"""The primary sends its workers a JSON command, and they report back."""

from aiohttp import web

import aiocluster

config = {"greeting": "Hello"}


async def handler(request: web.Request) -> web.Response:
    return web.Response(text=f"{config['greeting']} from worker {aiocluster.current_worker().id}\n")


@aiocluster.bus.on("configure")
async def configure(message: aiocluster.Message) -> None:
    config.update(message.data)
    await aiocluster.bus.send("configured", config, to=message.sender)


async def primary(cluster: aiocluster.Cluster) -> None:
    @cluster.bus.on("configured")
    def configured(message: aiocluster.Message) -> None:
        print(f"Worker {message.sender} now says {message.data['greeting']!r}")

    # Each worker is told as it becomes ready, so replacements are told too.
    with cluster.events(aiocluster.WorkerReady) as events:
        async for event in events:
            await event.worker.send("configure", {"greeting": "Good day"})


aiocluster.serve(handler, workers=2, primary=primary)
