"""Each worker counts for itself, and /stats gathers them all.

From a shell, `aiocluster gather stats` does the same.
"""

from collections import Counter

from aiohttp import web

import aiocluster

hits: Counter[str] = Counter()


@aiocluster.bus.on("stats")
def report(message: aiocluster.Message) -> dict:
    return dict(hits)


async def hello(request: web.Request) -> web.Response:
    hits["hello"] += 1
    return web.Response(text="Hello\n")


async def stats(request: web.Request) -> web.Response:
    results = await aiocluster.bus.gather("stats", timeout=2)
    replies = {id: reply for id, reply in results.items() if not isinstance(reply, Exception)}
    return web.json_response(
        {
            "total": sum(map(Counter, replies.values()), Counter()),
            "workers": replies,
            "silent": sorted(results.keys() - replies.keys()),
        }
    )


app = web.Application()
app.router.add_get("/", hello)
app.router.add_get("/stats", stats)

if __name__ == "__main__":
    aiocluster.serve(app)
