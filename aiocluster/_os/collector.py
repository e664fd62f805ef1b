"""The garbage collector."""

import gc

_DEFAULT_THRESHOLDS = (700, 2000)  # Up to Python 3.12, and after it.


def collect_less_often() -> None:
    """Imports, and each turn's requests, would set off collections that free nothing."""
    if gc.get_threshold()[0] in _DEFAULT_THRESHOLDS:
        gc.set_threshold(10_000)
