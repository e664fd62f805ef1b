"""What is compared. The first server of a row is ours; each other one gives a ratio."""

from collections.abc import Callable
from dataclasses import dataclass

from .measures import Cost, Recovery, Throughput
from .servers import Running, Server, aiocluster, granian, gunicorn, node, uvicorn


@dataclass(frozen=True)
class Row:
    title: str
    measure: Callable[[Running, int], float]  # With a `unit`.
    servers: list[Server]


# These run a bare hello world of their own, with no framework, where we run an Application.
OTHERS = [uvicorn(), granian("asgi"), granian("rsgi"), node()]
WITH_MIDDLEWARE = "aiohttp_app:app_with_middleware"
BOTH_CORES = {"workers": 2, "pinned": False}


def asgi_servers(module: str) -> list[Server]:
    return [aiocluster(f"{module}:asgi"), granian("asgi", module), uvicorn(f"{module}:asgi")]


ROWS = {
    "keep-alive": Row("Hello world, keep-alive", Throughput(), [aiocluster(), gunicorn(), *OTHERS]),
    "connect": Row(
        "Hello world, a new connection for each request",
        Throughput(keep_alive=False),
        [aiocluster(), gunicorn(), *OTHERS],
    ),
    "connect-cost": Row(
        "The same, by the server's CPU time",
        Cost(keep_alive=False),
        [aiocluster(), gunicorn()],
    ),
    "json": Row(
        "1 KB JSON POST with a path parameter and a query, each URL different",
        Throughput(script="orders.lua"),
        [aiocluster(), gunicorn()],
    ),
    "middleware": Row(
        "Keep-alive through a middleware that reads and sets a header",
        Throughput(),
        [aiocluster(WITH_MIDDLEWARE), gunicorn(WITH_MIDDLEWARE)],
    ),
    "file": Row("A 1 MB static file", Throughput("/static/1mb.bin"), [aiocluster(), gunicorn()]),
    "cpu": Row(
        "A CPU-bound handler",
        Throughput("/compute"),
        [aiocluster(name="2 workers", **BOTH_CORES), aiocluster(name="1 worker", pinned=False)],
    ),
    "asgi": Row("Bare ASGI, keep-alive", Throughput(), asgi_servers("asgi_app")),
    "asgi-connect": Row(
        "Bare ASGI, a new connection for each request",
        Throughput(keep_alive=False),
        asgi_servers("asgi_app"),
    ),
    "fastapi": Row("FastAPI hello world", Throughput(), asgi_servers("fastapi_app")),
    "recovery": Row(
        "From SIGKILL of both workers to the next answer",
        Recovery(),
        [aiocluster(**BOTH_CORES), gunicorn(flags="--preload", **BOTH_CORES)],
    ),
}
