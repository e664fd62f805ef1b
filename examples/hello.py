"""The smallest cluster: `python examples/hello.py`, then `curl http://127.0.0.1:8000`."""

from aiohttp import web

import aiocluster


async def handler(request: web.Request) -> web.Response:
    return web.Response(text=f"Hello from worker {aiocluster.current_worker().id}\n")


aiocluster.serve(handler)
