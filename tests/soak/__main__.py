"""Chaos under traffic, on a cluster of each kind at once."""

import argparse
import asyncio
import random
import sys
import tempfile
from pathlib import Path

from . import soak

parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
options = parser.parse_args()
print(f"Seed {options.seed}. It fixes the acts and their order, but not how processes race.")
with tempfile.TemporaryDirectory() as directory:
    results = asyncio.run(soak(Path(directory), options.seed, options.minutes * 60))
for chaos, faults in results:
    clients = chaos.clients
    print(f"\n{chaos.name}: {chaos.done.total():,} acts, {clients.answered:,} answers", end=", ")
    print(f"{clients.excused:,} connections lost with a killed worker, {len(faults)} faults")
    for when, (size, descriptors, processes) in zip(("Warm", "End"), chaos.footprints, strict=True):
        print(f"  {when}: {size / 2**20:.1f} MiB, {descriptors} descriptors, {processes} children")
    if faults:
        with tempfile.NamedTemporaryFile("w", prefix="soak-", suffix=".log", delete=False) as log:
            log.write(chaos.log)
        print(*faults[:10], f"Its log is {log.name}", sep="\n")
sys.exit(any(faults for _, faults in results))
