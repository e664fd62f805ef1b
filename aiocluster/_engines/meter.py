"""Counting and timing requests, and the access log."""

from __future__ import annotations

import logging
from bisect import bisect_left
from itertools import accumulate
from time import monotonic
from typing import TYPE_CHECKING

from .._core.merging import Family, counter
from .._log import access_log

if TYPE_CHECKING:
    from .http import HttpConnection

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_CLASSES = ("none", "1xx", "2xx", "3xx", "4xx", "5xx")
_MAX_LOGGED_BYTES = 2048  # Of a request's first line.


class Meter:
    __slots__ = ("_buckets", "_seconds", "_statuses", "logs")

    def __init__(self, *, logs: bool = False) -> None:
        self.logs = logs
        self._statuses = [0] * 1000  # 0 is for a request that got no response.
        self._buckets = [0] * (len(BOUNDS) + 1)  # Most are in the first, which is left to a sum.
        self._seconds = 0.0

    def count(self, connection: HttpConnection) -> None:
        """The request that has just ended on it."""
        began, status = connection.began, connection.status
        seconds = monotonic() - began if began else 0.0  # It may have begun before we did.
        connection.status = 0
        self._statuses[status] += 1
        if status != 101:  # A WebSocket's life is no latency.
            self._seconds += seconds
            if seconds > 0.001:
                self._buckets[bisect_left(BOUNDS, seconds)] += 1
        if self.logs:
            _log_access(connection, status, seconds)

    def families(self) -> list[Family]:
        duration = "aiocluster_request_duration_seconds"
        classes = [sum(self._statuses[at : at + 100]) for at in range(0, 1000, 100)]
        classes[5:] = [sum(classes[5:])]
        by_class = dict(zip(_CLASSES, classes, strict=True))
        quickest = sum(classes) - self._statuses[101] - sum(self._buckets)
        counts = [quickest + slower for slower in accumulate(self._buckets)]
        bounds = [*map(str, BOUNDS), "+Inf"]
        return [
            counter("requests", "Requests, by the class of their status.", by_class, "status"),
            Family(
                duration,
                "histogram",
                "From a request's head to the end of its response.",
                [
                    *(
                        (f"{duration}_bucket", {"le": bound}, number)
                        for bound, number in zip(bounds, counts, strict=True)
                    ),
                    (f"{duration}_count", {}, counts[-1]),
                    (f"{duration}_sum", {}, self._seconds),
                ],
            ),
        ]


def _log_access(connection: HttpConnection, status: int, seconds: float) -> None:
    peer = connection.peername[0] if type(connection.peername) is tuple else "-"
    line, client = connection.first_line, connection.forwarded_for or peer
    connection.first_line, connection.forwarded_for = b"", None
    if not access_log.isEnabledFor(logging.INFO):
        return
    request = line[:_MAX_LOGGED_BYTES].decode("latin-1")
    if not (request.isascii() and request.isprintable()) or '"' in request or "\\" in request:
        request = request.encode("unicode_escape").decode().replace('"', r"\x22")
    text = f'{client} "{request}" {status or "-"} {seconds * 1000:.1f}ms'
    # Not info(), which would search the stack for its caller.
    record = access_log.makeRecord(access_log.name, logging.INFO, __file__, 0, text, (), None)
    vars(record).update(client=client, request=request, status=status, duration=round(seconds, 6))
    access_log.handle(record)
