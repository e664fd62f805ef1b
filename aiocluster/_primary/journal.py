"""What has happened lately, and how often in all."""

import time
from collections import Counter, deque
from typing import Any

from .._events import (
    Event,
    Notice,
    ReloadFailed,
    ReloadFinished,
    ReloadStarted,
    WorkerDraining,
    WorkerExited,
    WorkerReady,
    WorkerStarted,
)

# Each is counted from zero, so that the first one shows as a rise.
_REASONS = "crash hung start_failed reload rollback restart max_requests max_memory max_age other"
_NOT_REPLACED = ("stop", "scale", "removed", "not needed")


class Journal:
    def __init__(self) -> None:
        self.recent: deque[dict[str, Any]] = deque(maxlen=50)
        self.restarts = Counter(dict.fromkeys(_REASONS.split(), 0))
        self.reloads = Counter(finished=0, failed=0)

    def note(self, event: Event) -> None:
        match event:
            case WorkerStarted():
                return
            case ReloadFinished():
                self.reloads["finished"] += 1
            case ReloadFailed():
                self.reloads["failed"] += 1
            case WorkerExited(worker, reason=reason) if reason not in _NOT_REPLACED:
                if not worker._process.has_served:
                    reason = "start_failed"
                elif reason not in self.restarts:
                    reason = "other" if event.expected else "crash"
                self.restarts[reason] += 1
        self.recent.append({"time": round(time.time(), 3), "text": describe(event)})


def describe(event: Event) -> str:
    match event:
        case ReloadStarted(generation):
            return f"Loading generation {generation}."
        case ReloadFinished(generation):
            return f"Generation {generation} has taken over."
        case ReloadFailed(generation, error):
            return f"Generation {generation} failed. {error.summary}"
        case WorkerStarted(worker):
            return f"Worker {worker.id} is starting."
        case WorkerReady(worker):
            return f"Worker {worker.id} is serving."
        case WorkerDraining(worker, reason):
            return f"Worker {worker.id} is draining: {reason}."
        case WorkerExited(worker, reason=reason):
            return f"Worker {worker.id} has ended: {reason}."
        case Notice(text):
            return text
    raise TypeError(event)
