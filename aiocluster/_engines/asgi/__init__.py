"""The ASGI 3 adapter: HTTP, WebSocket and lifespan."""

from .engine import AsgiEngine

__all__ = ["AsgiEngine"]
