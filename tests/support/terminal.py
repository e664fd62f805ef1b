import asyncio
import contextlib
import fcntl
import os
import re
import struct
import subprocess
import sys
import termios

from .processes import until


class Terminal:
    """A Python program in the foreground of a terminal."""

    def __init__(self, arguments, directory, columns=100, lines=24):
        self._ours, theirs = os.openpty()
        os.set_blocking(self._ours, False)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        kept = {
            name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")
        }
        self.process = subprocess.Popen(
            ["setsid", "--ctty", sys.executable, *arguments],
            cwd=directory,
            env=kept | {"TERM": "xterm"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        os.close(theirs)
        self.pid, self._output = self.process.pid, b""

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        try:
            if self.process.poll() is None:
                self.type("\x03")
            await until(lambda: self.output is None or self.process.poll() is not None, 30)
        finally:
            self.process.kill()
            await asyncio.to_thread(self.process.wait)
            print(self.output)
            os.close(self._ours)

    @property
    def output(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 65536):
                self._output += data
        return self._output.decode(errors="replace")

    async def says(self, pattern):
        return await until(lambda: re.search(pattern, self.output))

    def type(self, text):
        os.write(self._ours, text.encode())
