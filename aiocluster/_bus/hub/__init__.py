"""The hub: in the primary, it passes messages between ends and answers their state calls."""

from .hub import Hub

__all__ = ["Hub"]
