"""From a request to the function that answers it.

`Application._handle` builds the match and looks up the middleware chain for every request. For
the app's own plain and variable routes, all of that is known in advance. Anything else, from
sub-apps and static files to 404s, is left to aiohttp.
"""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from types import FunctionType

import aiohttp
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from aiohttp.web_urldispatcher import AbstractResource, AbstractRoute

from .request import Request

_EXPECT = hdrs.EXPECT
_AIOHTTP_FILES = os.path.dirname(aiohttp.__file__) + os.sep


def is_stock(cls: type, *methods: str) -> bool:
    """False if a method was overridden or wrapped, as Sentry does. Then it must not be skipped."""
    found = (getattr(cls, name) for name in methods)
    return all(
        type(method) is FunctionType and method.__code__.co_filename.startswith(_AIOHTTP_FILES)
        for method in found
    )


# A plain resource's path or a variable one's matcher, and its routes by method.
# No routes: it is of another kind, and aiohttp must be asked.
_Matcher = Callable[[str], re.Match[str] | None]
_Routes = Mapping[str, tuple[AbstractRoute, Handler]]
_Candidate = tuple[str, _Matcher | None, _Routes | None]


class Dispatcher:
    def __init__(self, target: web.Application | Handler) -> None:
        self._index: dict[str, list[_Candidate]] = {}
        self._plain: dict[str, _Routes] = {}  # Paths that no other resource can match first.
        if not isinstance(target, web.Application):
            self._fallback: Handler = target
            return
        self._fallback = target._handle
        router = target.router
        if (
            is_stock(type(target), "_handle")
            and is_stock(type(router), "resolve")
            and not router._matched_sub_app_resources
            and not target._has_legacy_middlewares
        ):
            for prefix, resources in router._resource_index.items():
                self._index[prefix] = [_candidate(resource, target) for resource in resources]
                for path, _, routes in self._index[prefix][:1]:
                    if routes and path == prefix and re.fullmatch(r"[^%?#]+", path):
                        self._plain[path] = routes

    def handler_for(self, request: Request) -> Handler:
        message = request._message
        if _EXPECT in message.headers:
            return self._fallback
        if (routes := self._plain.get(message.path)) and (entry := routes.get(message.method)):
            request._route, handler = entry
            return handler
        index = self._index
        if not index or "%" in (path := message.url.raw_path):
            return self._fallback
        # The router's order: the longest fixed prefix first, then as they were registered.
        prefix = path
        while True:
            for plain, match, routes in index.get(prefix, ()):
                if routes is None:
                    return self._fallback
                if match is None:
                    if plain != path:
                        continue
                elif (found := match(path)) is None:
                    continue
                if entry := routes.get(message.method) or routes.get(hdrs.METH_ANY):
                    if match is not None:
                        request._variables = found
                    request._route, handler = entry
                    return handler
            if prefix == "/":
                return self._fallback
            prefix = prefix.rpartition("/")[0] or "/"


def _candidate(resource: AbstractResource, app: web.Application) -> _Candidate:
    if type(resource) is not web.PlainResource and type(resource) is not web.DynamicResource:
        return ("", None, None)
    routes = {route.method: (route, _in_middlewares(route.handler, app)) for route in resource}
    if isinstance(resource, web.PlainResource):
        return (resource.canonical, None, routes)
    return ("", resource._pattern.fullmatch, routes)


def _in_middlewares(handler: Handler, app: web.Application) -> Handler:
    for middleware in reversed(app.middlewares):
        handler = update_wrapper(partial(middleware, handler=handler), handler)
    return handler
