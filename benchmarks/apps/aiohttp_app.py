"""The Applications that aiocluster and gunicorn both serve, unchanged."""

import os

from aiohttp import web

LARGE = bytes(10_000_000)
PART = bytes(1000)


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


async def log_in(request: web.Request) -> web.Response:
    response = web.Response(text=request.cookies["theme"])
    response.set_cookie("session", os.urandom(10).hex(), max_age=3600, httponly=True)
    return response


async def upload(request: web.Request) -> web.Response:
    size = 0
    async for part in request.content.iter_any():
        size += len(part)
    return web.json_response({"received": size})


async def download(request: web.Request) -> web.Response:
    return web.Response(body=LARGE)


async def stream(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse()
    await response.prepare(request)
    for _ in range(100):
        await response.write(PART)
    return response


async def echo(request: web.Request) -> web.WebSocketResponse:
    websocket = web.WebSocketResponse()
    await websocket.prepare(request)
    async for message in websocket:
        await websocket.send_str(message.data)
    return websocket


async def allow_origins(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Access-Control-Allow-Origin"] = "*"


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
    app.router.add_get("/login", log_in)
    app.router.add_post("/upload", upload)
    app.router.add_get("/download", download)
    app.router.add_get("/stream", stream)
    app.router.add_get("/ws", echo)
    app.router.add_static("/static", os.environ["BENCH_FILES"])
    api = web.Application()
    api.router.add_get("/items/{id}", hello)
    app.add_subapp("/api", api)
    return app


app = make()
app_with_middleware = make(tag)
app_with_signal = make()
app_with_signal.on_response_prepare.append(allow_origins)
