"""What the supervisor wants done."""

from dataclasses import dataclass

from .._errors import Failure


@dataclass(frozen=True)
class StartTemplate:
    generation: int


@dataclass(frozen=True)
class EndTemplate:
    generation: int
    kill: bool


@dataclass(frozen=True)
class Fork:
    worker: int
    index: int
    generation: int


@dataclass(frozen=True)
class Serve:
    """Give a ready worker the listening sockets."""

    worker: int


@dataclass(frozen=True)
class Drain:
    """`stopping` means that no other worker will be there to take its clients."""

    worker: int
    reason: str
    timeout: float
    stopping: bool


@dataclass(frozen=True)
class Kill:
    worker: int
    reason: str


@dataclass(frozen=True)
class Reindex:
    worker: int
    index: int


@dataclass(frozen=True)
class RolloutBegan:
    generation: int


@dataclass(frozen=True)
class RolloutEnded:
    generation: int
    failure: Failure | None


@dataclass(frozen=True)
class Answer:
    ticket: int
    failure: Failure | None


@dataclass(frozen=True)
class Explain:
    """Tell the operator why something is not happening at once."""

    text: str


@dataclass(frozen=True)
class Finish:
    """Every process has ended."""


Action = (
    StartTemplate
    | EndTemplate
    | Fork
    | Serve
    | Drain
    | Kill
    | Reindex
    | RolloutBegan
    | RolloutEnded
    | Answer
    | Explain
    | Finish
)
