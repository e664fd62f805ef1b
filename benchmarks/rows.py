"""What is compared. The first server of a row is ours; each other one gives a ratio."""

from collections.abc import Callable
from dataclasses import dataclass

from .measures import Cost, Echoes, Idle, Launch, Memory, Recovery, Status, Throughput
from .servers import Running, Server, aiocluster, granian, gunicorn, node, uvicorn


@dataclass(frozen=True)
class Row:
    title: str
    measure: Callable[[Running, int], float]  # With a `unit`.
    servers: list[Server]


# These run a bare hello world of their own, with no framework, where we run an Application.
OTHERS = [uvicorn(), granian("asgi"), granian("rsgi"), node()]
BOTH_CORES = {"workers": 2, "pinned": False}


def asgi_servers(module: str, granian_flags: str = "--no-ws", **how) -> list[Server]:
    return [
        aiocluster(f"{module}:asgi", **how),
        granian("asgi", module, granian_flags, **how),
        uvicorn(f"{module}:asgi", **how),
    ]


def aiohttp_servers(app: str = "app", **how) -> list[Server]:
    return [aiocluster(f"aiohttp_app:{app}", **how), gunicorn(f"aiohttp_app:{app}", **how)]


def policies(*names: str, app: str = "asgi_app:asgi", pinned: bool = False) -> list[Server]:
    return [aiocluster(app, name, f"--policy {name}", workers=2, pinned=pinned) for name in names]


AIOHTTP, AIOHTTP_TLS = aiohttp_servers(), aiohttp_servers(tls=True)
BLOCKING = [Server("aiocluster", "-m forms blocking {port}"), gunicorn()]
ENTERED = [Server("aiocluster", "-m forms entered {port}"), gunicorn()]
STREAMS = [
    aiocluster("stream_app:connected"),
    Server("uvloop alone", "-m stream_app {port}"),
    node("node_stream.js"),
]
FILES = asgi_servers("files_app")
PATHSEND = [aiocluster("files_app:asgi", flags="--pathsend"), *FILES[1:]]
BODIES = asgi_servers("bodies_app")
ECHOES = asgi_servers("bodies_app", "--ws")
EIGHT = {"workers": 8, "pinned": False}
EIGHT_FASTAPI = [
    aiocluster("fastapi_app:asgi", **EIGHT),
    gunicorn("fastapi_app:asgi", "--preload", "asgi --asgi-loop uvloop", **EIGHT),
]

