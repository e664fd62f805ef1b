"""Telling what the user gave us to serve, and choosing the engine for it."""

import inspect
import sys
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from .._engines.base import EngineFactory
from .._errors import StartError

_FORMS = (
    "Give an aiohttp Application, `async def handler(request)`, an ASGI app, "
    "`async def connected(reader, writer)`, "
    'a function without parameters that returns one, or a "module:name" string.'
)


class Kind(Enum):
    AIOHTTP = auto()
    ASGI = auto()
    STREAMS = auto()
    FACTORY = auto()


def kind_of(app: object, interface: str | None, kwargs: Mapping[str, Any] | None = None) -> Kind:
    # Whoever made an Application has imported aiohttp. We do not import it just to look.
    web_app = sys.modules.get("aiohttp.web_app")
    if web_app is not None and isinstance(app, web_app.Application) and kwargs is None:
        return Kind.AIOHTTP
    if not callable(app):
        raise _unservable(app, "is not callable")
    if kwargs is not None:
        try:
            inspect.signature(app).bind(**kwargs)
        except TypeError as error:
            raise StartError(f"{_name(app)} does not take these kwargs: {error}.") from None
        return Kind.FACTORY
    required = _required_parameters(app)
    if interface is not None and required != 0:
        return Kind[interface.upper()]
    if required is None and _is_async(app):
        return Kind.AIOHTTP
    if not required:
        return Kind.FACTORY
    if required == 1 and _is_async(app):
        return Kind.AIOHTTP
    if required == 3 and _is_async(app):
        return Kind.ASGI
    if required == 2 and _is_async(app):
        return Kind.STREAMS
    if required == 2:
        raise StartError(
            f"Cannot serve {_name(app)}: it is a WSGI app. Name the framework's ASGI one, such as "
            "Django's project.asgi:application, or wrap it in asgiref.wsgi.WsgiToAsgi."
        )
    if required in (1, 3):
        raise _unservable(app, "is not an `async def` function")
    raise _unservable(app, f"takes {required} parameters")


async def build(app: Any, interface: str | None, kwargs: Mapping[str, Any] | None) -> Any:
    """What to serve, or None: `app` itself, or what it returns if it is a factory."""
    if app is None or kind_of(app, interface, kwargs) is not Kind.FACTORY:
        return app
    made = app(**kwargs or {})
    if inspect.isawaitable(made):
        made = await made
    if made is None or kind_of(made, interface) is Kind.FACTORY:
        raise _unservable(app, f"was called as a factory, and returned {_name(made)}")
    return made


def engine_for(kind: Kind) -> EngineFactory:
    if kind is Kind.STREAMS:
        from .._engines.streams import StreamsEngine

        return StreamsEngine
    if kind is Kind.ASGI:
        from .._engines.asgi import AsgiEngine

        return AsgiEngine
    from .._engines.aiohttp import AiohttpEngine

    return AiohttpEngine


def import_engine(kind: Kind) -> None:
    """In the template, so that workers share the engine and need not wait for it."""
    if kind is not Kind.FACTORY:
        engine_for(kind)
    elif "aiohttp.web" in sys.modules:
        engine_for(Kind.AIOHTTP)
    else:
        engine_for(Kind.ASGI)


def _required_parameters(app: Any) -> int | None:
    """None for a function that takes any number, such as a decorator's bare wrapper."""
    try:
        parameters = inspect.signature(app).parameters.values()
    except ValueError:
        raise _unservable(app, "has no signature") from None
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named and any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return sum(p.default is p.empty for p in named)


def _is_async(app: Any) -> bool:
    is_view = isinstance(app, type) and hasattr(app, "__await__")
    functions = (app, inspect.unwrap(app), type(app).__call__)
    return is_view or any(map(inspect.iscoroutinefunction, functions))


def _name(app: object) -> str:
    return getattr(app, "__qualname__", None) or f"an object of type {type(app).__name__}"


def _unservable(app: object, why: str) -> StartError:
    return StartError(f"Cannot serve {_name(app)}: it {why}. {_FORMS}")
