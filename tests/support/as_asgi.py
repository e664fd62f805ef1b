"""Simple aiohttp handlers as ASGI apps, so that one suite can run on both engines."""

from types import SimpleNamespace


def as_asgi(handler):
    async def app(scope, receive, send):
        assert scope["type"] == "http"

        async def iter_any():
            while True:
                event = await receive()
                if event["type"] == "http.disconnect":
                    raise ConnectionResetError
                yield event["body"]
                if not event["more_body"]:
                    return

        async def read():
            return b"".join([part async for part in iter_any()])

        request = SimpleNamespace(
            path=scope["path"],
            query_string=scope["query_string"].decode(),
            remote=scope["client"] and scope["client"][0],
            scheme=scope["scheme"],
            clone=lambda: request,
            read=read,
            content=SimpleNamespace(iter_any=iter_any),
        )
        body = (await handler(request)).body
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return app
