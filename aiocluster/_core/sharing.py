"""The `balanced` policy: how many of the waiting connections one worker should accept."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

HOLD = 0.001  # How long a worker that is ahead stays away from the listeners.
PATIENCE = 0.008  # How much of its own time a peer that is behind gets, to come for its share.
MEMORY = 10.0  # For this long after it has missed a turn, it gets only HOLD.
MAX_WAIT = 0.25  # For a peer that the kernel gives no time at all.

# Its pid, its connections, and a number that changes whenever its loop moves.
Peer = tuple[int, int, int]


def share(mine: int, others: Iterable[int], queued: int) -> int:
    """The queue fills up the emptiest workers first, as water would. This is our part of it."""
    total, filled = queued, 0
    for load in sorted([mine, *others]):
        if filled and total <= load * filled:
            break
        total, filled = total + load, filled + 1
    return max(-(-total // filled) - mine, 0)


@dataclass
class _Watch:
    beat: int
    since: float
    looked_at: float
    cpu: float | None = None
    spent: float = 0.0


class Sharer:
    """`cpu_if_runnable(pid)` is a process's CPU time, or None if it is asleep, stopped or dead.

    That tells a peer that is blocked from one that only waits for a core, and will come.
    """

    def __init__(self, cpu_if_runnable: Callable[[int], float | None]) -> None:
        self._cpu_if_runnable = cpu_if_runnable
        self._watched: dict[int, _Watch] = {}
        self._missed: dict[int, int] = {}  # Each one's beat when it missed its turn.
        self._suspect_until: dict[int, float] = {}

    def allowance(self, mine: int, peers: list[Peer], queued: int, now: float) -> int:
        """With 0, hold back and ask again."""
        if missed := self._missed:
            missed = self._missed = {pid: beat for pid, _, beat in peers if missed.get(pid) == beat}
            peers = [peer for peer in peers if peer[0] not in missed]
        if allowed := share(mine, [load for _, load, _ in peers], queued):
            self._watched.clear()
            return allowed
        for pid, load, beat in peers:
            if load < mine and self._has_missed_its_turn(pid, beat, now):
                missed[pid] = beat
                lately = {p: until for p, until in self._suspect_until.items() if until > now}
                self._suspect_until = lately | {pid: now + MEMORY}
        return share(mine, [load for pid, load, _ in peers if pid not in missed], queued)

    def relieve(self) -> None:
        """The queue has been emptied, so no one is late."""
        self._watched.clear()

    def _has_missed_its_turn(self, pid: int, beat: int, now: float) -> bool:
        watch = self._watched.get(pid)
        if watch is None or watch.beat != beat:
            self._watched[pid] = _Watch(beat, now, now)
            return False
        if (cpu := self._cpu_if_runnable(pid)) is None:
            watch.spent += min(now - watch.looked_at, PATIENCE / 2)  # One look proves little.
        elif watch.cpu is not None:
            watch.spent += cpu - watch.cpu
        watch.cpu, watch.looked_at = cpu, now
        patience = HOLD if now < self._suspect_until.get(pid, 0) else PATIENCE
        return watch.spent >= patience or now - watch.since >= MAX_WAIT
