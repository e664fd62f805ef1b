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

# A response that is held waits for other handlers. So none is, unless the worker is busy and
# its handlers have lately been quick.
BUSY_TURN = 8  # Requests.
SLOW_TURN = 0.005
DISTRUST_FOR = 10.0


class Outbox:
    __slots__ = ("_holding", "_loop", "_responses", "_slow_turns", "_trust_from", "unstarted")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.unstarted = 0  # Handlers that will take their first step in this turn.
        self._loop = loop
        self._responses: list[tuple[HttpConnection, bytes]] = []
        self._holding = 0.0  # Since when.
        self._slow_turns = 0.0
        self._trust_from = 0.0

    def send(self, connection: HttpConnection, response: bytes) -> None:
        responses = self._responses
        responses.append((connection, response))
        if len(responses) > 1:
            if not self.unstarted or monotonic() - self._holding > SLOW_TURN:
                self._release()
        elif self.unstarted >= BUSY_TURN and (now := monotonic()) >= self._trust_from:
            self._holding = now
            self._loop.call_soon(self._release)  # In case the last does not finish in one step.
        else:
            self._flush()

    def _release(self) -> None:
        if self._responses:
            # A lone slow turn may be the scheduler's doing. Those of slow handlers add up.
            slow = monotonic() - self._holding > SLOW_TURN
            self._slow_turns = self._slow_turns + 1 if slow else self._slow_turns * 0.99
            if slow and self._slow_turns > 2:
                self._trust_from = monotonic() + DISTRUST_FOR
            self._flush()

    def _flush(self) -> None:
        responses, self._responses = self._responses, []
        for connection, response in responses:
            if (transport := connection.transport) is not None:
                transport.write(response)
            connection.finish(True)
