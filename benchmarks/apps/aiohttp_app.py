"""The Applications that aiocluster and gunicorn both serve, unchanged."""

import os

from aiohttp import web


async def hello(request: web.Request) -> web.Response:
    return web.Response(text="Hello, world!")


async def create_order(request: web.Request) -> web.Response:
    order = await request.json()
    return web.json_response(
        {
            "user": request.match_info["user"],
            "source": request.query["source"],
            "items": len(order["items"]),
        }
    )


async def compute(request: web.Request) -> web.Response:
    return web.Response(text=str(sum(number * number for number in range(100_000))))


@web.middleware
async def tag(request: web.Request, handler) -> web.StreamResponse:
    language = request.headers["Accept-Language"]
    response = await handler(request)
    response.headers["Content-Language"] = language[:2]
    return response


def make(*middlewares) -> web.Application:
    app = web.Application(middlewares=middlewares)
    app.router.add_get("/", hello)
    app.router.add_get("/compute", compute)
    app.router.add_post("/users/{user}/orders", create_order)
    app.router.add_static("/static", os.environ["BENCH_FILES"])
    return app


app = make()
app_with_middleware = make(tag)
