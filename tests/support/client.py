"""A client that sends exactly the bytes that it is given, and never retries."""

import asyncio
import contextlib
import json
import os
import socket
from dataclasses import dataclass

from multidict import CIMultiDict


def request(path="/", method="GET", body=b"", headers=()):
    lines = [f"{method} {path} HTTP/1.1", "Host: test", *headers]
    if body:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode() + body


@dataclass
class Response:
    status: int
    headers: CIMultiDict
    body: bytes

    def json(self):
        assert self.status == 200, self
        return json.loads(self.body)


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def send(self, data):
        self.writer.write(data)

    def half_close(self):
        """Under any TLS, whose transport cannot."""
        with socket.socket(fileno=os.dup(self.writer.get_extra_info("socket").fileno())) as copy:
            copy.shutdown(socket.SHUT_WR)

    async def head(self):
        async with asyncio.timeout(30):
            first, *lines = (await self.reader.readuntil(b"\r\n\r\n"))[:-4].decode().split("\r\n")
        assert first.startswith("HTTP/1."), first
        headers = CIMultiDict(line.split(": ", 1) for line in lines)
        return Response(int(first.split()[1]), headers, b"")

    async def chunk(self):
        size = int(await self.reader.readuntil(b"\r\n"), 16)
        return (await self.reader.readexactly(size + 2))[:-2]

    async def response(self):
        response = await self.head()
        async with asyncio.timeout(30):
            if "Transfer-Encoding" in response.headers:
                while chunk := await self.chunk():
                    response.body += chunk
            elif "Content-Length" in response.headers:
                length = int(response.headers["Content-Length"])
                response.body = await self.reader.readexactly(length)
        return response

    async def ask(self, *arguments, **options):
        self.send(request(*arguments, **options))
        return await self.response()

    async def rest(self):
        """All that comes until the server closes."""
        async with asyncio.timeout(30):
            return await self.reader.read()

    async def close(self):
        self.writer.transport.abort()
        with contextlib.suppress(OSError):
            await self.writer.wait_closed()


@contextlib.asynccontextmanager
async def connect(where, host="127.0.0.1", **options):
    if isinstance(where, int):
        client = Client(*await asyncio.open_connection(host, where, **options))
    else:
        client = Client(*await asyncio.open_unix_connection(where))
    try:
        yield client
    finally:
        await client.close()


async def fetch(where, *arguments, host="127.0.0.1", ssl=None, **options):
    async with connect(where, host, ssl=ssl) as client:
        return await client.ask(*arguments, **options)


async def open_many(stack, port, number):
    clients = []
    while len(clients) < number:
        more = [connect(port) for _ in range(min(500, number - len(clients)))]
        opened = await asyncio.gather(*map(stack.enter_async_context, more))
        await asyncio.gather(*(client.ask() for client in opened))
        clients += opened
    return clients
