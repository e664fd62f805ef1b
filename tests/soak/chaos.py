"""One cluster, and everything that can be done to it."""

import asyncio
import contextlib
import json
import os
import resource
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

from support.certificates import TRUSTING, write_certificate
from support.client import connect
from support.processes import children, descendants, descriptor_count, gone, until
from support.program import RUN, Program

from .clients import Clients

BROKEN = (
    "def broken(:",
    "import os; os.kill(os.getpid(), 9)",
    "from service import *; app = asgi\n@aiocluster.lifespan\nasync def fail(): yield 1 / 0",
)


class Chaos:
    def __init__(self, directory, chance, *, policy, engines, tls=False):
        self.name = f"{policy}, {' and '.join(engines)}{', TLS' * tls}"
        self.done = Counter()
        self._directory, self._chance, self._engines = directory, chance, engines
        self._flags = [
            f"--policy={policy}",
            "--max-requests=3000",
            f"--control={directory}/control",
        ]
        self._ssl = TRUSTING if tls else None
        if tls:
            self._flags += [
                f"--{name}={path}" for name, path in write_certificate(directory).items()
            ]

    async def run(self, seconds):
        """Returns the faults that it found."""
        shutil.copy(Path(__file__).with_name("app.py"), self._directory / "service.py")
        self._write_good_code()
        arguments = (*RUN, "app:app", "--port=0", "--workers=2", *self._flags)
        async with Program(arguments, cwd=self._directory, echo=False) as self.program:
            port = await self.program.serving()
            self.clients = Clients(port, http="streams" not in self._engines, ssl=self._ssl)
            self.footprints = []
            for share in (0.25, 0.75):  # The first part warms it up.
                async with self.clients.again():
                    await self._misbehave(seconds * share)
                self.footprints.append(await self._footprint())
            self.program.signal(signal.SIGTERM)
            code = await self.program.exit_code()
            self.log = self.program.output
        (size, *counts), (later_size, *later_counts) = self.footprints
        faults = [
            *self.clients.lost,
            code != 0 and f"It exited with code {code}.",
            later_size > size + 3 * 2**20
            and f"The primary grew from {size} to {later_size} bytes.",
            later_counts != counts and f"Descriptors and processes: {counts}, then {later_counts}.",
            *(line for line in self.log.splitlines() if _is_unexpected(line)),
        ]
        return list(filter(None, faults))

    async def _misbehave(self, seconds):
        end, acts = time.monotonic() + seconds, []
        while time.monotonic() < end:
            acts = acts or self._chance.sample(self.ACTS, len(self.ACTS))
            self.done[(act := acts.pop()).__name__] += 1
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # Its victim had left.
                await act(self)
            await asyncio.sleep(self._chance.random() * 0.4)

    async def _footprint(self):
        await self._command("scale", workers=2)
        assert "result" in await self._command("reload")
        pid = self.program.pid
        await until(lambda: len(descendants(pid)) == 3, 60)
        await asyncio.sleep(0.5)
        return _resident(pid), descriptor_count(pid), len(descendants(pid))

    async def _command(self, command, **arguments):
        async with connect(self._directory / "control") as client:
            client.send(json.dumps({"command": command, **arguments}).encode() + b"\n")
            return json.loads((await client.reader.read()).splitlines()[-1])

    def _write(self, source):
        (self._directory / "new").write_text(source)
        os.replace(self._directory / "new", self._directory / "app.py")

    def _write_good_code(self):
        self._write(f"from service import {self._chance.choice(self._engines)} as app")

    async def _victim(self, *others):
        workers = await until(self._worker_pids)
        return self._chance.choice([*workers, *others])

    async def _worker_pids(self):
        return [worker["pid"] for worker in (await self._command("status"))["result"]["workers"]]

    # The acts. Those that only signal do not wait, so that the next can meet them halfway.

    async def reload(self):
        self._write_good_code()
        self.program.signal(signal.SIGHUP)

    async def reload_broken_code(self):
        self._write(self._chance.choice(BROKEN))
        answer = await self._command("reload")
        self._write_good_code()
        assert "Reload failed" in answer["error"], answer

    async def scale(self):
        await self._command("scale", workers=self._chance.randint(1, 4))

    async def recycle(self):
        os.kill(await self._victim(), signal.SIGTERM)

    async def pause(self):
        pid = await self._victim(self.program.pid, *children(self.program.pid))
        os.kill(pid, signal.SIGSTOP)
        await asyncio.sleep(self._chance.random() * 0.6)
        os.kill(pid, signal.SIGCONT)

    async def kill_worker(self):
        os.kill(pid := await self._victim(), signal.SIGSTOP)
        await until(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "TZ")
        self.clients.killed_with.update(_client_ports(pid))
        self.clients.last_kill = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        await gone(pid)

    async def kill_template(self):
        if pid := (await self._command("status"))["result"]["template_pid"]:
            os.kill(pid, signal.SIGKILL)

    async def run_out_of_descriptors(self):
        pid = await self._victim(self.program.pid)
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (self._chance.randint(4, 30), limits[1]))
        try:
            if self._chance.random() < 0.5:
                await self.reload()
            await asyncio.sleep(self._chance.random() * 0.6)
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)

    ACTS = (
        reload,
        reload_broken_code,
        scale,
        recycle,
        pause,
        kill_worker,
        kill_template,
        run_out_of_descriptors,
    )


def _resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def _client_ports(pid):
    held = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    # Twice, since the kernel's list can skip a row while others come and go.
    rows = [
        line.split() for _ in range(2) for line in Path("/proc/net/tcp").read_text().splitlines()
    ]
    return [int(row[2].partition(":")[2], 16) for row in rows if f"socket:[{row[9]}]" in held]


def _is_unexpected(line):
    """A traceback through our own code. Those of the broken releases have only the app's frames."""
    if " WARNING " in line:  # The stack of a worker that was paused.
        return False
    return 'File "' in line and "/aiocluster/_" in line and ", in " in line
