"""The message bus, as users call it, at both of its ends."""
