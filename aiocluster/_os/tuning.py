"""Defaults of the interpreter and the allocator that do not suit a server."""

import gc

_DEFAULT_THRESHOLDS = (700, 2000)  # Up to Python 3.12, and after it.


def collect_less_often() -> None:
    """Imports, and each turn's requests, would set off collections that free nothing."""
    if gc.get_threshold()[0] in _DEFAULT_THRESHOLDS:
        gc.set_threshold(10_000)


def keep_freed_buffers() -> None:
    """glibc gives large buffers back to the kernel, and each read then faults in new pages.

    Once it has seen a block of some size freed, it keeps up to twice that: see M_MMAP_THRESHOLD
    in mallopt(3). The block is never touched, and a threshold that the user has set still holds.
    """
    bytes(4 * 1024 * 1024)
