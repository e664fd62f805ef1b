import contextlib

import pytest

from aiocluster import serve
from support.program import APPS
from support.redis_server import RedisServer
from support.required import require


@pytest.fixture
async def redis():
    require("redis-server")
    async with RedisServer() as server:
        yield server


@pytest.fixture
async def start():
    """Clusters of workers that do as they are told."""
    async with contextlib.AsyncExitStack() as stack:

        def start(app=f"{APPS}/puppet.py:app", **settings):
            defaults = {"bind": [], "workers": 2, "stop_timeout": 0.2}
            return stack.enter_async_context(serve(app, **defaults | settings))

        yield start


@pytest.fixture(params=["memory", "redis"])
def backend(request):
    """The settings for each back end. They must behave alike."""
    if request.param == "memory":
        return {}
    return {"redis": request.getfixturevalue("redis").url, "name": "test"}
