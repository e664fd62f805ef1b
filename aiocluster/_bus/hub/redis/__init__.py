"""Shared state, locks and broadcasts on Redis, for clusters on several hosts."""

from .backend import RedisBackend

__all__ = ["RedisBackend"]
