"""An app with metrics of its own, and ways of going wrong."""

import asyncio
import ctypes
import logging
import os
import re
import subprocess
import threading
import time

from aiohttp import web
from prometheus_client import Counter, Gauge, Histogram

import aiocluster

ORDERS = Counter("orders", "Orders.", ["kind"])
PRICES = Histogram("prices", "Prices.", buckets=[1, 10])
MOOD = Gauge("mood", "Mood.")


def guilty_of_sleeping(seconds):
    time.sleep(seconds)


def guilty_of_holding_the_gil():
    re.match("(a+)+b", "a" * 100)


def crash_deep_down(depth):
    return crash_deep_down(depth - 1) if depth else ctypes.string_at(0)


async def waits_for_ever():
    await asyncio.Event().wait()


async def handler(request):
    argument = request.query_string
    match request.path:
        case "/order":
            ORDERS.labels("book").inc()
            PRICES.observe(5)
            MOOD.set(7)
        case "/awkward":
            ORDERS.labels("caf\udce9").inc()
            Gauge("broken", "Broken.").set_function(lambda: 1 / 0)
            Gauge("last", "Last.").set_function(lambda: asyncio.run(asyncio.sleep(0, 5)))
        case "/c-sleep":
            return web.Response(text=str(ctypes.CDLL(None).sleep(2)))
        case "/together":
            await asyncio.sleep(0.5 - time.monotonic() % 0.5)
            guilty_of_sleeping(0.1)
        case "/many":
            for number in range(5000):
                ORDERS.labels(f"kind {number:040}").inc()
        case "/metrics":
            return web.Response(text=await aiocluster.metrics())
        case "/metrics-from-a-thread":
            return web.Response(text=await asyncio.to_thread(asyncio.run, aiocluster.metrics()))
        case "/sleep":
            guilty_of_sleeping(float(argument))
        case "/gil":
            guilty_of_holding_the_gil()
        case "/gil-in-a-thread":
            threading.Thread(target=guilty_of_holding_the_gil).start()
        case "/wait":
            await waits_for_ever()
        case "/segfault":
            crash_deep_down(80)
        case "/breakpoint":
            answer = "unchanged"
            breakpoint()
            return web.Response(text=answer)
        case "/raise":
            raise ValueError(request.query["text"])
        case "/log":
            logging.getLogger("shop").info("not shown")
            logging.getLogger("shop").warning(
                argument * 3900, extra={"order": 7, "rate": float("nan")}
            )
        case "/orphan":
            subprocess.call(["sh", "-c", "sleep 600 & exit 0"])
        case "/missing":
            raise web.HTTPNotFound
    return web.Response(text=str(os.getpid()))


if __name__ == "__main__":
    aiocluster.serve(handler, port=0, workers=1, hang_timeout=1)
