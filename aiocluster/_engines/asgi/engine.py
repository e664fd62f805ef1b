"""An ASGI app, and its lifespan."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from ..._errors import StartError
from ..._log import log
from ..base import Host, Luggage, Socket
from .connection import AsgiConnection
from .exchange import Event

App = Callable[..., Awaitable[None]]


class AsgiEngine:
    speaks_http = True

    def __init__(self, app: App, host: Host) -> None:
        self.app = app
        self.host = host
        self.state: dict[str, Any] = {}  # The lifespan's. Each request gets a copy.

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        lifespan = _Lifespan(self.app, self.state)
        try:
            if (why := await lifespan.tell("startup")) is not None:
                raise StartError("The app's lifespan reported a failure.", why[-8000:])
            yield
            if (why := await lifespan.tell("shutdown")) is not None:
                raise RuntimeError(f"The app's lifespan reported a failure: {why}")
        finally:
            lifespan.task.cancel()
            await asyncio.gather(lifespan.task, return_exceptions=True)

    async def announce_drain(self) -> None:
        """ASGI has no event for it. Apps can await `current_worker().draining`."""

    def adopt(self, sock: Socket, peer: Any, luggage: Luggage | None = None) -> None:
        AsgiConnection(self, sock, peer).open(luggage)


class _Lifespan:
    def __init__(self, app: App, state: dict[str, Any]) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._stage = ""
        self._takes_part = False
        scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}}
        self.task = asyncio.create_task(self._run(app, scope | {"state": state}))

    async def tell(self, stage: str) -> str | None:
        """Returns the app's message if it reports a failure, and raises what it raises."""
        self._stage = stage
        self._answer: asyncio.Future[str | None] = asyncio.Future()
        self._events.put_nowait({"type": f"lifespan.{stage}"})
        either: list[asyncio.Future[Any]] = [self._answer, self.task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._answer.done():
            return self._answer.result()
        if error := self.task.result():
            raise error
        return None

    async def _run(self, app: App, scope: Event) -> BaseException | None:
        try:
            await app(scope, self._receive, self._send)
        except (Exception, SystemExit) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                return None  # A stop came during its start-up.
            if self._takes_part and not self._answer.done():
                return error
            if self._takes_part and self._answer.result() is None:
                log.error("The app's lifespan raised.", exc_info=error)
            else:  # It has reported a failure, or refuses the scope as Django does.
                log.debug("The lifespan ended with %r.", error)
        return None

    async def _receive(self) -> Event:
        self._takes_part = True
        return await self._events.get()

    async def _send(self, event: Event) -> None:
        prefix, _, outcome = event["type"].rpartition(".")
        expected = prefix == f"lifespan.{self._stage}" and outcome in ("complete", "failed")
        self._takes_part &= event["type"].startswith("lifespan.")  # Or it took us for a request.
        if not expected or self._answer.done():
            raise RuntimeError(f"{event['type']!r} was not expected from a lifespan here.")
        self._answer.set_result(str(event.get("message", "")) if outcome == "failed" else None)
