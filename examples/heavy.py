"""A CPU-heavy endpoint that leaves the others responsive.

curl http://127.0.0.1:8000/primes/3000000 &
curl http://127.0.0.1:8000
"""

import math

from aiohttp import web

import aiocluster


def count_primes(below: int) -> int:
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(2, below))


async def primes(request: web.Request) -> web.Response:
    return web.json_response(await aiocluster.offload(count_primes, int(request.match_info["n"])))


async def hello(request: web.Request) -> web.Response:
    return web.Response(text="Hello\n")


app = web.Application()
app.router.add_get("/", hello)
app.router.add_get(r"/primes/{n:\d{1,7}}", primes)

if __name__ == "__main__":
    aiocluster.serve(app)
