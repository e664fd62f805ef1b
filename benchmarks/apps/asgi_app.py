"""Hello world with no framework."""


async def asgi(scope, receive, send) -> None:
    if scope["type"] == "http":
        headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"13")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"Hello, world!"})


async def rsgi(scope, protocol) -> None:
    protocol.write_str(200, [("content-type", "text/plain; charset=utf-8")], "Hello, world!")