ROWS = {
    "keep-alive": Row("Hello world, keep-alive", Throughput(), [*AIOHTTP, *OTHERS]),
    "connect": Row(
        "Hello world, a new connection for each request",
        Throughput(keep_alive=False),
        [*AIOHTTP, *OTHERS],
    ),
    "connect-cost": Row(
        "The same, by the server's CPU time",
        Cost(keep_alive=False),
        AIOHTTP,
    ),
    "json": Row(
        "1 KB JSON POST with a path parameter and a query, each URL different",
        Throughput(script="orders.lua"),
        AIOHTTP,
    ),
    "middleware": Row(
        "Keep-alive through a middleware that reads and sets a header",
        Throughput(),
        aiohttp_servers("app_with_middleware"),
    ),
    "file": Row("A 1 MB static file", Throughput("/static/1mb.bin"), AIOHTTP),
    "small-file": Row("A 3 KB static file", Throughput("/static/3kb.bin"), AIOHTTP),
    "cookie": Row("Reading and setting a cookie", Throughput("/login"), AIOHTTP),
    "subapp": Row("A sub-application's route", Throughput("/api/items/7"), AIOHTTP),
    "signal": Row("With on_response_prepare", Throughput(), aiohttp_servers("app_with_signal")),
    "aiohttp-upload": Row(
        "A 10 MB upload", Throughput("/upload", script="upload.lua", connections=4), AIOHTTP
    ),
    "aiohttp-download": Row("A 10 MB download", Throughput("/download", connections=4), AIOHTTP),
    "aiohttp-stream": Row("A response in 100 parts of 1 KB", Throughput("/stream"), AIOHTTP),
    "aiohttp-websocket": Row("WebSocket echoes of 100 bytes", Echoes(100), AIOHTTP),
    "aiohttp-websocket-large": Row("WebSocket echoes of 60 KB", Echoes(60_000), AIOHTTP),
    "aiohttp-deflate": Row("Compressed echoes of 1 KB", Echoes(1000, "deflate"), AIOHTTP),
    "aiohttp-tls": Row("TLS, keep-alive", Throughput(), AIOHTTP_TLS),
    "aiohttp-tls-connect": Row("TLS, a handshake each", Throughput(keep_alive=False), AIOHTTP_TLS),
    "aiohttp-tls-file": Row("TLS, a 1 MB file", Throughput("/static/1mb.bin"), AIOHTTP_TLS),
    "blocking": Row("Keep-alive, by serve(app)", Throughput(), BLOCKING),
    "entered": Row("Keep-alive, by async with serve(app)", Throughput(), ENTERED),
    "command-launch": Row("Launching one worker, by the command", Launch(), AIOHTTP),
    "blocking-launch": Row("Launching one worker, by serve(app)", Launch(), BLOCKING),
    "entered-launch": Row("Launching one worker, by async with", Launch(), ENTERED),
    "streams": Row("Streams, echoes of 100 bytes", Echoes(100, "stream"), STREAMS),
    "streams-large": Row("Streams, echoes of 60 KB", Echoes(60_000, "stream"), STREAMS),
    "streams-connect": Row("Streams, short connections", Throughput(keep_alive=False), STREAMS),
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
    "django": Row("Django, a plain view", Throughput(connections=16), asgi_servers("django_app")),
    "asgi-file": Row("Starlette, a 1 MB static file", Throughput("/static/1mb.bin"), FILES),
    "pathsend": Row("The same, with pathsend", Throughput("/static/1mb.bin"), PATHSEND),
    "pathsend-small": Row("A 3 KB file, with pathsend", Throughput("/static/3kb.bin"), PATHSEND),
    "asgi-bounds": Row(
        "Bare ASGI, keep-alive, beside two servers that do less than any real one can",
        Throughput(),
        [
            *asgi_servers("asgi_app")[::2],
            Server("no checks or limits", "-m bounds unchecked {port}"),
            Server("a fixed reply", "-m bounds fixed {port}"),
        ],
    ),
    "asgi-json": Row(
        "ASGI, a 1 KB POST; each URL and each response's head is different",
        Throughput(script="orders.lua"),
        BODIES,
    ),
    "upload": Row("ASGI, a 10 MB upload", Throughput(script="upload.lua", connections=4), BODIES),
    "download": Row("ASGI, a 10 MB download", Throughput("/download", connections=4), BODIES),
    "stream": Row("ASGI, a response in 100 parts of 1 KB", Throughput("/stream"), BODIES),
    "tls": Row("Bare ASGI over TLS, keep-alive", Throughput(), asgi_servers("asgi_app", tls=True)),
    "tls-connect": Row(
        "Bare ASGI over TLS, a handshake for each request",
        Throughput(keep_alive=False),
        asgi_servers("asgi_app", tls=True),
    ),
    "tls-download": Row(
        "ASGI over TLS, a 10 MB download",
        Throughput("/download", connections=4),
        asgi_servers("bodies_app", tls=True),
    ),
    "websocket": Row("WebSocket echoes of 100 bytes", Echoes(100), ECHOES),
    "websocket-large": Row("WebSocket echoes of 60 KB", Echoes(60_000), ECHOES),
    "websocket-huge": Row("WebSocket echoes of 1 MB", Echoes(1_000_000), ECHOES),
    # granian has no compression.
    "deflate": Row("Compressed echoes of 1 KB", Echoes(1000, "deflate"), ECHOES[::2]),
    "deflate-large": Row("Compressed echoes of 60 KB", Echoes(60_000, "deflate"), ECHOES[::2]),
    "memory": Row(
        "Memory of 8 FastAPI workers and all else",
        Memory(keep_alive=False),
        EIGHT_FASTAPI,
    ),
    "balanced": Row("Two workers, keep-alive", Throughput(), policies("balanced", "shared")),
    "balanced-pinned": Row(
        "The same, with both workers on one core",
        Throughput(),
        policies("balanced", "shared", pinned=True),
    ),
    "balanced-connect": Row(
        "Two workers, a new connection for each request",
        Throughput(keep_alive=False),
        policies("balanced", "shared"),
    ),
    "balanced-unannounced": Row(
        "The same, from clients that do not say that they will close",
        Throughput("/last"),
        policies("balanced", "shared", app="policy_app:asgi"),
    ),
    "round-robin": Row(
        "A new connection for each request, accepted by the primary",
        Throughput(keep_alive=False),
        [aiocluster("asgi_app:asgi", "round-robin", "--policy round-robin"), node()],
    ),
    "metrics": Row(
        "Bare ASGI with metrics and hang detection, and with neither",
        Throughput(),
        [
            aiocluster("asgi_app:asgi", "both on", "--admin 0"),
            aiocluster("asgi_app:asgi", "both off", "--hang-timeout off"),
        ],
    ),
    "access-log": Row(
        "Bare ASGI with an access log to a file, and without",
        Throughput(),
        [
            aiocluster("asgi_app:asgi", "aiocluster, logging", "--access-log"),
            uvicorn(name="uvicorn, logging", log=True),
            aiocluster("asgi_app:asgi"),
            uvicorn(),
        ],
    ),
    "idle": Row("An idle cluster of 8 FastAPI workers", Idle(), EIGHT_FASTAPI),
    "launch": Row("From launch to the first answer, 8 FastAPI workers", Launch(), EIGHT_FASTAPI),
    "status": Row("`aiocluster status`, 8 FastAPI workers", Status(), EIGHT_FASTAPI[:1]),
    "recovery": Row(
        "From SIGKILL of both workers to the next answer",
        Recovery(),
        [aiocluster(**BOTH_CORES), gunicorn(flags="--preload", **BOTH_CORES)],
    ),
}
