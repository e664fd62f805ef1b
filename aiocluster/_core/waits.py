"""Requests that are answered once the workers are as they should be."""

from dataclasses import dataclass

from .._errors import Failure
from .actions import Answer
from .fleet import Fleet, State


@dataclass(frozen=True)
class _Wait:
    ticket: int
    leaving: frozenset[int]
    outcome: Failure | None


class Waits:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._waits: list[_Wait] = []

    def add(
        self, ticket: int, leaving: frozenset[int] = frozenset(), outcome: Failure | None = None
    ) -> None:
        """Answer with `outcome` once each index is served, and none by one of `leaving`."""
        self._waits.append(_Wait(ticket, leaving, outcome))

    def answer_those_done(self) -> None:
        """Each index is served."""
        if self._waits:
            active = {w.id for w in self._fleet.workers.values() if w.state is not State.DRAINING}
            for wait in [wait for wait in self._waits if wait.leaving.isdisjoint(active)]:
                self._waits.remove(wait)
                self._fleet.actions.append(Answer(wait.ticket, wait.outcome))

    def give_up(self, failure: Failure) -> None:
        """New workers do not start. Those who wait for some are told, and the old ones stay."""
        for wait in self._waits:
            told = failure
            if wait.outcome is not None:
                stuck = "Some workers still run the new code, since the rollback failed too:"
                told = Failure(
                    f"{wait.outcome.summary} {stuck} {failure.summary}", wait.outcome.traceback
                )
            self._fleet.actions.append(Answer(wait.ticket, told))
        self._waits.clear()
        for worker in self._fleet.workers.values():
            if worker.outdated is not None and not worker.outdated.insist:
                worker.outdated = None
