"""serve() given an object: python -m forms blocking|entered PORT"""

import asyncio
import sys

from aiohttp_app import app

import aiocluster

form, port = sys.argv[1:]


async def main() -> None:
    async with aiocluster.serve(app, port=port, workers=1) as cluster:
        await cluster.serve_forever()


if form == "blocking":
    aiocluster.serve(app, port=port, workers=1)
else:
    asyncio.run(main())
