"""The `balanced` policy: how many of the waiting connections one worker should accept."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

HOLD = 0.001  # How long a worker that is ahead stays away from the listeners.
PATIENCE = 0.008  # How much of its own time a peer that is behind gets, to come for its share.
MEMORY = 10.0  # For this long after it has missed a turn, it gets only HOLD.
HELP_FOR = 1.0  # How long we take our half regardless, once short connections are the work.
CHURN_TURNS, CHURN_WITHIN = 50, 0.1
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
    """Of a peer that is behind, while connections wait for it."""

    first_load: int
    beat: int
    since: float  # That beat.
    looked_at: float
    turns: int = 0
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
        self._helping_until = 0.0
        self._run = (0.0, 0, 0)  # When our latest turns began, our load then, and how many.

    def allowance(self, mine: int, peers: list[Peer], queued: int, now: float) -> int:
        """With 0, hold back and ask again."""
        if now < self._helping_until:
            return -(-queued // 2)
        if missed := self._missed:
            missed = self._missed = {pid: beat for pid, _, beat in peers if missed.get(pid) == beat}
            peers = [peer for peer in peers if peer[0] not in missed]
        loads = [load for _, load, _ in peers]
        if allowed := share(mine, loads, queued):
            self._watched.clear()
            self._notice_churn(mine, now)
            return allowed
        least = min(loads, default=0)
        for pid, load, beat in peers:
            if load >= mine:
                continue
            watch = self._watched.get(pid)
            if watch is None or watch.beat != beat:
                if self._is_swamped(pid, load, beat, now, is_least=load == least):
                    self._watched.clear()
                    self._helping_until = now + HELP_FOR
                    return 1
            elif self._has_missed_its_turn(pid, watch, now):
                missed[pid] = beat
                lately = {p: until for p, until in self._suspect_until.items() if until > now}
                self._suspect_until = lately | {pid: now + MEMORY}
        return share(mine, [load for pid, load, _ in peers if pid not in missed], queued)

    def relieve(self) -> None:
        """The queue has been emptied, so no one is late."""
        self._watched.clear()

    def _notice_churn(self, mine: int, now: float) -> None:
        """If turn after turn adds nothing to our load, holding back would only cost time."""
        since, load, turns = self._run
        if now - since > CHURN_WITHIN:
            self._run = now, mine, 1
        elif turns < CHURN_TURNS:
            self._run = since, load, turns + 1
        elif mine - load < turns / 2:
            self._helping_until = now + HELP_FOR

    def _is_swamped(self, pid: int, load: int, beat: int, now: float, *, is_least: bool) -> bool:
        """It takes turn after turn, its connections end as fast, and still more are waiting.

        That is work to share, however many idle connections we hold.
        """
        earlier = self._watched.get(pid) if is_least else None
        first_load, turns = (earlier.first_load, earlier.turns + 1) if earlier else (load, 0)
        self._watched[pid] = _Watch(first_load, beat, now, now, turns)
        return turns >= 4 and load - first_load < turns / 2

    def _has_missed_its_turn(self, pid: int, watch: _Watch, now: float) -> bool:
        if (cpu := self._cpu_if_runnable(pid)) is None:
            watch.spent += min(now - watch.looked_at, PATIENCE / 2)  # One look proves little.
        elif watch.cpu is not None:
            watch.spent += cpu - watch.cpu
        watch.cpu, watch.looked_at = cpu, now
        patience = HOLD if now < self._suspect_until.get(pid, 0) else PATIENCE
        return watch.spent >= patience or now - watch.since >= MAX_WAIT
