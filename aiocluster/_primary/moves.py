"""Passing a draining worker's idle connections on to one that serves."""

from __future__ import annotations

import time
from io import FileIO
from typing import TYPE_CHECKING

from .._channel import frames
from .._channel.scoreboard import CONNECTIONS, HEARTBEAT
from .._os.descriptors import private

if TYPE_CHECKING:
    from .primary import Primary
    from .worker import Worker

STUCK_AFTER = 1.5  # Three missed heartbeats. What is offered cannot be taken back.


class Move:
    """One batch. It is offered to each serving worker in turn, and then given back."""

    def __init__(
        self, primary: Primary, source: Worker, frame: frames.Move, fds: list[int] | None
    ) -> None:
        self._primary = primary
        self._source = source
        self._frame = frame
        self._files = [private(FileIO(fd)) for fd in fds or ()]
        self._tried: set[Worker] = set()
        self.answered(taken=False)

    def answered(self, *, taken: bool) -> None:
        """A worker that died without answering had not read from them, so it has refused."""
        if self._files and not taken and (target := self._choose()):
            self._tried.add(target)
            target._incoming.append(self)
            target._channel.send(self._frame, self._files)
            return
        for file in self._files:
            file.close()
        self._source._channel.send(frames.Moved(taken))

    def _choose(self) -> Worker | None:
        """The source's successor, which keeps the load as even as it was. Or the least loaded."""
        responsive = (w for w in self._primary.serving if not w._dead and not _is_stuck(w))
        return min(
            (worker for worker in responsive if worker not in self._tried),
            key=lambda w: (w.index != self._source.index, w._counters()[CONNECTIONS]),
            default=None,
        )


def _is_stuck(worker: Worker) -> bool:
    return time.monotonic_ns() - worker._counters()[HEARTBEAT] > STUCK_AFTER * 1e9
