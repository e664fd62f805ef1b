"""Making templates: in a fresh interpreter, or by forking the caller."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._channel.frames import INCOMPATIBLE, PROTOCOL
from .._log import log
from .._os import invocation, processes
from .._primary.origin import Process
from .._template.loading import Given, is_file, split_import_string

Kwargs = dict[str, Any] | None

# Our path goes first, since it may be the only way to find this package. It is of no use to
# another version of Python, which a new release's virtual environment may have.
_BOOTSTRAP = (
    f"import sys; sys.version_info[:2] == {sys.version_info[:2]} or sys.exit({INCOMPATIBLE}); "
    "sys.path[:] = dict.fromkeys(filter(None, sys.argv[1:] + sys.path)); "
    "from aiocluster._template.entry import run_fresh; run_fresh()"
)


class _Fresh:
    """Paths are kept as they were typed. Each launch resolves their links, once, so that a
    reload follows a switched link and a generation never imports from two releases."""

    can_reload = True
    hazard: str | None = None

    def __init__(self, environment: dict[str, str], directory: str) -> None:
        self.directory = invocation.as_typed(directory)
        self.code = [self.directory]
        self._order = {"protocol": PROTOCOL, "argv": list(sys.argv), "began": time.time_ns()}
        self._environment = environment
        self._path = [invocation.as_typed(entry) for entry in sys.path]
        self._python = invocation.as_typed(sys.executable)

    def _spawn(self, channel: socket.socket, stdin: int | None, **source: object) -> Process:
        # Not the interpreter's own link, which is what makes it a virtual environment's.
        folder, name = os.path.split(self._python)
        python = os.path.join(os.path.realpath(folder), name)
        path = map(os.path.realpath, self._path)
        # Not on the command line, which other users can read: kwargs may hold secrets.
        order = json.dumps({**self._order, **source, "channel": channel.fileno()})
        process = subprocess.Popen(
            [python, *invocation.command_line().options, "-c", _BOOTSTRAP, *path],
            env={**self._environment, "_AIOCLUSTER_TEMPLATE": order},
            cwd=self.directory,
            stdin=stdin,
            pass_fds=[channel.fileno()],
            start_new_session=True,  # So that Ctrl-C reaches the primary alone.
        )
        return Process(process.pid, process.wait)


class Imported(_Fresh):
    """A fresh interpreter imports the app. The primary never does."""

    def __init__(self, app: str, lifespan: str | None, kwargs: Kwargs) -> None:
        super().__init__(dict(os.environ), os.getcwd())
        self.first_template: Callable[[socket.socket], int] | None = None  # If already forked.
        self._path.insert(1, self.directory)
        self._imports = vars(Given(app, lifespan, kwargs))
        if is_file(module := split_import_string(app)[0]):
            self.code.append(os.path.dirname(os.path.abspath(os.path.expanduser(module))))

    def launch(self, channel: socket.socket) -> Process:
        if hand_over := self.first_template:
            self.first_template, pid = None, hand_over(channel)
            return Process(pid, partial(_reap, pid))
        return self._spawn(channel, None, imports=self._imports)


class RunAgain(_Fresh):
    """The caller's command line runs again, up to its serve() call."""

    def __init__(self, hazard: str | None = None) -> None:
        super().__init__(invocation.original_environment(), invocation.original_directory())
        self.hazard = hazard
        self.code.append(os.path.dirname(os.path.abspath(sys.modules["__main__"].__file__ or "")))

    def launch(self, channel: socket.socket) -> Process:
        line = invocation.command_line()
        log.info("Running %s again, up to its serve() call, to load the app.", line.arguments[0])
        return self._spawn(channel, subprocess.DEVNULL, script=vars(line))


class Forked:
    """A fork of the caller: closures work, and nothing runs twice. `later` makes the next ones."""

    hazard: str | None = None

    def __init__(
        self,
        app: object,
        lifespan: object,
        kwargs: Kwargs,
        *,
        caller_is_app: bool,
        keep_connections: bool,
        later: RunAgain | None = None,
    ) -> None:
        from .._template.entry import run_forked

        self.can_reload = later is not None
        self.directory = later.directory if later else invocation.as_typed(os.getcwd())
        self.code = later.code if later else []
        self._run = partial(
            run_forked,
            source=Given(app, lifespan, kwargs),
            caller_is_app=caller_is_app,
            keep_connections=keep_connections,
        )
        self._later = later
        self._launched = False

    def launch(self, channel: socket.socket) -> Process:
        if self._launched and self._later is not None:
            return self._later.launch(channel)
        self._launched = True
        pid = processes.fork(partial(self._run, channel))
        return Process(pid, partial(_reap, pid))


def _reap(pid: int) -> int | None:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # The caller ignores SIGCHLD, or reaps for itself.
        return None
