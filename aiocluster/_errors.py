"""The exceptions that users catch, and the plain record of a failure that crosses processes."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

_MAX_TEXT = 8000  # Even with every character escaped, it fits in one control frame.
_OUR_FILES = (os.path.dirname(__file__) + os.sep, "<frozen importlib", "<frozen runpy")


@dataclass(frozen=True)
class Failure:
    """Why something did not start: one line, and the app's traceback if it raised."""

    summary: str
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.summary}\n{self.traceback}".rstrip()

    @classmethod
    def of(cls, error: BaseException, doing: str) -> Self:
        if isinstance(error, StartError):
            return cls(error.summary[:_MAX_TEXT], error.traceback)
        if isinstance(error, SettingsError):
            return cls(str(error))
        report = traceback.TracebackException.from_exception(error)
        theirs = [frame for frame in report.stack if not frame.filename.startswith(_OUR_FILES)]
        if theirs or isinstance(error, SyntaxError):
            report.stack[:] = theirs
        return cls(f"The app raised {type(error).__name__} {doing}.", _shorten(report))


def _shorten(report: traceback.TracebackException) -> str:
    text = "".join(report.format()).rstrip()
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[: _MAX_TEXT // 2]}\n[...]\n{text[-_MAX_TEXT // 2 :]}"


class ClusterError(Exception):
    """The base of every error that aiocluster raises."""

    exit_code = 1


class SettingsError(ClusterError, ValueError):
    """A setting or an argument is wrong."""

    exit_code = 2


class _WithTraceback(ClusterError):
    def __init__(self, summary: str, traceback: str = "") -> None:
        super().__init__(str(Failure(summary, traceback)))
        self.summary = summary
        self.traceback = traceback


class StartError(_WithTraceback):
    """The app did not load or start. `traceback` is the app's own, if it raised."""

    exit_code = 3


class ReloadError(_WithTraceback):
    """The new code did not load or start. `traceback` is the app's own, if it raised."""

    exit_code = 3

    def __init__(self, summary: str, traceback: str = "", serving: int | None = None) -> None:
        state = f" Generation {serving} is still serving." if serving else ""
        super().__init__(f"Reload failed. {summary}{state}", traceback)
        self.summary = summary


class ListenError(ClusterError):
    """An address cannot be listened on."""

    exit_code = 4


class NotInClusterError(ClusterError, RuntimeError):
    """A call that needs a running cluster was made outside one."""


class WorkerGoneError(ClusterError):
    """The process that was addressed has exited, or never existed."""


class BusFullError(ClusterError):
    """A receiver has stopped taking messages."""


class NoHandlerError(ClusterError):
    """A request reached a process that has no handler for its type."""


class RemoteError(_WithTraceback):
    """A handler raised in another process. `traceback` is from there."""


class StateFullError(ClusterError):
    """The shared state is at its size limit. Nothing was written, and nothing was evicted."""


class StateUnavailableError(ClusterError):
    """Redis cannot be reached. A write that fails this way may still have taken effect."""


class LockLostError(ClusterError):
    """A lock's lease in Redis was lost, so its holder was cancelled."""


class SubscriptionOverflowError(ClusterError):
    """A listener fell too far behind."""


@contextlib.contextmanager
def exiting_on_error() -> Iterator[None]:
    """Our errors say all that is needed. Our traceback would only bury the app's."""
    try:
        yield
    except ClusterError as error:
        print(f"aiocluster: {error}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None
