"""Our loggers, and the output of any record that the program has set up no handler for."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from select import PIPE_BUF

log = logging.getLogger("aiocluster")
access_log = logging.getLogger("aiocluster.access")

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_USUAL_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}

_process = "primary"


class _Text(logging.Formatter):
    """Every line names its process, so no text within a record can pass for another record."""

    _second, _stamp = 0, ""

    def format(self, record: logging.LogRecord) -> str:
        if (second := int(record.created)) != self._second:
            self._second = second
            self._stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))
        start = f"{self._stamp} {record.levelname} [{_process}] "
        text = super().format(record)
        if not text.isprintable():
            text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
            text = text.replace("\n", f"\n{start}| ")
        return start + text


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        fields = {
            "time": f"{second}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "worker": _process,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        for name in vars(record).keys() - _USUAL_FIELDS:
            value = getattr(record, name)
            if fields.setdefault(name, value) is not value and not record.name.startswith(log.name):
                fields[f"extra_{name}"] = value
        try:
            return json.dumps(fields, default=repr, allow_nan=False)
        except (TypeError, ValueError):  # An extra holds NaN, itself, or keys that are not text.
            plain = (str, int, type(None))
            return json.dumps(
                {k: v if isinstance(v, plain) else repr(v) for k, v in fields.items()}
            )


class _LastResort(logging.Handler):
    """One write for each record, which keeps those of several processes apart."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and not record.name.startswith(log.name):
            return  # As Python's own last resort has it.
        try:
            data = (self.format(record) + "\n").encode(errors="backslashreplace")
            for piece in self._pieces(data) if sys.stderr is not None else ():
                while piece:
                    piece = piece[os.write(2, piece) :]
        except OSError:
            pass  # A closed pipe or a full disk. There is nowhere to say so.
        except Exception:
            self.handleError(record)

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        """A full pipe mixes larger writes with those of other processes. Text goes in lines."""
        if len(data) <= PIPE_BUF or type(self.formatter) is not _Text or os.path.isfile(2):
            yield data
            return
        again = data[: data.index(b"] ")] + b"] | "
        for line in data.splitlines():
            start, at = b"", 0
            while at < len(line):
                room = PIPE_BUF - len(start) - 1
                part = line[at : at + room].decode(errors="ignore").encode()  # Whole characters.
                yield b"%b%b\n" % (start, part)
                start, at = again, at + len(part)


def _name_the_process(record: logging.LogRecord) -> bool:
    record.worker = _process
    return True


def configure_logging(level: str, format: str, process: str) -> None:
    global _process
    _process = process
    logging.lastResort = handler = _LastResort()
    handler.setFormatter(_Json() if format == "json" else _Text())
    if log.level == logging.NOTSET or level != "info":
        log.setLevel(level.upper())
    if access_log.level == logging.NOTSET:
        access_log.setLevel(logging.INFO)  # It has a switch of its own.
    for logger in (log, access_log):
        logger.addFilter(_name_the_process)
        logger.disabled = False  # dictConfig() silences every logger that it does not name.


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
