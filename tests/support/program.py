import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from .processes import children, descendants, until

APPS = Path(__file__).parents[1] / "apps"
RUN = ("-m", "aiocluster", "run")
# Root becomes nobody, keeping only the right to read our interpreter and files, wherever they are.
_NOBODY = "setpriv --reuid=65534 --regid=65534 --clear-groups"
_CAN_READ = "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
AS_ORDINARY_USER = (
    *(f"{_NOBODY} {_CAN_READ}".split() if os.geteuid() == 0 else ()),
    sys.executable,
)
POLICIES = ("balanced", "shared", "round-robin", "sticky")
OPERATED = f"{APPS}/operated.py"
SAMPLE = f"{APPS}/sample.py"


class Program:
    """A Python program in its own session, with its output in one text."""

    def __init__(self, arguments, *, env=None, python=(sys.executable,), echo=True, **options):
        self._echo = echo
        self._file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*python, *map(str, arguments)],
            env=os.environ
            | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
            | (env or {}),
            **{"stdin": subprocess.DEVNULL, "stdout": self._file, "stderr": self._file} | options,
            start_new_session=True,
        )
        self.pid = self._process.pid

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        try:
            if self._process.poll() is None:
                self.signal(signal.SIGTERM)
                await self.exit_code()
        finally:
            self._process.kill()
            self._process.wait()
            if self._echo:  # For pytest to show if the test fails.
                print(self.output)
            self._file.close()

    @property
    def output(self):
        return os.pread(self._file.fileno(), 1 << 24, 0).decode(errors="replace")

    async def says(self, pattern, times=1):
        def matches():
            ended = self._process.poll() is not None and not descendants(os.getpid())
            found = list(re.finditer(pattern, self.output))
            assert len(found) >= times or not ended, f"it never said {pattern!r}:\n{self.output}"
            return len(found) >= times and found[times - 1]

        return await until(matches)

    async def serving(self):
        """The port, once it is serving."""
        self.port = int((await self.says(r"Serving on \w+://[^\s,]+:(\d+)"))[1])
        return self.port

    def signal(self, number):
        os.kill(self.pid, number)

    async def exit_code(self):
        async with asyncio.timeout(30):
            while self._process.poll() is None:
                await asyncio.sleep(0.005)
        return self._process.returncode

    @property
    def template(self):
        [pid] = children(self.pid)
        return pid

    @property
    def workers(self):
        return [worker for template in children(self.pid) for worker in children(template)]
