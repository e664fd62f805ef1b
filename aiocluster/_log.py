"""Our logger, and its output when the program has set up none."""

import logging
import sys

log = logging.getLogger("aiocluster")


class _Fallback(logging.Handler):
    """Writes to standard error for as long as no other handler would get the record."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not logging.root.handlers:
            try:
                sys.stderr.write(self.format(record) + "\n")
                sys.stderr.flush()
            except Exception:
                self.handleError(record)


_fallback = _Fallback()


def configure_logging(level: str, process: str) -> None:
    layout = f"%(asctime)s %(levelname)s [{process}] %(message)s"
    _fallback.setFormatter(logging.Formatter(layout, "%Y-%m-%d %H:%M:%S"))
    log.addHandler(_fallback)
    if log.level == logging.NOTSET or level != "info":
        log.setLevel(level.upper())


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
