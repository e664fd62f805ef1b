"""Clients that check every answer and never retry. The reload drill uses them too.

The app answers a POST with its version, a space, and the request's body.
"""

import asyncio
import time
from collections import deque
from itertools import count, pairwise

from .client import connect, request

MAX_SECONDS = 600
LOSSES = (OSError, EOFError, AssertionError)


class Traffic:
    def __init__(self, port, *, ssl=None, busy=0, paced=0, idle=0, short=0, uploads=0, pipelined=0):
        self.port, self.ssl = port, ssl
        self.lost = []
        self.closed = self.answered = self.idle_usable = 0
        self.slowest = 0.0
        self.last_sent = {}  # By version: when the last request that it answered was sent.
        self._numbers = count()
        self._ending = asyncio.Event()
        self._clients = [
            *[(self._keep_alive, 0)] * busy,
            *[(self._keep_alive, 0.003 * (n + 1)) for n in range(paced)],
            *[(self._idle,)] * idle,
            *[(self._short, n % 2) for n in range(short)],
            *[(self._upload,)] * uploads,
            *[(self._pipeline,)] * pipelined,
        ]

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._run(*client)) for client in self._clients]
        self._limit = asyncio.get_running_loop().call_later(MAX_SECONDS, self._ending.set)
        while self.answered < 2 * len(self._tasks) and not self.lost:
            await asyncio.sleep(0.005)
        return self

    async def __aexit__(self, *_):
        self._limit.cancel()
        self._ending.set()
        for task in (await asyncio.wait(self._tasks))[0]:
            if not task.cancelled():
                task.result()

    def abandon(self):
        for task in self._tasks:
            task.cancel()

    async def _run(self, behave, *arguments):
        while not self._ending.is_set():
            try:
                async with connect(self.port, ssl=self.ssl) as client:
                    await behave(client, *arguments)
            except LOSSES as error:
                self.lost.append(repr(error))
                await asyncio.sleep(0.01)

    def _make(self, padding=0, headers=()):
        body = b"%d" % next(self._numbers) + b"." * padding
        return body, request("/", "POST", body, headers)

    async def _check(self, client, body, sent_at):
        """Returns whether the connection may be used again."""
        response = await client.response()
        version, _, echo = response.body.partition(b" ")
        assert (response.status, echo) == (200, body), response
        self.answered += 1
        self.slowest = max(self.slowest, time.monotonic() - sent_at)
        self.last_sent[version.decode()] = max(sent_at, self.last_sent.get(version.decode(), 0))
        return response.headers.get("Connection", "").lower() != "close"

    async def _exchange(self, client, headers=()):
        body, raw = self._make(headers=headers)
        client.send(raw)
        return await self._check(client, body, time.monotonic())

    async def _keep_alive(self, client, pause):
        while not self._ending.is_set():
            if not await self._exchange(client):
                self.closed += 1
                return
            if pause:
                await asyncio.sleep(pause)

    async def _idle(self, client):
        await self._exchange(client)
        await self._exchange(client)
        await self._ending.wait()
        try:
            await self._exchange(client)
            self.idle_usable += 1
        except LOSSES:
            self.closed += 1

    async def _short(self, client, announce):
        await self._exchange(client, ["Connection: close"] * announce)

    async def _upload(self, client):
        while not self._ending.is_set():
            body, raw = self._make(20_000)
            began = time.monotonic()
            for start, end in pairwise((0, 1, 20, 1000, 9000, len(raw))):  # The head is split too.
                client.send(raw[start:end])
                await asyncio.sleep(0.02)
            if not await self._check(client, body, began):
                self.closed += 1
                return

    async def _pipeline(self, client):
        """Never idle: there is always part of a further request on its way."""
        pending, rest = deque(), b""
        while pending or not self._ending.is_set():
            while len(pending) < 5 and not self._ending.is_set():
                body, raw = self._make()
                client.send(rest + raw[:9])
                pending.append((body, time.monotonic()))
                rest = raw[9:]
            if self._ending.is_set():
                client.send(rest)
                rest = b""
            self.closed += not await self._check(client, *pending.popleft())
