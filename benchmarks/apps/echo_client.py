"""64 WebSockets, each with one text message in flight: python echo_client.py PORT SIZE SECONDS"""

import asyncio
import sys

import uvloop
from websockets.frames import Frame, Opcode

port, size, seconds = map(int, sys.argv[1:])
message = Frame(Opcode.TEXT, b"x" * size)
QUESTION, ANSWER = message.serialize(mask=True), message.serialize(mask=False)
HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


class Client(asyncio.Protocol):
    def __init__(self, transport) -> None:
        self.write, self.received, self.echoes = transport.write, b"", 0
        transport.set_protocol(self)
        self.write(QUESTION)

    def data_received(self, data) -> None:
        self.received += data
        if self.received == ANSWER:
            self.received, self.echoes = b"", self.echoes + 1
            self.write(QUESTION)


async def main() -> None:
    writers = []
    for _ in range(64):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(HANDSHAKE)
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101")
        writers.append(writer)
    clients = [Client(writer.transport) for writer in writers]
    await asyncio.sleep(1)  # To warm it up.
    before = [client.echoes for client in clients]
    await asyncio.sleep(seconds)
    gains = [client.echoes - earlier for client, earlier in zip(clients, before, strict=True)]
    assert min(gains), "A connection got a wrong answer or none, so the figure is void."
    print(sum(gains) / seconds)


uvloop.run(main())
