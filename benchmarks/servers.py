"""Starting and stopping each server, with the best settings that we know for it."""

import contextlib
import http.client
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

APPS = Path(__file__).parent / "apps"


@dataclass(frozen=True)
class Server:
    name: str
    command: str  # With {port}, {workers} and {files}. One that starts with -m is Python's.
    workers: int = 1
    pinned: bool = True  # To the first core, leaving the second to the client.
    tls: bool = False


def aiocluster(
    app: str = "aiohttp_app:app", name: str = "aiocluster", flags: str = "", **how
) -> Server:
    if how.get("tls"):
        flags += " --certfile {files}/server.pem"
    command = f"-m aiocluster run {app} --port {{port}} --workers {{workers}} {flags}"
    return Server(name, command, **how)


def gunicorn(
    app: str = "aiohttp_app:app",
    flags: str = "",
    worker: str = "aiohttp.GunicornUVLoopWebWorker",
    **how,
) -> Server:
    name = f"gunicorn {flags}".strip()
    if how.get("tls"):
        flags += " --certfile {files}/server.pem --keyfile {files}/server.pem"
    return Server(
        name,
        f"-m gunicorn {app} -k {worker} -b 127.0.0.1:{{port}} "
        f"-w {{workers}} --keep-alive 75 --backlog 4096 {flags}",
        **how,
    )


def uvicorn(
    app: str = "asgi_app:asgi", name: str = "uvicorn (ASGI)", log: bool = False, **how
) -> Server:
    return Server(
        name,
        f"-m uvicorn {app} --port {{port}} --workers {{workers}} --loop uvloop --http httptools "
        "--no-proxy-headers --lifespan off --timeout-keep-alive 75 --backlog 4096"
        + " --no-access-log" * (not log)
        + " --ssl-certfile {files}/server.pem" * how.get("tls", False),
        **how,
    )


def granian(
    interface: str = "asgi", app: str = "asgi_app", flags: str = "--no-ws", **how
) -> Server:
    mode = "asginl" if interface == "asgi" else interface
    if how.get("tls"):
        flags += " --ssl-certificate {files}/server.pem --ssl-keyfile {files}/server.pem"
    return Server(
        f"granian ({interface.upper()})",
        f"-m granian {app}:{interface} --interface {mode} --port {{port}} --workers {{workers}} "
        f"--loop uvloop --http 1 --backlog 4096 {flags}",
        **how,
    )


def node(script: str = "node_app.js", **how) -> Server:
    return Server("Node cluster", f"node {script} {{port}} {{workers}}", **how)


@dataclass
class Running:
    pid: int
    port: int
    tls: bool
    launch_seconds: float = 0.0

    def get(self, path: str = "/") -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        if self.tls:
            trusting = ssl._create_unverified_context()
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=trusting)
        with contextlib.closing(connection):
            connection.request("GET", path, headers={"Accept-Language": "en"})
            return connection.getresponse().read()

    def wait_for_answer(self) -> None:
        deadline = time.monotonic() + 30
        while True:
            try:
                self.get()
                return
            except (OSError, http.client.HTTPException):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.001)

    def cpu_seconds(self) -> float:
        threads = (t for pid in _family(self.pid) for t in Path(f"/proc/{pid}/task").iterdir())
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def processes(self) -> list[int]:
        return _family(self.pid)

    def workers(self) -> list[int]:
        return [pid for pid in _family(self.pid) if not _children(pid)]


@contextlib.contextmanager
def running(
    server: Server, environment: dict[str, str], directory: Path = APPS
) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    files = environment.get("BENCH_FILES")
    command = server.command.format(port=port, workers=server.workers, files=files).split()
    if command[0] == "-m":
        command.insert(0, sys.executable)
    if server.pinned:
        command = ["taskset", "-c", str(cores()[0]), *command]
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=directory, env=os.environ | environment, stdout=output, stderr=output
        )
        try:
            started = Running(process.pid, port, server.tls)
            started.wait_for_answer()
            started.launch_seconds = time.perf_counter() - began
            time.sleep(0.5 * (server.workers - 1))  # The first answer speaks for one worker.
            yield started
        except Exception:
            output.seek(0)
            print(output.read()[-4000:], file=sys.stderr)
            raise
        finally:
            _stop(process)


def installed(server: Server) -> bool:
    program = server.command.split()[0]
    if program != "-m" and not shutil.which(program):
        print(f"Leaving out {server.name}: {program} is not installed.")
        return False
    return True


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def _stop(process: subprocess.Popen) -> None:
    family = _family(process.pid)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)
    for pid in family:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()


def _children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


def _family(pid: int) -> list[int]:
    return [pid, *(member for child in _children(pid) for member in _family(child))]
