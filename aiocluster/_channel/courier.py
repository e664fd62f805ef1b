"""Offering connections to one worker, which answers each offer in its turn."""

from collections import deque
from collections.abc import Callable, Sequence

from .._os.descriptors import File
from .control import Channel
from .frames import Deal, Move


class Courier:
    """The sender keeps its copies until the answer. No timeout stands in for one."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._unanswered: deque[Callable[[bool], None]] = deque()

    def offer(
        self, frame: Deal | Move, files: Sequence[File], then: Callable[[bool], None]
    ) -> None:
        self._unanswered.append(then)
        self._channel.send(frame, files)

    def on_answer(self, taken: bool) -> None:
        self._unanswered.popleft()(taken)

    def on_death(self) -> None:
        """Once its channel has been read to the end. It answers before it reads, so it has not."""
        while self._unanswered:
            self.on_answer(False)
