"""Under `round-robin` and `sticky`, the primary accepts and passes the connections on."""

import asyncio
import math
import socket
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from .._channel import frames
from .._channel.courier import Courier
from .._core.dealing import MAX_BATCH, MAX_HELD, Dealing
from .._os.accepting import Acceptor, Socket
from .._os.descriptors import descriptor_limit, private_source, raise_descriptor_limit

Client = tuple[Socket, Any]  # And its address.


class Dealer(Acceptor):
    def __init__(self, listeners: list[socket.socket], *, sticky: bool) -> None:
        super().__init__(listeners, self._hold)
        raise_descriptor_limit()
        most = min(MAX_HELD, descriptor_limit() // 4)  # With none left, no worker could be forked.
        self._dealing = Dealing[Client]((lambda client: client[1][0]) if sticky else None, most)
        self._couriers: dict[int, Courier] = {}
        self._held: set[Socket] = set()
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._stopped = False
        private_source(self, lambda dealer: dealer._held)

    @property
    def held(self) -> int:
        return len(self._held)

    def seat(self, workers: Mapping[int, tuple[int, Courier]]) -> None:
        """The workers that are serving now: each id's index and courier."""
        self._couriers = {id: courier for id, (_, courier) in workers.items()}
        self._dealing.seat({id: index for id, (index, _) in workers.items()})
        self._deal()

    def stop(self) -> None:
        """Before the workers are told to drain, so that they have every client by then."""
        if self._couriers:
            self.take_queued()  # The workers take any that we have no room for.
        self.close()
        self._stopped = True
        self._deal()

    def drop_the_rest(self) -> None:
        """Once every worker has gone."""
        self._set_alarm(math.inf)
        while self._held:
            self._held.pop().close()

    def _on_readable(self, listener: socket.socket, family: int) -> None:
        self._accept(listener, family, min(self._dealing.room, MAX_BATCH))
        self._deal()

    def _hold(self, sock: Socket, peer: Any) -> None:
        self._held.add(sock)
        self._dealing.add((sock, peer if type(peer) is tuple else None))

    def _deal(self) -> None:
        dealing = self._dealing
        self._send(dealing.deal(self._loop.time(), at_once=self._stopped))
        if not (dealing.room and self._couriers):
            self.pause()
        elif self._timer is None:  # Or else it is out of descriptors.
            self.resume()
        if dealing.wake_at < self._alarm_at:  # One that is too early only sets the next.
            self._set_alarm(dealing.wake_at)

    def _set_alarm(self, when: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = when
        self._alarm = None if when == math.inf else self._loop.call_at(when + 0.001, self._on_alarm)

    def _on_alarm(self) -> None:
        self._set_alarm(math.inf)
        self._deal()

    def _send(self, batches: Iterable[tuple[int, list[Client]]]) -> None:
        for id, batch in batches:
            self._couriers[id].offer(
                frames.Deal([(sock.family, peer) for sock, peer in batch]),
                [sock for sock, _ in batch],
                partial(self._on_answer, id, batch),
            )

    def _on_answer(self, id: int, batch: list[Client], taken: bool) -> None:
        for sock, _ in batch if taken else ():
            self._held.remove(sock)
            sock.close()
        self._dealing.answered(id, batch, self._loop.time(), taken=taken)
        self._deal()
