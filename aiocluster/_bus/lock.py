"""Holding a lock. The hub keeps the queue; this waits its turn, and watches its lease."""

import asyncio
import concurrent.futures
import math
import time

from .._errors import LockLostError
from .codec import CALL, CANCEL, HUB
from .end import End
from .sync import loop_of

_HUB_PATIENCE = 1.0


class Lock:
    """It is not re-entrant. Tasks may share one, as they would an asyncio.Lock."""

    def __init__(self, end: End, key: str, timeout: float | None) -> None:
        self._end = end
        self._key = key
        self._timeout = timeout
        self._holds: dict[asyncio.Task[object] | None, _Hold] = {}

    async def __aenter__(self) -> None:
        end = self._end
        end.require_link()
        id, call = end.begin(HUB)
        hold = _Hold(end, id)
        try:
            # With a timeout, the hub says when the wait begins, so that 0 still takes a free lock.
            call.on_progress = lambda _: call.fail_after(self._timeout, self._too_late)
            if self._timeout is not None:
                call.fail_after(self._timeout + _HUB_PATIENCE, self._too_late)
            end.emit(CALL, HUB, id, self._key, ["lock"])
            await call.future
            if not hold.begin():
                raise self._lost()
        except BaseException:
            hold.end()  # The grant may be on its way. This gives it back.
            raise
        finally:
            del end.calls[id]
            call.fail_after(None, self._too_late)
        self._holds[hold.task] = hold

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # An async generator may leave it in another task than the one that entered.
        hold = self._holds.pop(asyncio.current_task(), None) or self._holds.popitem()[1]
        hold.end()
        if hold.lost and hold.task is not None and not hold.task.uncancel():
            raise self._lost() from None

    def _too_late(self) -> TimeoutError:
        return TimeoutError(f"The lock {self._name} could not be had in {self._timeout:g} s.")

    def _lost(self) -> LockLostError:
        return LockLostError(f"The lease of the lock {self._name} was lost: another may hold it.")

    @property
    def _name(self) -> str:
        return repr(self._key.removeprefix("user:"))


class _Hold:
    """The holder times its own lease, so it stops even if the primary is paused or dead."""

    def __init__(self, end: End, id: int) -> None:
        self.task = asyncio.current_task()
        self.lost = False
        self._end = end
        self._id = id
        self._until = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._begun = False
        end.leases[id] = self._renew

    def begin(self) -> bool:
        self._begun = self._until > time.monotonic()
        if self._begun:
            self._renew(self._until)
        return self._begun

    def end(self) -> None:
        del self._end.leases[self._id]
        if self._timer is not None:
            self._timer.cancel()
        self._end.emit(CANCEL, HUB, self._id, "", None)

    def _renew(self, until: float) -> None:
        self._until = until
        if self._timer is not None:
            self._timer.cancel()
        if self._begun and until < math.inf:
            left = max(until - time.monotonic(), 0)
            self._timer = asyncio.get_running_loop().call_later(left + 0.002, self._check)

    def _check(self) -> None:
        if self._end.link is not None:
            self._end.link.read()  # If our loop was blocked, renewals are waiting.
        if self._until <= time.monotonic() and not self.lost and self.task is not None:
            self.lost = True
            self.task.cancel()


class SyncLock:
    """A task holds it for the thread. A thread cannot be cancelled, so it learns of a loss late."""

    def __init__(self, end: End, lock: Lock) -> None:
        self._end = end
        self._lock = lock

    def __enter__(self) -> None:
        taken: concurrent.futures.Future[None] = concurrent.futures.Future()
        finished: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def hold() -> None:
            async with self._lock:
                taken.set_result(None)
                await asyncio.shield(asyncio.wrap_future(finished))

        loop = loop_of(self._end)
        holding = asyncio.run_coroutine_threadsafe(hold(), loop)
        concurrent.futures.wait([taken, holding], return_when=concurrent.futures.FIRST_COMPLETED)
        if not taken.done():
            holding.result()
        self._holding, self._finished = holding, finished

    def __exit__(self, *_: object) -> None:
        holding = self._holding  # The next holder of this object will replace it.
        self._finished.set_result(None)
        holding.result()
