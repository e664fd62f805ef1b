"""Login sessions that work on any worker, and survive crashes and reloads.

curl -c jar -d name=ada http://127.0.0.1:8000/login
curl -b jar http://127.0.0.1:8000
"""

import secrets

from aiohttp import web

import aiocluster
from aiocluster import state

LIFETIME = 3600
routes = web.RouteTableDef()


@routes.post("/login")
async def log_in(request: web.Request) -> web.Response:
    name = str((await request.post()).get("name", ""))[:100]  # A real app checks a password here.
    token = secrets.token_urlsafe()
    await state.set(f"session:{token}", {"name": name}, ttl=LIFETIME)
    response = web.Response(text="Logged in\n")
    response.set_cookie("session", token, max_age=LIFETIME, httponly=True, samesite="Lax")
    return response


@routes.get("/")
async def greet(request: web.Request) -> web.Response:
    session = await state.get(f"session:{request.cookies.get('session')}")
    if session is None:
        raise web.HTTPUnauthorized(text="Log in first\n")
    return web.Response(text=f"Hello {session['name']}\n")


@routes.post("/logout")
async def log_out(request: web.Request) -> web.Response:
    await state.delete(f"session:{request.cookies.get('session')}")
    return web.Response(text="Logged out\n")


app = web.Application()
app.add_routes(routes)

if __name__ == "__main__":
    aiocluster.serve(app)
