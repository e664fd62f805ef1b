"""Servers take turns, round after round. Only ratios within one round are compared."""

import argparse
import compileall
import os
import shutil
import sys
import tempfile
from pathlib import Path

import trustme

from .figures import report
from .rows import ROWS
from .servers import cores, installed, running


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=1, help="of load in each turn")
    parser.add_argument("--peers", type=int, help="measure only this many peers in each row")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()!r}")
    if not shutil.which("wrk") or len(cores()) < 2:
        sys.exit("The benchmark needs wrk (apt-get install wrk) and two cores.")
    # As pip has done for the peers. An editable install is otherwise compiled at each launch.
    compileall.compile_dir(Path(__file__).parents[1] / "aiocluster", quiet=1)
    with tempfile.TemporaryDirectory() as files:
        Path(files, "1mb.bin").write_bytes(os.urandom(1024 * 1024))
        Path(files, "3kb.bin").write_bytes(os.urandom(3000))
        certificate = trustme.CA().issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(f"{files}/server.pem")
        for name in options.rows or ROWS:
            row = ROWS[name]
            ours, *peers = filter(installed, row.servers)
            figures = {server: [] for server in (ours, *peers[: options.peers])}
            for number in range(options.rounds):
                for server in list(figures)[:: -1 if number % 2 else 1]:
                    with running(server, {"BENCH_FILES": files}) as started:
                        figures[server].append(row.measure(started, options.seconds))
            report(row.title, row.measure.unit, {s.name: f for s, f in figures.items()})


if __name__ == "__main__":
    main()
