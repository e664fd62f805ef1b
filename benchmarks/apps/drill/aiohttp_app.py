from aiohttp import web


async def echo(request: web.Request) -> web.Response:
    return web.Response(body=b"1 " + await request.read(), content_type="text/plain")


app = web.Application()
app.router.add_route("*", "/", echo)
