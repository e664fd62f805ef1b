"""What an app registers to run in each worker."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

Lifespan = Callable[[], AsyncIterator[Any]] | Callable[[], AbstractAsyncContextManager[Any]]
L = TypeVar("L", bound=Lifespan)

J = TypeVar("J", bound=Callable[[], object])
S = TypeVar("S", bound=Callable[[], Awaitable[object]])

lifespans: list[Lifespan] = []
once_jobs: list[Callable[[], object]] = []
singletons: dict[str, Callable[[], Awaitable[object]]] = {}  # By the name that their locks have.


def lifespan(function: L) -> L:
    """Run an async generator in each worker: set-up before it is ready, clean-up once drained."""
    require_lifespan(function)
    lifespans.append(function)
    return function


def once(function: J) -> J:
    """Run a function once for each generation, in one worker, before any lifespan."""
    _require_no_parameters(function, "A once job")
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"A once job is never undone, so {function!r} must not yield.")
    once_jobs.append(function)
    return function


def singleton(function: S) -> S:
    """Run an async function in one serving worker at a time."""
    if not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise TypeError(f"A singleton is an `async def` function, not {function!r}.")
    _require_no_parameters(function, "A singleton")
    if (name := f"{function.__module__}.{function.__qualname__}") in singletons:
        raise ValueError(f"There is already a singleton named {name}. Rename one of them.")
    singletons[name] = function
    return function


def require_lifespan(function: Any) -> None:
    if not inspect.isasyncgenfunction(inspect.unwrap(function)):
        raise TypeError(
            f"A lifespan is an `async def` function with one `yield`, not {function!r}."
        )
    _require_no_parameters(function, "A lifespan")


def _require_no_parameters(function: Any, what: str) -> None:
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise TypeError(f"{what} takes no parameters, but {function!r} does.") from None


def as_context(function: Any) -> AbstractAsyncContextManager[Any]:
    started = function()
    if isinstance(started, AbstractAsyncContextManager):
        return started
    return asynccontextmanager(lambda: started)()
