"""Asking the other end of a control channel for a report."""

import asyncio
from typing import Any

from .control import Channel
from .frames import Ask


class Questions:
    """Those who ask at once share an answer, so a blocked process has one question of each kind."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: dict[str, asyncio.Future[Any]] = {}
        self._closed = False

    async def ask(self, topic: str, timeout: float | None = None) -> Any:
        """None if no answer comes in time, or ever."""
        if self._closed:
            return None
        if (answer := self._open.get(topic)) is None:
            answer = self._open[topic] = asyncio.get_running_loop().create_future()
            self._channel.send(Ask(topic))
        await asyncio.wait([answer], timeout=timeout)
        return answer.result() if answer.done() else None

    def on_answer(self, topic: str, report: Any) -> None:
        if answer := self._open.pop(topic, None):
            answer.set_result(report)

    def close(self) -> None:
        self._closed = True
        for topic in list(self._open):
            self.on_answer(topic, None)
