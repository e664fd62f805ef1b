"""Real ASGI frameworks, in real workers."""

import io
from pathlib import Path

import aiohttp
import pytest

from aiocluster import serve
from support.client import fetch
from support.program import APPS


@pytest.mark.parametrize(
    ("name", "pathsend"),
    [("fastapi", False), ("starlette", False), ("starlette", True), ("django", False)],
)
async def test_threads_streams_uploads_and_files(name, pathsend):
    app = f"{APPS}/frameworks.py:{name}"
    async with serve(app, port=0, workers=2, pathsend=pathsend) as cluster:
        assert (await cluster.status())["preloaded"]
        assert (await fetch(cluster.port, "/count")).json() == {"hits": 1, "aiohttp": False}
        assert (await fetch(cluster.port, "/events")).body == b"data: 0\n\ndata: 1\n\ndata: 2\n\n"
        source = (await fetch(cluster.port, "/static/frameworks.py")).body
        assert source == (APPS / "frameworks.py").read_bytes()
        async with aiohttp.ClientSession(cluster.url) as session:
            response = await session.post("/upload", data={"file": io.BytesIO(bytes(10_000_000))})
            assert await response.json() == {"size": 10_000_000}
            assert await (await session.get("/static/frameworks.py")).read() == source  # With gzip.


async def test_fastapi_websockets_and_background_tasks_at_a_restart(tmp_path):
    async with serve(f"{APPS}/frameworks.py:fastapi", port=0, workers=1) as cluster:
        async with aiohttp.ClientSession(cluster.url) as session:
            websocket = await session.ws_connect("/socket")
            await websocket.send_str("hi")
            assert await websocket.receive_str() == "HI"
            assert (await fetch(cluster.port, f"/later?file={tmp_path}/done")).status == 200
            await cluster.restart()
            assert (await websocket.receive()).data == 1012
    assert (tmp_path / "done").exists()


async def test_example():
    example = Path(__file__).parents[2] / "examples/fastapi_app.py"
    async with serve(f"{example}:app", port=0, workers=2) as cluster:
        await fetch(cluster.port)
        assert (await fetch(cluster.port, "/visits")).json() == {"visits": 1}
