from fastapi import FastAPI

asgi = FastAPI()


@asgi.get("/")
async def hello():
    return {"message": "Hello, world!"}
