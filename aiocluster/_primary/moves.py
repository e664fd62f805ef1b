"""Passing a draining worker's idle connections on to one that serves."""

from __future__ import annotations

from io import FileIO
from typing import TYPE_CHECKING

from .._channel import frames
from .._channel.scoreboard import CONNECTIONS
from .._os.descriptors import private

if TYPE_CHECKING:
    from .primary import Primary
    from .worker import Worker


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
        workers = self._primary.workers.values()
        return min(
            (w for w in workers if w.state == "serving" and not w._dead and w not in self._tried),
            key=lambda w: (w.index != self._source.index, w._counters()[CONNECTIONS]),
            default=None,
        )
