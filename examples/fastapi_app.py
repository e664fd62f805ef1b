"""FastAPI on every core, with a counter that all the workers share.

aiocluster run examples/fastapi_app.py:app
"""

from fastapi import FastAPI

import aiocluster

app = FastAPI()


@app.get("/")
async def visit() -> dict:
    return {"visits": await aiocluster.state.incr("visits")}


@app.get("/visits")
def visits() -> dict:  # FastAPI runs a plain function in a thread, so it uses the blocking calls.
    return {"visits": aiocluster.state.sync.get("visits", 0)}
