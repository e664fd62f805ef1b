"""A worker's hold on the listening sockets, under each policy."""

import asyncio
import socket
from time import monotonic_ns

from .._channel.scoreboard import ASIDE_UNTIL, CONNECTIONS, HEARTBEAT, SERVING, Scoreboard, Slot
from .._core.sharing import HOLD, Sharer
from .._engines.base import Engine, Host
from .._os.accepting import BATCH, RETRY_AFTER, Acceptor
from .._os.descriptors import private
from .._os.listeners import count_queued
from .._os.processes import cpu_if_runnable


def start_accepting(
    fds: list[int], engine: Engine, policy: str, scoreboard: Scoreboard, slot: int
) -> Acceptor:
    listeners = [private(socket.socket(fileno=fd)) for fd in fds]
    for listener in listeners:
        listener.setblocking(False)
        if listener.family != socket.AF_UNIX:
            # Wake us when the request is there too, or after a second of silence. In another
            # protocol, the server may be the first to speak.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, engine.speaks_http)
    acceptor = (
        Balanced(listeners, engine, scoreboard, slot)
        if policy == "balanced"
        else Acceptor(listeners, engine.adopt)
    )
    # Under the others the primary accepts. If it dies, we still take what it left in the queue.
    if policy in ("balanced", "shared"):
        acceptor.resume()
    return acceptor


def stop_accepting(acceptor: Acceptor, host: Host, *, stopping: bool) -> None:
    """At a stop, the queue's requests are ours to answer, even if they must wait for room."""

    async def take_the_rest() -> None:
        try:
            while not acceptor.take_queued():
                await asyncio.sleep(RETRY_AFTER)
        finally:
            acceptor.close()

    if stopping and not acceptor.take_queued():
        host.work.add(task := host.loop.create_task(take_the_rest()))
        task.add_done_callback(host.work.discard)
    else:
        acceptor.close()


class Balanced(Acceptor):
    def __init__(
        self, listeners: list[socket.socket], engine: Engine, scoreboard: Scoreboard, slot: int
    ) -> None:
        super().__init__(listeners, engine.adopt)
        self._scoreboard = scoreboard
        self._slot: Slot = scoreboard[slot]
        self._sharer = Sharer(cpu_if_runnable)

    def resume(self) -> None:
        if not any(map(count_queued, self._listeners)):
            self._sharer.relieve()
        super().resume()

    def _on_readable(self, listener: socket.socket, family: int) -> None:
        slot, now = self._slot, monotonic_ns()
        slot[HEARTBEAT] = now
        me, mine = slot[SERVING], slot[CONNECTIONS]
        # Before the queue is counted, so that no connection is counted both there and here.
        rows = self._scoreboard.rows(SERVING, CONNECTIONS, HEARTBEAT, ASIDE_UNTIL)
        peers = [row[:3] for row in rows if row[0] and row[0] != me and row[3] < now]
        allowed = BATCH
        if peers:
            if not (queued := count_queued(listener)):
                self._sharer.relieve()
                return
            allowed = self._sharer.allowance(mine, peers, queued, now / 1e9)  # type: ignore[arg-type]
        if allowed:
            self._accept(listener, family, min(allowed, BATCH))
        else:
            self.pause(HOLD)

    def _wait_for_room(self) -> None:
        self._slot[ASIDE_UNTIL] = monotonic_ns() + int(2 * RETRY_AFTER * 1e9)
        super()._wait_for_room()
