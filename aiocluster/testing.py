"""For an app's own unit tests."""

import asyncio as _asyncio
import threading as _threading
import typing as _typing

from ._worker import local as _local

__all__ = ["local"]


class local:
    """A cluster of one worker, inside this process: `with local():` or `async with local():`.

    It gives `bus`, an empty `state`, `current_worker()`, and `offload` on a thread. It runs no
    lifespan, `once` job or singleton. `primary` is the primary's end of the bus.
    """

    def __init__(self) -> None:
        self._cluster = _local.OneProcess()
        self.primary = self._cluster.primary

    def __enter__(self) -> _typing.Self:
        # A plain test has no loop for its `.sync` calls to run on.
        self._cluster.require_free()
        self._loop = _asyncio.new_event_loop()
        self._thread = _threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._cluster.open(self._loop)
        return self

    def __exit__(self, *_: object) -> None:
        _asyncio.run_coroutine_threadsafe(self._cluster.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def __aenter__(self) -> _typing.Self:
        self._cluster.require_free()
        self._cluster.open(_asyncio.get_running_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cluster.close()
