"""Telling from heartbeats that a loop is blocked, and when that has lasted too long."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

BEAT_EVERY = 0.25
REPORT_AFTER = 0.75  # From when we first saw the last beat. So any block of a second is caught.
REPORT_EVERY = 30.0  # For each worker.
MAX_STEP = 0.5  # If our own look is later than this, we were paused, and so perhaps was it.


class Verdict(Enum):
    BLOCKED = auto()
    HUNG = auto()


@dataclass
class _Pulse:
    beat: int
    still_for: float = 0.0
    reported: bool = False
    quiet_until: float = 0.0


class HangWatch:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = math.inf if timeout is None else timeout + BEAT_EVERY
        self._pulses: dict[int, _Pulse] = {}
        self._looked_at = -math.inf

    def look(self, beats: Mapping[int, int], now: float) -> Iterator[tuple[int, Verdict]]:
        """`beats` has a number for each worker, which changes whenever its loop moves."""
        step, self._looked_at = min(now - self._looked_at, MAX_STEP), now
        self._pulses = {id: self._pulses.get(id) or _Pulse(-1) for id in beats}
        for id, pulse in self._pulses.items():
            if pulse.beat != beats[id]:
                pulse.beat, pulse.still_for, pulse.reported = beats[id], 0.0, False
                continue
            pulse.still_for += step
            if pulse.still_for >= self._timeout:
                pulse.still_for, pulse.reported = 0.0, True  # In case it is spared.
                yield id, Verdict.HUNG
            elif (
                pulse.still_for >= REPORT_AFTER and not pulse.reported and now >= pulse.quiet_until
            ):
                pulse.reported, pulse.quiet_until = True, now + REPORT_EVERY
                yield id, Verdict.BLOCKED
