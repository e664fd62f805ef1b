"""ASGI with no framework: large bodies, streams and WebSockets."""

from itertools import count

LARGE = bytes(10_000_000)
PART = bytes(1000)

numbers = count()


async def asgi(scope, receive, send) -> None:
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (event := await receive())["type"] == "websocket.receive":
            await send({"type": "websocket.send", "text": event["text"]})
    elif scope["type"] == "http" and scope["path"] == "/stream":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        for left in reversed(range(100)):
            await send({"type": "http.response.body", "body": PART, "more_body": left > 0})
    elif scope["type"] == "http":
        size, more = 0, True
        while more:
            event = await receive()
            size, more = size + len(event.get("body", b"")), event.get("more_body")
        body = LARGE if scope["path"] == "/download" else b'{"received":%d}' % size
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            (b"x-request-id", b"%d" % next(numbers)),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
