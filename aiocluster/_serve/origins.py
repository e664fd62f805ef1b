"""Making templates: in a fresh interpreter, or by forking the caller."""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from typing import Any

from .._log import log
from .._os import invocation, processes
from .._primary.origin import Process

Kwargs = dict[str, Any] | None

# The path is set first, since it may be the only way to find this package. Its links are
# resolved here, once, so that a generation never imports from two releases.
_BOOTSTRAP = (
    "import os, sys; sys.path[:] = map(os.path.realpath, sys.argv[1:]); "
    "from aiocluster._template.entry import run_fresh; run_fresh()"
)


class _Fresh:
    hazard: str | None = None

    def __init__(self, order: dict[str, Any], environment: dict[str, str], directory: str) -> None:
        self._order = {**order, "argv": list(sys.argv)}
        self._environment = environment
        self._directory = invocation.as_typed(directory)
        self._path = [invocation.as_typed(entry) for entry in sys.path]
        self._stdin: int | None = None

    def launch(self, channel: socket.socket) -> Process:
        # Not on the command line, which other users can read: kwargs may hold secrets.
        order = json.dumps({**self._order, "channel": channel.fileno()})
        process = subprocess.Popen(
            [sys.executable, *invocation.command_line().options, "-c", _BOOTSTRAP, *self._path],
            env={**self._environment, "_AIOCLUSTER_TEMPLATE": order},
            cwd=self._directory,
            stdin=self._stdin,
            pass_fds=[channel.fileno()],
            start_new_session=True,  # So that Ctrl-C reaches the primary alone.
        )
        return Process(process.pid, process.wait)


class Imported(_Fresh):
    """A fresh interpreter imports the app. The primary never does."""

    def __init__(self, app: str, lifespan: str | None, kwargs: Kwargs) -> None:
        order = {"imports": {"app": app, "lifespan": lifespan}, "kwargs": kwargs}
        super().__init__(order, dict(os.environ), os.getcwd())
        here = self._directory
        self._path = list(dict.fromkeys([*self._path[:1], here, *self._path]))


class RunAgain(_Fresh):
    """The caller's command line runs again, up to its serve() call."""

    def __init__(self, kwargs: Kwargs, hazard: str | None = None) -> None:
        line = invocation.command_line()
        order = {"script": vars(line), "kwargs": kwargs}
        super().__init__(order, invocation.original_environment(), invocation.original_directory())
        self.hazard = hazard
        self._name = line.arguments[0]
        self._stdin = subprocess.DEVNULL

    def launch(self, channel: socket.socket) -> Process:
        log.info("Running %s again, up to its serve() call, to load the app.", self._name)
        return super().launch(channel)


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
        from .._template.loading import Objects

        self._run = partial(
            run_forked,
            source=Objects(app, lifespan),
            kwargs=kwargs,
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
