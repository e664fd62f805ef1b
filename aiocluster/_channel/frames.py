"""The frames of a control channel, and their encoding. A docstring names any descriptors."""

import json
import logging
from dataclasses import dataclass
from typing import Any, dataclass_transform

MAX_FRAME_BYTES = 160 * 1024  # Under the default size of a socket's send buffer.

# A reload may run a newer aiocluster under this primary. Raise PROTOCOL with any change to the
# frames, the settings, the bus or the scoreboard. A template that differs exits with INCOMPATIBLE.
PROTOCOL = 3
INCOMPATIBLE = 78

_KINDS: dict[str, type["Frame"]] = {}


@dataclass_transform()
class Frame:
    def __init_subclass__(cls) -> None:
        # Each method that is generated costs every start some time.
        _KINDS[cls.__name__] = dataclass(cls, repr=False)


def encode(frame: Frame) -> bytes:
    return json.dumps([type(frame).__name__, vars(frame)]).encode()


def decode(data: bytes) -> Frame:
    kind, fields = json.loads(data)
    return _KINDS[kind](**fields)


# From the primary to a template


class Load(Frame):
    """With the lifeline and the scoreboard."""

    generation: int
    preload: bool | None
    settings: dict[str, Any]


class Fork(Frame):
    """With the worker's ends of its control and bus channels."""

    worker: int
    index: int
    slot: int


# From a template


class Loaded(Frame):
    pass


class Unsafe(Frame):
    """Loading the app left something that forked workers must not share."""

    reason: str


class Reaped(Frame):
    worker: int
    status: int


class Failed(Frame):
    """The app did not load or start. A worker sends it too."""

    summary: str
    traceback: str


class Notice(Frame):
    """What the primary logs once for each generation. A worker sends it too."""

    text: str
    level: int = logging.WARNING


# From the primary to a worker


class Reindex(Frame):
    index: int


class Serve(Frame):
    """With the listening sockets."""


class Drain(Frame):
    timeout: float
    stopping: bool


class Shed(Frame):
    """Pass on this many busy connections, each between two of its requests."""

    count: int


class Seating(Frame):
    """Under `sticky`, the indexes that are served now. Pass on the clients of the others."""

    indexes: list[int]


class RunOnce(Frame):
    """The answer to AskOnce: run the jobs, or go on because they have been run."""

    run: bool


# From a worker


class AskOnce(Frame):
    pass


class OnceDone(Frame):
    pass


class Hello(Frame):
    """With its pidfd, and the line on which its stacks are asked for."""

    pid: int


class Ready(Frame):
    speaks_http: bool = True


class ReplaceMe(Frame):
    reason: str


class RemoveMe(Frame):
    pass


class Draining(Frame):
    """It has stopped accepting, and reading from its idle connections."""


# Between the primary and a worker, either way


class Ask(Frame):
    topic: str


class Tell(Frame):
    """The answer to an Ask. A worker also tells its metrics as it ends."""

    topic: str
    report: Any


# Connections on their way


class Deal(Frame):
    """To a worker, with new connections. For each, its address family and its client's address."""

    clients: list[tuple[int, Any]]


class Move(Frame):
    """From a worker, and on to another, with connections that are between requests.

    For each, its unread bytes in base64, and its idle deadline.
    """

    luggage: list[tuple[str, float]]


class Taken(Frame):
    """A worker's answer to a Deal or a Move."""

    taken: bool


class Moved(Frame):
    """The primary's answer to a Move, for each of its connections."""

    taken: list[bool]
