import asyncio
import contextlib
import ctypes
import gc
import os
import signal
import tempfile
import time

import aiohttp.connector
import pytest
from hypothesis import settings

from aiocluster._engines.wire import Loop
from aiocluster._os.descriptors import open_descriptors
from support.processes import descendants
from support.program import Program

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=20_000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "repeatable"))

PR_SET_CHILD_SUBREAPER = 36


def pytest_configure():
    # Orphans then come to us and not to init, so that no leak can hide.
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    # In a shell's background job it is ignored, which every program that we start would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in [
        name
        for name in os.environ
        if name.startswith(("AIOCLUSTER_", "WEB_CONC", "FORWARDED_", "KUBERNETES_", "NOTIFY_"))
    ]:
        del os.environ[name]
    # If aiodns is installed, each client session would close its descriptors later, in a thread.
    aiohttp.connector.DefaultResolver = aiohttp.ThreadedResolver
    tempfile.gettempdir()  # It is remembered, and must not be one test's own.
    Loop().close()  # libuv keeps a pipe from its first loop on.


def pytest_asyncio_loop_factories(item):
    """Engines run on a worker's loop. A primary runs on whichever loop its caller has."""
    if item.path.parent.name == "engine":
        return {"uvloop": Loop}
    return {"asyncio": asyncio.new_event_loop}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    item.descriptors_before = open_descriptors()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Every test fails on a process or a descriptor that it leaves behind."""
    result = yield
    deadline = time.monotonic() + 5
    while (left := descendants(os.getpid())) and time.monotonic() < deadline:
        time.sleep(0.01)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    assert not left, "processes were left running"
    if open_descriptors().items() - item.descriptors_before.items():
        gc.collect()
    assert not open_descriptors().items() - item.descriptors_before.items()
    return result


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """So that commands find only this test's clusters. Short, as a socket's path must be."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield


@pytest.fixture
async def launch(tmp_path):
    """Start a Python program in the test's own directory."""
    async with contextlib.AsyncExitStack() as stack:

        async def launch(*arguments, **options):
            return await stack.enter_async_context(
                Program(arguments, **{"cwd": tmp_path} | options)
            )

        yield launch
