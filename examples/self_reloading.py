"""One file whose primary sends its workers commands, and reloads them when asked.

python examples/self_reloading.py
curl http://127.0.0.1:8000                  # then edit GREETING, and:
curl -X POST http://127.0.0.1:8000/reload   # A real service would ask who is calling.
"""

from aiohttp import web

import aiocluster

GREETING = "Hello"

config = {"audience": "world"}
routes = web.RouteTableDef()


@routes.get("/")
async def greet(request: web.Request) -> web.Response:
    generation = aiocluster.current_worker().generation
    return web.Response(text=f"{GREETING}, {config['audience']}, from generation {generation}\n")


@routes.post("/reload")
async def ask_for_reload(request: web.Request) -> web.Response:
    await aiocluster.bus.send("reload", to=aiocluster.PRIMARY)
    return web.Response(status=202, text="Reloading\n")


@aiocluster.bus.on("configure")
def configure(message: aiocluster.Message) -> None:
    config.update(message.data)


async def primary(cluster: aiocluster.Cluster) -> None:
    """Runs once, in the first process. A reload runs the file again only up to serve()."""

    @cluster.bus.on("reload")
    async def reload(message: aiocluster.Message) -> None:
        try:
            report = await cluster.reload()
            print(f"Generation {report.generation} took over in {report.duration:.2f} s")
        except aiocluster.ReloadError as error:
            print(f"Keeping the old code. {error.summary}")

    # As each one starts, so that the command is there before its first request.
    with cluster.events(aiocluster.WorkerStarted) as events:
        async for event in events:
            await event.worker.send("configure", {"audience": "everyone"})


app = web.Application()
app.add_routes(routes)
aiocluster.serve(app, workers=2, primary=primary)
