"""The aiohttp adapter. Every use of aiohttp's private names is in this package."""

from .engine import AiohttpEngine

__all__ = ["AiohttpEngine"]
