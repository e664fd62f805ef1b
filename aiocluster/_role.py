"""Which kind of process this is."""

from collections.abc import Callable
from typing import Any, NoReturn

# True in a template, and so in every worker.
supervised = False

# Set while a script is run again. Its serve() call hands over the app and lifespan, and stays.
on_serve: Callable[[object, Any], NoReturn] | None = None


def is_primary() -> bool:
    """False in a template or a worker, and so in a script that is run again to load the app."""
    return not supervised
