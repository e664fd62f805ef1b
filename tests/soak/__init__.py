import asyncio
import random

from .chaos import Chaos

HTTP = ("handler", "asgi")  # A reload may change the engine under open connections.
KINDS = (
    {"policy": "balanced", "engines": HTTP},
    {"policy": "shared", "engines": HTTP, "tls": True},
    {"policy": "round-robin", "engines": HTTP},
    {"policy": "sticky", "engines": HTTP},
    {"policy": "balanced", "engines": ("streams",)},
)


async def soak(directory, seed, seconds):
    """Each cluster, with the faults that were found in it."""
    clusters = []
    for number, kind in enumerate(KINDS):
        (folder := directory / str(number)).mkdir()
        clusters.append(Chaos(folder, random.Random(f"{seed} {number}"), **kind))
    faults = await asyncio.gather(*(chaos.run(seconds) for chaos in clusters))
    return list(zip(clusters, faults, strict=True))
