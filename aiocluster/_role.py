"""Which kind of process this is."""

from collections.abc import Callable
from typing import NoReturn

# True in a template, and so in every worker.
supervised = False

# Set while a script is run again. Its serve() call hands over its arguments, and stays.
on_serve: Callable[..., NoReturn] | None = None


def is_primary() -> bool:
    """False in a template or a worker, and so in a script that is run again to load the app."""
    return not supervised
