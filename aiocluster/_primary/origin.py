"""Where templates come from. `_serve` provides it, so the primary need not know."""

import socket
from collections.abc import Callable
from typing import NamedTuple, Protocol


class Process(NamedTuple):
    pid: int
    reap: Callable[[], int | None]  # Returns its exit code, or its signal negated.


class Origin(Protocol):
    can_reload: bool  # Whether a later template has the code that is on disk by then.
    directory: str  # Where the program was started, with its links unresolved.
    code: list[str]  # The directories to watch by default.
    hazard: str | None  # Why the app must not be preloaded, if that is known beforehand.

    def launch(self, channel: socket.socket) -> Process:
        """Start a template that leads a new session, on the other end of its control channel."""
