"""What an app registers to run in each worker."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

Lifespan = Callable[[], AsyncIterator[Any]] | Callable[[], AbstractAsyncContextManager[Any]]
L = TypeVar("L", bound=Lifespan)

lifespans: list[Lifespan] = []


def lifespan(function: L) -> L:
    """Run an async generator in each worker: set-up before it is ready, clean-up once drained."""
    require_lifespan(function)
    lifespans.append(function)
    return function


def require_lifespan(function: Any) -> None:
    if not inspect.isasyncgenfunction(inspect.unwrap(function)):
        raise TypeError(
            f"A lifespan is an `async def` function with one `yield`, not {function!r}."
        )
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise TypeError(f"A lifespan takes no parameters, but {function!r} does.") from None


def as_context(function: Any) -> AbstractAsyncContextManager[Any]:
    started = function()
    if isinstance(started, AbstractAsyncContextManager):
        return started
    return asynccontextmanager(lambda: started)()
