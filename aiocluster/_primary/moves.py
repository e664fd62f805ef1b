"""Passing one worker's idle connections on to others."""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Callable, Set
from functools import partial
from typing import TYPE_CHECKING

from .._channel import frames
from .._os.descriptors import private

if TYPE_CHECKING:
    from .worker import WorkerProcess

# For each connection, a worker that is not one of those given, or None to give it back.
Route = Callable[[list[socket.socket], Set["WorkerProcess"]], list["WorkerProcess | None"]]


class Move:
    """One batch. What a worker refuses is routed again, and the source is answered at the end."""

    def __init__(
        self,
        frame: frames.Move,
        fds: list[int] | None,
        route: Route,
        then: Callable[[list[bool]], None],
    ) -> None:
        self._luggage = frame.luggage
        # With the flag, Python leaves alone the mode that these share with the source's copies.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        self._sockets = [private(socket.socket(type=kind, fileno=fd)) for fd in fds or ()]
        self._route = route
        self._then = then
        self._taken = [False] * len(frame.luggage)
        self._refusers: set[WorkerProcess] = set()
        self._unanswered = 0
        self._offer(list(range(len(self._sockets))))

    def _offer(self, numbers: list[int]) -> None:
        groups = defaultdict(list)
        targets = self._route([self._sockets[n] for n in numbers], self._refusers)
        for number, target in zip(numbers, targets, strict=True):
            if target is not None:
                groups[target].append(number)
        for target, group in groups.items():
            self._unanswered += 1
            target.courier.offer(
                frames.Move([self._luggage[n] for n in group]),
                [self._sockets[n] for n in group],
                partial(self._on_answer, target, group),
            )
        if not self._unanswered:
            for sock in self._sockets:
                sock.close()
            self._then(self._taken)

    def _on_answer(self, target: WorkerProcess, group: list[int], taken: bool) -> None:
        self._unanswered -= 1
        if taken:
            for number in group:
                self._taken[number] = True
                self._sockets[number].close()
        else:
            self._refusers.add(target)
        self._offer([] if taken else group)
