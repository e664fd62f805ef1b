"""One chat room across every worker. Open http://127.0.0.1:8000 in two windows."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import WSCloseCode, WSMsgType, web

import aiocluster
from aiocluster import bus


async def page(request: web.Request) -> web.FileResponse:
    return web.FileResponse(Path(__file__).with_name("chat.html"))


async def room(request: web.Request) -> web.WebSocketResponse:
    websocket = web.WebSocketResponse(max_msg_size=4096, heartbeat=30)
    # Before the handshake, so that nothing said after the client has joined is missed.
    with bus.subscribe("chat", limit=1000) as messages:
        await websocket.prepare(request)
        forwarding = asyncio.create_task(forward(messages, websocket))
        try:
            async for frame in websocket:
                if frame.type is WSMsgType.TEXT:
                    await bus.broadcast("chat", frame.data)
        finally:
            forwarding.cancel()
    return websocket


async def forward(
    messages: AsyncIterator[aiocluster.Message], websocket: web.WebSocketResponse
) -> None:
    with contextlib.suppress(ConnectionError):
        try:
            async for message in messages:
                await websocket.send_json({"worker": message.sender, "text": message.data})
        except aiocluster.SubscriptionOverflowError:
            await websocket.close(code=WSCloseCode.TRY_AGAIN_LATER)


app = web.Application()
app.router.add_get("/", page)
app.router.add_get("/room", room)

if __name__ == "__main__":
    aiocluster.serve(app)
