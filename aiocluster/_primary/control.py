"""The control socket. A client sends one line of JSON, and reads lines until the socket closes.

Each line back is {"progress": text}, until a last {"result": value} or {"error": text, "code": n}.
"""

import contextlib
import json
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from .._errors import ClusterError, ListenError, SettingsError
from .._log import log
from .._os import registry
from .._os.listeners import Listeners
from .._settings.values import Address
from .commands import Progress
from .service import CLIENT_TIMEOUT, Service

MAX_LINE_BYTES = 64 * 1024

Execute = Callable[[dict[str, Any], Progress], Awaitable[object]]


def open_control(
    path: str | None, name: str | None, directory: str, execute: Execute
) -> Service | None:
    """With no `path`, it goes in the registry. If that cannot be written, there is none."""
    listeners, entry = _listen(path) if path else None, None
    try:
        stem = registry.reserve()
        control = os.path.abspath(path or stem.with_suffix(".sock"))
        listeners = listeners or _listen(control)
        entry = registry.publish(registry.Entry(os.getpid(), name, directory, control), stem)
    except (OSError, ListenError) as error:
        if path is None:
            log.warning("Commands cannot find this cluster, but signals work: %s", error)
    return _Control(listeners, entry, execute) if listeners else None


class _Control(Service):
    def __init__(self, listeners: Listeners, entry: Path | None, execute: Execute) -> None:
        super().__init__(listeners)
        self._entry = entry
        self._execute = execute

    async def close(self) -> None:
        # Before `stop` is answered, since a new start may follow at once.
        if self._entry is not None:
            self._entry.unlink(missing_ok=True)
        await super().close()

    async def serve(self, client: socket.socket) -> None:
        async def reply(**fields: object) -> None:
            await self.write(client, json.dumps(fields).encode() + b"\n")

        try:
            request = await self._read_request(client)
            result = await self._execute(request, lambda text: reply(progress=text))
        except ClusterError as error:
            await reply(error=str(error), code=error.exit_code)
            await self.let_it_finish(client)
        else:
            await reply(result=result)

    async def _read_request(self, client: socket.socket) -> dict[str, Any]:
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] not in (0, os.geteuid()):
            raise ClusterError("Only the user that runs this cluster can control it.")
        try:
            line = await self.read_until(client, b"\n", MAX_LINE_BYTES)
        except TimeoutError:
            raise SettingsError(f"No whole line came within {CLIENT_TIMEOUT:g} s.") from None
        if len(line) > MAX_LINE_BYTES:
            raise SettingsError(f"The line is over {MAX_LINE_BYTES:,} bytes.")
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(request := json.loads(line), dict):
                return request
        raise SettingsError('Send one line of JSON, such as {"command": "status"}.')


def _listen(path: str) -> Listeners:
    return Listeners([Address("unix", path, 0)], socket_mode=0o600)
