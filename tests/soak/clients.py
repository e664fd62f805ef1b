"""Traffic that checks every answer, and knows which failures a kill excuses."""

import asyncio
import contextlib
import socket
import time
from collections import Counter

from websockets.asyncio.client import connect as open_websocket
from websockets.exceptions import ConnectionClosed, InvalidMessage

from support.client import Client, request
from support.traffic import Traffic

PARTS = 20  # As in app.py, whose import would register its handler in this process.


class Clients(Traffic):
    def __init__(self, port, *, http, ssl):
        kinds = {"paced": 6, "short": 2, "uploads": 2, "pipelined": 0 if ssl else 1} if http else {}
        super().__init__(port, ssl=ssl, **kinds)
        others = (self._stream, self._ask_the_bus, self._count, self._websocket)
        self._clients += [(behave,) for behave in (others if http else [self._lines] * 6)]
        self.killed_with = Counter()  # The ports of connections whose worker was killed.
        self.excused = 0
        self.last_kill = 0.0
        self._counts = set()

    @contextlib.asynccontextmanager
    async def again(self):
        self._ending.clear()
        async with self:
            self._limit.cancel()  # The soak has its own end.
            yield

    async def _run(self, behave, *arguments):
        while not self._ending.is_set():
            port = None
            try:
                with socket.socket() as sock:  # Our own, so that its port is known early.
                    sock.setblocking(False)
                    await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", self.port))
                    port = sock.getsockname()[1]
                    await self._use(sock.dup(), behave, *arguments)
            except (OSError, EOFError, ConnectionClosed, InvalidMessage) as error:
                if self.killed_with.pop(port, None):
                    self.excused += 1
                else:
                    self.lost.append(f"{behave.__name__} on port {port}: {error!r:.200}")
            except AssertionError as error:  # A wrong answer has no excuse.
                self.lost.append(f"{behave.__name__}: {error!r:.200}")
            self.killed_with.pop(port, None)
            await asyncio.sleep(0.01)

    async def _use(self, sock, behave, *arguments):
        if behave == self._websocket:
            return await behave(sock)
        tls = {"ssl": self.ssl, "server_hostname": "127.0.0.1"} if self.ssl else {}
        client = Client(*await asyncio.open_connection(sock=sock, **tls))
        try:
            return await behave(client, *arguments)
        finally:
            await client.close()

    async def _pipeline(self, client):
        for _ in range(20):
            bodies, raws = zip(*(self._make() for _ in range(5)), strict=True)
            client.send(b"".join(raws))
            for body in bodies:
                await self._check(client, body, time.monotonic())
            await asyncio.sleep(0.02)

    async def _post(self, client, path):
        body = b"%d" % next(self._numbers)
        client.send(request(path, "POST", body))
        response = await client.response()
        assert response.status == 200, response
        self.answered += 1
        return body, response.body

    async def _stream(self, client):
        body, answer = await self._post(client, "/stream")
        assert answer == body * PARTS, answer

    async def _ask_the_bus(self, client):
        began = time.monotonic()
        body, answer = await self._post(client, "/ask")
        assert answer == b"bus " + body or (
            answer == b"gone " + body and self.last_kill > began - 2
        )

    async def _count(self, client):
        body, answer = await self._post(client, "/count")
        count, echo = answer.split()
        assert echo == body and count not in self._counts, answer
        self._counts.add(count)

    async def _websocket(self, sock):
        url = f"{'wss' if self.ssl else 'ws'}://127.0.0.1/socket"
        with contextlib.closing(sock):
            try:
                async with open_websocket(
                    url, sock=sock, ssl=self.ssl, open_timeout=30
                ) as websocket:
                    for _ in range(100):
                        await websocket.send(text := str(next(self._numbers)))
                        assert await websocket.recv() == text
                        self.answered += 1
                        await asyncio.sleep(0.01)
            except ConnectionClosed as closed:
                if not (closed.rcvd and closed.rcvd.code == 1012):
                    raise

    async def _lines(self, client):
        for _ in range(20):
            client.send(line := b"%d\n" % next(self._numbers))
            assert await asyncio.wait_for(client.reader.readuntil(), 30) == line
            self.answered += 1
            await asyncio.sleep(0.01)
