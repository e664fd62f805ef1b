"""An echo on asyncio's streams. `python -m stream_app PORT` serves it on uvloop alone."""

import asyncio
import sys

import uvloop

REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


async def connected(reader, writer) -> None:
    data = await reader.read(65536)
    if data.startswith(b"GET "):  # So that wrk can be the client of short connections.
        writer.write(REPLY)
    else:
        while data:
            writer.write(data)
            await writer.drain()
            data = await reader.read(65536)
    writer.close()


async def main() -> None:
    server = await asyncio.start_server(connected, "127.0.0.1", int(sys.argv[1]), backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
