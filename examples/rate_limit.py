"""Ten requests a minute for each client, however they are spread over the workers."""

from aiohttp import web
from aiohttp.typedefs import Handler

import aiocluster

LIMIT, WINDOW = 10, 60


@web.middleware
async def rate_limit(request: web.Request, handler: Handler) -> web.StreamResponse:
    # The ttl starts with the first request, and later ones do not extend it.
    if await aiocluster.state.incr(f"requests:{request.remote}", ttl=WINDOW) > LIMIT:
        raise web.HTTPTooManyRequests(headers={"Retry-After": str(WINDOW)})
    return await handler(request)


async def hello(request: web.Request) -> web.Response:
    return web.Response(text="Hello\n")


app = web.Application(middlewares=[rate_limit])
app.router.add_get("/", hello)

if __name__ == "__main__":
    aiocluster.serve(app)
