"""Says which process answered. /block holds its loop, and /last closes the connection."""

import os
import time

from aiohttp import web


def answer(path: str) -> bytes:
    if path == "/block":
        end = time.monotonic() + 0.2
        while time.monotonic() < end:
            pass
    return b"%d" % os.getpid()


async def asgi(scope, receive, send) -> None:
    if scope["type"] == "http":
        body = answer(scope["path"])
        headers = [(b"content-length", b"%d" % len(body))]
        if scope["path"] == "/last":
            headers.append((b"connection", b"close"))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


async def handler(request: web.Request) -> web.Response:
    return web.Response(body=answer(request.path))


app = web.Application()
app.router.add_get("/{path:.*}", handler)
