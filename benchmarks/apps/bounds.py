"""Not servers, but bounds on how fast one in Python can be: python -m bounds KIND PORT

`fixed` parses nothing and runs no app. `unchecked` runs the ASGI app in a task, with no limits,
timeouts, validation, bodies, pipelining or Date.
"""

import asyncio
import gc
import sys

import httptools
import uvloop
from asgi_app import asgi


class Fixed(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self.write = transport.write

    def data_received(self, data) -> None:
        self.write(b"HTTP/1.1 200 OK\r\ncontent-length: 13\r\n\r\nHello, world!")


class Unchecked(asyncio.Protocol):
    __slots__ = ("head", "headers", "parser", "target", "write")

    def connection_made(self, transport) -> None:
        self.write, self.parser = transport.write, httptools.HttpRequestParser(self)

    def on_url(self, target) -> None:
        self.target, self.headers = target, []

    def on_header(self, name, value) -> None:
        self.headers.append((name.lower(), value))

    def data_received(self, data) -> None:
        self.parser.feed_data(data)
        path, _, query = self.target.partition(b"?")
        scope = {
            "type": "http",
            "method": self.parser.get_method().decode(),
            "path": path.decode(),
            "query_string": query,
            "headers": self.headers,
        }
        asyncio.Task(asgi(scope, None, self.send), loop=loop, name="request")

    async def send(self, event) -> None:
        if event["type"] == "http.response.start":
            self.head = b"HTTP/1.1 200 OK\r\n"
            for header in event["headers"]:
                self.head += b"%b: %b\r\n" % header
        else:
            self.write(self.head + b"\r\n" + event["body"])


gc.freeze()
gc.set_threshold(10_000)
loop = uvloop.new_event_loop()
protocol = {"fixed": Fixed, "unchecked": Unchecked}[sys.argv[1]]
loop.run_until_complete(loop.create_server(protocol, "127.0.0.1", int(sys.argv[2])))
loop.run_forever()
