"""The primary's part in each policy: dealing, evening out, and where a moved connection goes."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Set
from functools import partial
from typing import TYPE_CHECKING

from .._channel import frames
from .._channel.scoreboard import BUSY, CONNECTIONS, HEARTBEAT
from .._core.evening import Evener
from .._os.accepting import home_of
from .dealer import Dealer
from .moves import Move

if TYPE_CHECKING:
    from .worker import WorkerProcess

STUCK_AFTER = 1.5  # Six missed heartbeats. What is offered cannot be taken back.


class Distribution:
    def __init__(
        self,
        policy: str,
        listeners: list[socket.socket],
        serving: Callable[[], list[WorkerProcess]],
    ) -> None:
        self.moved = 0
        self.dealer: Dealer | None = None
        self._sticky = policy == "sticky"
        self._indexes: list[int] = []
        self._serving = serving
        self._last_served: list[WorkerProcess] = []  # At a stop, they still take what is held.
        self._evener = Evener() if policy == "balanced" else None
        self._to_gain: dict[int, int] = {}
        if policy in ("round-robin", "sticky"):
            self.dealer = Dealer(listeners, sticky=self._sticky)

    def on_change(self) -> None:
        """Of who is serving, or of an index."""
        if self.dealer is None:
            return
        workers = [worker for worker in self._last_served or self._serving() if not worker.dead]
        self.dealer.seat({worker.id: (worker.index, worker.courier) for worker in workers})
        if self._sticky and (indexes := sorted(w.index for w in workers)) != self._indexes:
            self._indexes = indexes
            for worker in workers:
                worker.channel.send(frames.Seating(indexes))

    def stop(self) -> None:
        if self.dealer is not None:
            self._last_served = self._last_served or self._serving()
            self.dealer.stop()

    def finish(self) -> None:
        if self.dealer is not None:
            self.dealer.drop_the_rest()

    def move(self, source: WorkerProcess, frame: frames.Move, fds: list[int] | None) -> None:
        def answer(taken: list[bool]) -> None:
            self.moved += sum(taken)
            source.channel.send(frames.Moved(taken))

        Move(frame, fds, partial(self._route, source), answer)

    def even_out(self, now: float) -> None:
        if self._evener is None:
            return
        workers = {worker.id: worker for worker in self._responsive()}
        loads = {id: worker.counters()[BUSY] for id, worker in workers.items()}
        if changes := self._evener.plan(loads, now):
            self._to_gain = changes
            for id, change in changes.items():
                if change < 0:
                    workers[id].channel.send(frames.Shed(-change))

    def _responsive(self) -> list[WorkerProcess]:
        since = time.monotonic_ns() - STUCK_AFTER * 1e9
        return [w for w in self._serving() if not w.dead and w.counters()[HEARTBEAT] > since]

    def _route(
        self, source: WorkerProcess, sockets: list[socket.socket], refusers: Set[WorkerProcess]
    ) -> list[WorkerProcess | None]:
        willing = {w.index: w for w in self._responsive() if w not in refusers and w is not source}
        if not willing:
            return [None] * len(sockets)
        if self._sticky:  # Better to stay where it is for now than to meet a stranger.
            homes = (home_of(sock, self._indexes) for sock in sockets)
            return [None if home is None else willing.get(home) for home in homes]
        if source.state == "serving":
            return [self._next_to_gain(list(willing.values())) for _ in sockets]
        if successor := willing.get(source.index):  # That keeps the load as even as it was.
            return [successor] * len(sockets)
        loads = {worker: worker.counters()[CONNECTIONS] for worker in willing.values()}
        targets: list[WorkerProcess | None] = []
        for _ in sockets:
            targets.append(least := min(loads, key=loads.__getitem__))
            loads[least] += 1
        return targets

    def _next_to_gain(self, willing: list[WorkerProcess]) -> WorkerProcess | None:
        worker = next((w for w in willing if self._to_gain.get(w.id, 0) > 0), None)
        if worker is not None:
            self._to_gain[worker.id] -= 1
        return worker
