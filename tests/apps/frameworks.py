"""The same routes on FastAPI, on Starlette behind its middleware, and on Django."""

import asyncio
import sys
import time
from pathlib import Path

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import FileResponse, JsonResponse, StreamingHttpResponse
from django.urls import path
from fastapi import BackgroundTasks, FastAPI, UploadFile, WebSocket
from fastapi.responses import StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import aiocluster


async def events():
    for number in range(3):
        await asyncio.sleep(0.01)
        yield f"data: {number}\n\n"


def count():
    return {"hits": aiocluster.state.sync.incr("hits"), "aiohttp": "aiohttp" in sys.modules}


fastapi = FastAPI()
fastapi.mount("/static", StaticFiles(directory=Path(__file__).parent))
fastapi.get("/count")(count)


@fastapi.get("/events")
async def stream():
    return StreamingResponse(events(), media_type="text/event-stream")


@fastapi.post("/upload")
async def upload(file: UploadFile):
    return {"size": len(await file.read())}


@fastapi.get("/later")
async def later(file: str, tasks: BackgroundTasks):
    tasks.add_task(lambda: time.sleep(0.6) or Path(file).touch())


@fastapi.websocket("/socket")
async def socket(websocket: WebSocket):
    await websocket.accept()
    async for text in websocket.iter_text():
        await websocket.send_text(text.upper())


async def starlette_upload(request):
    async with request.form() as form:
        return JSONResponse({"size": form["file"].size})


starlette = Starlette(
    routes=[
        Route("/count", lambda _: JSONResponse(count())),
        Route("/events", lambda _: StreamingResponse(events(), media_type="text/event-stream")),
        Route("/upload", starlette_upload, methods=["POST"]),
        Mount("/static", StaticFiles(directory=Path(__file__).parent)),
    ],
    middleware=[
        Middleware(GZipMiddleware),
        Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request)),
    ],
)

urlpatterns = [
    path("count", lambda _: JsonResponse(count())),
    path("events", lambda _: StreamingHttpResponse(events(), content_type="text/event-stream")),
    path("upload", lambda request: JsonResponse({"size": request.FILES["file"].size})),
    path("static/frameworks.py", lambda _: FileResponse(open(__file__, "rb"))),  # noqa: SIM115
]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test")
django = get_asgi_application()
