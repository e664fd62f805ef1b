"""Servers take turns, round after round. Only ratios within one round are compared."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from .rows import ROWS, Row
from .servers import Server, cores, installed, running


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3, help="of load in each turn")
    parser.add_argument("--peers", type=int, help="measure only this many peers in each row")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()!r}")
    if not shutil.which("wrk") or len(cores()) < 2:
        sys.exit("The benchmark needs wrk (apt-get install wrk) and two cores.")
    with tempfile.TemporaryDirectory() as files:
        Path(files, "1mb.bin").write_bytes(os.urandom(1024 * 1024))
        for name in options.rows or ROWS:
            row = ROWS[name]
            ours, *peers = filter(installed, row.servers)
            figures = {server: [] for server in (ours, *peers[: options.peers])}
            for number in range(options.rounds):
                for server in list(figures)[:: -1 if number % 2 else 1]:
                    with running(server, {"BENCH_FILES": files}) as started:
                        figures[server].append(row.measure(started, options.seconds))
            report(row, figures)


def report(row: Row, figures: dict[Server, list[float]]) -> None:
    print(f"\n{row.title}\n  {'':22}{row.measure.unit:>12}   ours / theirs: median (least to most)")
    ours = figures[row.servers[0]]
    for server, theirs in figures.items():
        line = f"  {server.name:22}{median(theirs):12,.{0 if median(theirs) > 100 else 2}f}"
        if theirs is not ours and all(theirs):
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            line += f"   {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line, flush=True)


if __name__ == "__main__":
    main()
