"""64 connections, each with one message in flight: python echo_client.py KIND PORT SIZE SECONDS

KIND is `stream` for bare TCP, `websocket`, or `deflate` for a WebSocket with compression.
"""

import asyncio
import json
import random
import sys
import zlib
from itertools import cycle

import uvloop
from websockets.frames import Frame, Opcode

kind = sys.argv[1]
port, size, seconds = map(int, sys.argv[2:])
HANDSHAKE = (
    b"GET /ws HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    + b"Sec-WebSocket-Extensions: permessage-deflate; client_max_window_bits\r\n"
    * (kind == "deflate")
    + b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
DEFLATE_TAIL = b"\0\0\xff\xff"


def make_exchange() -> tuple[bytes, bytes]:
    """What is sent, and what must come back."""
    rows = [{"id": random.randrange(10**6), "price": random.random()} for _ in range(size // 20)]
    text = json.dumps(rows).encode()[:size]
    if kind == "stream":
        return text, text
    if kind == "websocket":
        return tuple(Frame(Opcode.TEXT, text).serialize(mask=mask) for mask in (True, False))
    packer = zlib.compressobj(wbits=-12)
    packed = (packer.compress(text) + packer.flush(zlib.Z_SYNC_FLUSH)).removesuffix(DEFLATE_TAIL)
    return b"\xc1" + Frame(Opcode.TEXT, packed).serialize(mask=True)[1:], text


# More than a compressor's window can remember.
EXCHANGES = [make_exchange() for _ in range(2 + 64_000 // size if kind == "deflate" else 1)]


class Client(asyncio.Protocol):
    def __init__(self, transport) -> None:
        self.write, self.exchanges, self.echoes = transport.write, cycle(EXCHANGES), 0
        self.unpacker = zlib.decompressobj(wbits=-15)
        transport.set_protocol(self)
        self.ask()

    def ask(self) -> None:
        self.received, (question, self.answer) = b"", next(self.exchanges)
        self.write(question)

    def data_received(self, data) -> None:
        self.received += data
        if (self.inflated() if kind == "deflate" else self.received) == self.answer:
            self.echoes += 1
            self.ask()

    def inflated(self) -> bytes | None:
        frame = self.received
        start = {126: 4, 127: 10}.get(frame[1], 2)
        if len(frame) < start + (int.from_bytes(frame[2:start]) or frame[1]):
            return None
        return self.unpacker.decompress(frame[start:] + DEFLATE_TAIL)


async def main() -> None:
    writers = []
    for _ in range(64):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        if kind != "stream":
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
