"""The control socket. A client sends one line of JSON, and reads lines until the socket closes.

Each line back is {"progress": text}, until a last {"result": value} or {"error": text, "code": n}.
"""

import asyncio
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
from .._os.descriptors import private
from .._os.listeners import Listeners
from .._settings.values import Address
from .commands import Progress

MAX_LINE_BYTES = 64 * 1024
MAX_CLIENTS = 64  # More wait in the kernel's queue.
CLIENT_TIMEOUT = 5.0  # To send its line, and to take each of ours.

Execute = Callable[[dict[str, Any], Progress], Awaitable[object]]


class ControlSocket:
    def __init__(
        self, path: str | None, name: str | None, directory: str, execute: Execute
    ) -> None:
        """With no `path`, it goes in the registry. If that cannot be written, there is none."""
        self._execute = execute
        self._loop = asyncio.get_running_loop()
        self._clients: set[asyncio.Task[None]] = set()
        self._listeners = _listen(path) if path else None
        self._entry: Path | None = None
        try:
            stem = registry.reserve()
            control = os.path.abspath(path or stem.with_suffix(".sock"))
            self._listeners = self._listeners or _listen(control)
            entry = registry.Entry(os.getpid(), name, directory, control)
            self._entry = registry.publish(entry, stem)
        except (OSError, ListenError) as error:
            if path is None:
                log.warning("Commands cannot find this cluster, but signals work: %s", error)
        if self._listeners is not None:
            self._accepting = asyncio.create_task(self._accept(self._listeners.sockets[0]))

    async def close(self) -> None:
        if self._listeners is None:
            return
        # Before `stop` is answered, since a new start may follow at once.
        self._listeners.remove_files()
        if self._entry is not None:
            self._entry.unlink(missing_ok=True)
        self._accepting.cancel()
        _, late = await asyncio.wait([self._accepting, *self._clients], timeout=0.5)
        for client in late:
            client.cancel()
        await asyncio.gather(*late, return_exceptions=True)
        self._listeners.close()

    async def _accept(self, listener: socket.socket) -> None:
        readable = asyncio.Event()
        while True:
            while len(self._clients) >= MAX_CLIENTS:
                await asyncio.wait(self._clients, return_when=asyncio.FIRST_COMPLETED)
            self._loop.add_reader(listener.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                self._loop.remove_reader(listener.fileno())
                readable.clear()
            try:
                client = private(listener.accept()[0])
            except OSError:  # Out of descriptors, most likely.
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(self._serve(client))
            self._clients.add(task)
            task.add_done_callback(self._clients.discard)

    async def _serve(self, client: socket.socket) -> None:
        async def reply(**fields: object) -> None:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                await self._loop.sock_sendall(client, json.dumps(fields).encode() + b"\n")

        with client, contextlib.suppress(OSError):  # It has left, or stopped reading.
            client.setblocking(False)
            try:
                request = await self._read_request(client)
                result = await self._execute(request, lambda text: reply(progress=text))
            except ClusterError as error:
                await reply(error=str(error), code=error.exit_code)
                await self._let_it_finish(client)
            else:
                await reply(result=result)

    async def _read_request(self, client: socket.socket) -> dict[str, Any]:
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] not in (0, os.geteuid()):
            raise ClusterError("Only the user that runs this cluster can control it.")
        data = b""
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                while b"\n" not in data and len(data) <= MAX_LINE_BYTES:
                    if not (more := await self._loop.sock_recv(client, MAX_LINE_BYTES)):
                        break
                    data += more
        except TimeoutError:
            raise SettingsError(f"No whole line came within {CLIENT_TIMEOUT:g} s.") from None
        if len(line := data.partition(b"\n")[0]) > MAX_LINE_BYTES:
            raise SettingsError(f"The line is over {MAX_LINE_BYTES:,} bytes.")
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(request := json.loads(line), dict):
                return request
        raise SettingsError('Send one line of JSON, such as {"command": "status"}.')

    async def _let_it_finish(self, client: socket.socket) -> None:
        """If we closed while it was still sending, it would get an error instead of ours."""
        client.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(CLIENT_TIMEOUT):
            while await self._loop.sock_recv(client, MAX_LINE_BYTES):
                await asyncio.sleep(0)


def _listen(path: str) -> Listeners:
    return Listeners([Address("unix", path, 0)], socket_mode=0o600)
