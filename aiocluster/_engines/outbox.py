"""Sending the responses of one turn of the loop back to back.

Waking a client costs more than writing to it. A proxy that gets its answers together is woken
once, and the kernel's code stays in the cache.
"""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .http import HttpConnection

MAX_WAIT = 0.001  # Of a turn whose handlers are this slow, nothing more is held back.


class Outbox:
    __slots__ = ("_loop", "_responses", "_turn_began", "unstarted")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.unstarted = 0  # Handlers that will take their first step in this turn.
        self._loop = loop
        self._responses: list[tuple[HttpConnection, bytes]] = []
        self._turn_began = 0.0

    def send(self, connection: HttpConnection, response: bytes) -> None:
        responses = self._responses
        responses.append((connection, response))
        if not self.unstarted or monotonic() - self._turn_began > MAX_WAIT:
            self._flush()
        elif len(responses) == 1:
            self._loop.call_soon(self._flush)  # In case none of the others finishes in one step.

    def begin_turn(self) -> None:
        self._turn_began = monotonic()

    def _flush(self) -> None:
        responses, self._responses = self._responses, []
        for connection, response in responses:
            if (transport := connection.transport) is not None:
                transport.write(response)
            connection.finish(True)
