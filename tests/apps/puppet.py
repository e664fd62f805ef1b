"""Workers that run whatever a test tells them to, so that it can act as an app would."""

import asyncio
import os
import textwrap
import time

import aiocluster
from aiocluster import bus, state

memory = {"running": 0, "most": 0, "heard": []}


@bus.on("run")
async def run(message):
    scope = {**globals(), "message": message, "me": aiocluster.current_worker()}
    scope |= {name: getattr(aiocluster, name) for name in aiocluster.__all__}
    exec(f"async def main():\n{textwrap.indent(textwrap.dedent(message.data), '    ')}", scope)
    return await scope["main"]()


@bus.on("echo")
def echo(message):
    return [aiocluster.current_worker().id, message.sender, message.data]


@bus.on("note")
def note(message):
    memory["heard"].append([message.sender, message.data])


@bus.on("job", concurrency=2)
async def job(message):
    memory["running"] += 1
    memory["most"] = max(memory["most"], memory["running"])
    try:
        await message.progress("begun")
        await asyncio.sleep(message.data[0])
        await state.incr("jobs")
    finally:
        memory["running"] -= 1
    return aiocluster.current_worker().id


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    return os.getpid()


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def raise_awkward():
    raise Awkward("cannot be unpickled", 2)


app = None
