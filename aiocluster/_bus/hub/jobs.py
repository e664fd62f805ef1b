"""Messages to ANY: each goes to the least busy worker that has a free slot for it."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from ..codec import ANY, CANCEL, CREDIT, FAIL, JOB, Envelope
from ..credit import WINDOW, Ledger, gone
from ..inbox import MAX_CONCURRENCY
from ..link import Link


@dataclass
class _Worker:
    id: int
    link: Link
    serving: bool = False
    limits: dict[str, int | None] = field(default_factory=dict)  # Of the types that it handles.
    running: Counter[str] = field(default_factory=Counter)
    total: int = 0
    last_chosen: int = 0


@dataclass(eq=False)
class _Job:
    sender: int
    id: int
    type: str
    data: object
    cost: int = 0
    worker: _Worker | None = None


class Jobs:
    def __init__(
        self,
        tell: Callable[[int, Envelope], None],
        load: Callable[[int], int],
        dropped: Callable[[str, str], None],
    ) -> None:
        """`load` is how many HTTP requests a worker has in flight."""
        self.ledger = Ledger(lambda sender, total: tell(sender, [CREDIT, ANY, 0, "", total]))
        self._dropped = dropped
        self._tell = tell
        self._load = load
        self._workers: dict[int, _Worker] = {}
        self._queues: dict[str, OrderedDict[_Job, None]] = {}
        self._requests: dict[tuple[int, int], _Job] = {}
        self._turns = count(1)
        self._stopping = False

    def join(self, id: int, link: Link) -> None:
        self._workers[id] = _Worker(id, link)

    def set_serving(self, id: int, serving: bool) -> None:
        self._workers[id].serving = serving
        self._deal_all()

    def leave(self, id: int) -> None:
        worker = self._workers.pop(id)
        self.ledger.forget(id)
        for key, job in list(self._requests.items()):
            if job.worker is worker:  # At most once: it may have run, so it is not dealt again.
                del self._requests[key]
                self._fail(job, str(gone(id)))
            elif job.sender == id:
                self.cancel(*key)

    def stop(self) -> None:
        self._stopping = True
        self._deal_all()

    def handles(self, id: int, type: str, concurrency: int | None) -> None:
        if worker := self._workers.get(id):
            worker.limits[type] = concurrency
            self._deal(type)

    def submit(self, sender: int, id: int, type: str, data: object) -> None:
        job = _Job(sender, id, type, data)
        if id:
            self._requests[sender, id] = job
        if type in self._queues or not self._place(job):
            job.cost = self.ledger.hold(sender, type, data)
            self._queues.setdefault(type, OrderedDict())[job] = None

    def cancel(self, sender: int, id: int) -> None:
        if (job := self._requests.get((sender, id))) is None:
            return
        if job.worker is not None:
            job.worker.link.put([CANCEL, sender, id, "", None])
        else:
            del self._requests[sender, id]
            self._dequeue(job)

    def taken(self, id: int, type: str) -> None:
        if worker := self._workers.get(id):
            worker.running[type] += 1
            worker.total += 1

    def done(self, id: int, type: str, sender: int, request: int) -> None:
        if worker := self._workers.get(id):
            worker.running[type] -= 1
            worker.total -= 1
            if not worker.running[type]:
                del worker.running[type]
            self._requests.pop((sender, request), None)
            self._deal_all()

    def _deal_all(self) -> None:
        for type in list(self._queues):
            self._deal(type)

    def _deal(self, type: str) -> None:
        while queue := self._queues.get(type):
            job = next(iter(queue))
            if not self._place(job, queued=True):
                return

    def _dequeue(self, job: _Job) -> None:
        del (queue := self._queues[job.type])[job]
        if not queue:
            del self._queues[job.type]
        self.ledger.release(job.sender, job.cost)

    def _place(self, job: _Job, *, queued: bool = False) -> bool:
        """Returns False if it has to wait."""
        # At a stop the others may exit at any moment. Its sender is there for as long as it waits.
        worker = self._workers.get(job.sender) if self._stopping else self._choose(job.type)
        if worker is None and not self._stopping:
            return False
        if queued:
            self._dequeue(job)
        if worker is None:
            self._requests.pop((job.sender, job.id), None)
            self._fail(job, "The cluster is stopping, so no worker takes jobs.")
            return True
        data, job.data, job.worker, worker.last_chosen = job.data, None, worker, next(self._turns)
        self.taken(worker.id, job.type)
        worker.link.put([JOB, job.sender, job.id, job.type, data])
        return True

    def _choose(self, type: str) -> _Worker | None:
        serving = [worker for worker in self._workers.values() if worker.serving]
        # If none has a handler, one of them says so, or has a listener.
        able = [worker for worker in serving if type in worker.limits] or serving
        free = [
            worker
            for worker in able
            if worker.running.get(type, 0) < (worker.limits.get(type) or MAX_CONCURRENCY)
            and not (worker.total and len(worker.link.unsent) >= WINDOW)
        ]
        return min(free, key=lambda w: (w.total + self._load(w.id), w.last_chosen), default=None)

    def _fail(self, job: _Job, why: str) -> None:
        if job.id:
            self._tell(job.sender, [FAIL, ANY, job.id, "WorkerGoneError", [why]])
        else:
            self._dropped(job.type, "the cluster is stopping")
