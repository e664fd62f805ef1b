"""An aiohttp Application or bare handler: its life cycle, and its options."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from aiohttp import web
from aiohttp.helpers import DEFAULT_CHUNK_SIZE
from aiohttp.typedefs import Handler

from ..._log import log
from ..base import Host, Luggage, Socket
from ..http import MAX_HEAD_BYTES, MAX_HEADERS, MAX_LINE_BYTES
from . import plain
from .connection import AiohttpConnection
from .dispatch import Dispatcher, is_stock
from .request import request_class


@dataclass
class Options:
    """What we take from `Application(handler_args=...)`, with aiohttp's defaults."""

    max_line_size: int = MAX_LINE_BYTES
    max_field_size: int = MAX_LINE_BYTES
    max_headers: int = MAX_HEADERS
    read_bufsize: int = DEFAULT_CHUNK_SIZE
    auto_decompress: bool = True
    handler_cancellation: bool = False
    logger: logging.Logger = log

    @cached_property
    def max_head_bytes(self) -> int:
        return max(MAX_HEAD_BYTES, 4 * self.max_field_size, 4 * self.max_line_size)


class AiohttpEngine:
    speaks_http = True

    def __init__(self, target: web.Application | Handler, host: Host) -> None:
        self.host = host
        self._target = target
        self._app = target if isinstance(target, web.Application) else None
        self.options = _read_options(self._app)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if (app := self._app) is None:
            self._prepare()
            yield
            return
        app._set_loop(self.host.loop)
        app.on_startup.freeze()
        try:
            await app.startup()
            app.freeze()
            self._prepare()
            yield
        finally:
            await app.cleanup()  # After a failed start-up, only of the contexts that were entered.

    def _prepare(self) -> None:
        """Start-up may still add routes and signals, so these are read after it."""
        self.dispatch = Dispatcher(self._target).handler_for
        self.request_class = request_class(self._app, self.host)
        apps = list(_with_subapps(self._app)) if self._app else []
        watched = any(app.on_response_prepare for app in apps)
        direct = is_stock(web.Response, "prepare", "write_eof") and not watched
        self.plain_classes = plain.CLASSES if direct else frozenset()

    async def announce_drain(self) -> None:
        if self._app is not None:
            await self._app.shutdown()

    def adopt(self, sock: Socket, peer: Any, luggage: Luggage | None = None) -> None:
        AiohttpConnection(self, sock, peer).open(luggage)


def _read_options(app: web.Application | None) -> Options:
    given = dict(app._handler_args or {}) if app else {}
    known = {option.name for option in fields(Options)}
    if ignored := sorted(given.keys() - known):
        log.warning("aiocluster's settings apply in place of these handler_args: %s.", ignored)
    return Options(**{name: given[name] for name in given.keys() & known})


def _with_subapps(app: web.Application) -> Iterator[web.Application]:
    yield app
    for subapp in app._subapps:
        yield from _with_subapps(subapp)
