"""Routing. The hub never stops reading: what it holds is bounded by its senders' credit."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from ..._os.memory import within_cap
from .. import codec
from ..codec import ANY, BROADCAST, CALL, CANCEL, EVERY_WORKER, MARK, MEMBER, Envelope, pack
from ..credit import WINDOW
from ..end import End
from ..link import Link, Loopback
from .backend import Backend, Caller
from .fanout import Fanout
from .jobs import Jobs

# Replies need no credit, so this is the bound on those that a worker has asked for and not read.
MAX_BACKLOG = 256 * 1024 * 1024
MAX_DEFERRED_CALLS = 1_000_000

_RETRY_AFTER = 0.001
_DESTINATION = itemgetter(1)


class Hub:
    def __init__(
        self,
        backend: Backend,
        *,
        load: Callable[[int], int] = lambda worker: 0,
        on_missed: Callable[[int], None] = lambda worker: None,
        on_dropped: Callable[[str, str], None] = lambda type, why: None,
    ) -> None:
        """`on_missed` is told of a worker that has missed messages, and must be replaced."""
        self.backend = backend
        self.received = 0
        self.jobs = Jobs(self._tell, load, on_dropped)
        self._max_backlog = within_cap(MAX_BACKLOG)
        self._on_missed = on_missed
        self._on_dropped = on_dropped
        self._links: dict[int, Link] = {}
        self._states: dict[int, str] = {}  # Of the workers.
        self._audience: dict[int, Link] = {}  # Those of them that have missed no broadcast.
        self._fanouts: dict[int, Fanout] = {}
        self._locks: dict[int, dict[int, str]] = {}  # By holder or waiter, and then by its call.
        self._deferred: dict[int, deque[tuple[Caller, str, list[Any]]]] = {}

    @property
    def backlog(self) -> int:
        return sum(len(link.unsent) for link in self._links.values())

    def connect(self, id: int, end: End, loop: asyncio.AbstractEventLoop) -> None:
        """An end in this process."""
        end.connect(id, Loopback(partial(self.receive, id)), loop)
        self.attach(id, Loopback(end.receive))
        end.inbox.open()

    def attach(self, id: int, link: Link) -> None:
        self._links[id] = link
        self._locks[id] = {}
        for worker, state in self._states.items():
            link.put([MEMBER, worker, 0, state, None])

    def set_state(self, worker: int, state: str) -> None:
        link = self._links[worker]
        if worker not in self._states:
            self._audience[worker] = link
            self.jobs.join(worker, link)
        self._states[worker] = state
        self._announce(worker, state)
        if state == "serving":
            link.read()  # To know its handlers before it is dealt any job.
        self.jobs.set_serving(worker, state == "serving")

    def detach(self, worker: int) -> None:
        """Only once it is dead for certain, since this frees its locks."""
        link = self._links[worker]
        link.read()  # Its last words count.
        link.close()
        for id in reversed(list(self._locks[worker])):
            self._unlock(worker, id)
        del self._links[worker], self._states[worker], self._locks[worker]
        if fanout := self._fanouts.pop(worker, None):
            fanout.close()
        self._leave_audience(worker)
        self.jobs.leave(worker)
        self._announce(worker, "exited")

    def give_up_on(self, worker: int) -> None:
        if worker in self._audience:
            self._leave_audience(worker)
            self._on_missed(worker)

    def hurry(self, sender: int) -> None:
        """Its broadcasts cannot wait any longer for whoever is holding them up."""
        if fanout := self._fanouts.get(sender):
            fanout.move_on()

    def receive(self, sender: int, envelopes: Sequence[Envelope]) -> None:
        self.received += len(envelopes)
        for to, run in groupby(envelopes, _DESTINATION):
            if to >= 0:  # Passed on together, which is most of the speed of a flood.
                passing = list(run)
                for envelope in passing:
                    envelope[1] = sender
                self._tell(to, *passing)
            else:
                for envelope in run:
                    self._handle(sender, to, envelope)

    def _handle(self, sender: int, to: int, envelope: Envelope) -> None:
        if envelope[0] == CALL:
            self._call(sender, *envelope[2:])
        elif to == EVERY_WORKER:
            self._broadcast(sender, envelope)
        else:
            self._keep_books(sender, envelope)

    def _tell(self, to: int, *envelopes: Envelope) -> None:
        if (link := self._links.get(to)) is None:
            for op, _, id, type, _ in envelopes:
                if op == codec.MESSAGE and not id:
                    self._on_dropped(type, f"worker {to} has exited")
        elif len(link.unsent) < self._max_backlog:
            link.put(*envelopes)
        else:
            self._cut_off(to)

    def _cut_off(self, worker: int) -> None:
        """All of its calls then fail, and none is left to wait in silence."""
        self._links[worker].close()
        self.give_up_on(worker)

    def _announce(self, worker: int, state: str) -> None:
        line = pack([MEMBER, worker, 0, state, None])
        for link in self._links.values():
            link.write(line)

    def _broadcast(self, sender: int, envelope: Envelope) -> None:
        envelope[1] = sender if envelope[0] == BROADCAST else ~sender
        if envelope[0] == MARK:
            if sender not in self._fanouts:
                self._fanouts[sender] = Fanout(
                    lambda total: self._tell(sender, [codec.CREDIT, EVERY_WORKER, 0, "", total]),
                    self.give_up_on,
                )
            self._fanouts[sender].mark(envelope[4], self._audience)
        line = pack(envelope)
        for link in self._audience.values():
            link.write(line)

    def _leave_audience(self, worker: int) -> None:
        self._audience.pop(worker, None)
        for fanout in self._fanouts.values():
            fanout.forget(worker)

    def _call(self, sender: int, id: int, key: str, arguments: list[Any]) -> None:
        caller, name = Caller(self._links[sender], id), arguments[0]
        arguments[0] = key
        if name == "lock":
            self._locks[sender][id] = key
            self.backend.lock(caller, key)
        elif name == "ping":
            caller.answer(None)
        elif sender not in self._deferred and self._has_room(caller):
            self.backend.call(caller, name, arguments)
        else:  # A small call can have a large answer, so those are made only as they are read.
            if sender not in self._deferred:
                self._deferred[sender] = deque()
                asyncio.get_running_loop().call_later(_RETRY_AFTER, self._resume_calls, sender)
            self._deferred[sender].append((caller, name, arguments))
            if len(self._deferred[sender]) == MAX_DEFERRED_CALLS:
                self._cut_off(sender)

    def _has_room(self, caller: Caller) -> bool:
        return len(caller.link.unsent) < WINDOW and not self.backend.busy

    def _resume_calls(self, sender: int) -> None:
        calls = self._deferred[sender]
        while calls and sender in self._links and self._has_room(calls[0][0]):
            self.backend.call(*calls.popleft())
        if calls and sender in self._links:
            asyncio.get_running_loop().call_later(_RETRY_AFTER, self._resume_calls, sender)
        else:
            del self._deferred[sender]

    def _unlock(self, sender: int, id: int) -> None:
        if (key := self._locks[sender].pop(id, None)) is not None:
            self.backend.unlock(Caller(self._links[sender], id), key)

    def _keep_books(self, sender: int, envelope: Envelope) -> None:
        op, to, id, type, data = envelope
        if op == codec.MESSAGE:
            self.jobs.submit(sender, id, type, data)
        elif op == codec.DONE:
            self.jobs.done(sender, type, data, id)
        elif op == codec.TAKEN:
            self.jobs.taken(sender, type)
        elif op == codec.HANDLES:
            self.jobs.handles(sender, type, data)
        elif op == MARK:
            self.jobs.ledger.mark(sender, data)
        elif op == CANCEL and to == ANY:
            self.jobs.cancel(sender, id)
        elif op == CANCEL:
            self._unlock(sender, id)
        elif op == codec.CREDIT and (fanout := self._fanouts.get(data[0])):
            fanout.credit(sender, data[1])
