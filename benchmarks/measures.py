"""Ways of taking one figure from a running server."""

import os
import re
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .servers import APPS, Running, cores

BROWSER_HEADERS = (  # With Host, which wrk adds, there are seven.
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Language: en-US,en;q=0.5",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Cookie: session=7f3a9c0e5b1d4f6a8c2e; theme=dark",
)


def on_second_core() -> list[str]:
    return ["taskset", "-c", str(cores()[1])]


@dataclass(frozen=True)
class Throughput:
    path: str = "/"
    keep_alive: bool = True
    script: str | None = None
    connections: int = 64

    unit = "requests/s"

    def __call__(self, server: Running, seconds: int) -> float:
        self._wrk(server, 1)  # To warm it up.
        return self._wrk(server, seconds)

    def _wrk(self, server: Running, seconds: int) -> float:
        command = [*on_second_core(), "wrk", "-t1", f"-c{self.connections}", f"-d{seconds}s"]
        connection = "keep-alive" if self.keep_alive else "close"
        for header in (*BROWSER_HEADERS, f"Connection: {connection}"):
            command += ["-H", header]
        if self.script:
            command += ["-s", str(APPS / self.script)]
        scheme = "https" if server.tls else "http"
        command += ["--timeout", "10s", f"{scheme}://127.0.0.1:{server.port}{self.path}"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if "Non-2xx" in report or "Socket errors" in report:
            raise RuntimeError(f"Some requests failed, so the figure is void:\n{report}")
        return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


class Cost(Throughput):
    """Requests for each second of CPU time in the server. It holds where wrk is the slower side."""

    unit = "per CPU second"

    def _wrk(self, server: Running, seconds: int) -> float:
        before = server.cpu_seconds()
        return super()._wrk(server, seconds) * seconds / (server.cpu_seconds() - before)


@dataclass(frozen=True)
class Echoes:
    size: int
    kind: str = "websocket"

    unit = "echoes/s"

    def __call__(self, server: Running, seconds: int) -> float:
        client = [sys.executable, str(APPS / "echo_client.py"), self.kind]
        command = [*on_second_core(), *client, *map(str, (server.port, self.size, seconds))]
        return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


class Memory(Throughput):
    """The proportional set size of every process, after traffic."""

    unit = "MiB"

    def __call__(self, server: Running, seconds: int) -> float:
        self._wrk(server, seconds)
        rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in server.processes())
        return sum(int(re.search(r"Pss:\s*(\d+)", text)[1]) for text in rollups) / 1024


class Idle:
    unit = "% of a core"

    def __call__(self, server: Running, seconds: int) -> float:
        before = server.cpu_seconds()
        time.sleep(2 * seconds)
        return (server.cpu_seconds() - before) / (2 * seconds) * 100


class Launch:
    unit = "ms"

    def __call__(self, server: Running, seconds: int) -> float:
        return server.launch_seconds * 1000


class Status:
    unit = "ms"

    def __call__(self, server: Running, seconds: int) -> float:
        began = time.perf_counter()
        command = [sys.executable, "-m", "aiocluster", "status"]
        subprocess.run(command, cwd=APPS, capture_output=True, check=True)
        return (time.perf_counter() - began) * 1000


class Recovery:
    """From SIGKILL of every worker to the next answer."""

    unit = "ms"

    def __call__(self, server: Running, seconds: int) -> float:
        return statistics.median(self._once(server) for _ in range(3))

    def _once(self, server: Running) -> float:
        time.sleep(5.5)  # Or it would be a crash loop, which servers slow down on purpose.
        workers = server.workers()
        began = time.perf_counter()
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        server.wait_for_answer()
        return (time.perf_counter() - began) * 1000
